"""Takes Markdown's marks out of a sentence, and leaves the same signs where they mean something.

A CommonMark parser would not do: a sentence may hold only half of a span, and by that standard `2*3*4` has
emphasis and `>5 mg` is a quotation.
"""

import html
import re

from omni_models.processing.speech.abbreviations import table

HEADING = re.compile(r"#{1,6}[ \t]+(?!of )")
FENCE = re.compile(r"(?:`{3,}|~{3,}) ?[\w+#.-]*")
RULE = re.compile(r"(?:[-*_=~#] *){3,}")

_BOLD_LINE = re.compile(r"(\*\*|__)[^*_]+\1:?")
_TABLE_RULE = re.compile(r"[|:\s-]*-[|:\s-]*")
_LINK_DEFINITION = re.compile(r"\[[^\]^]+\]: +<?(?:https?://|[/#])\S+(?: +\".*\")?")
_DOSE = r"\d[\d.,]* ?(?:%|°|[mkµc]?[gLlm]\b)"
_BLOCK_MARKS = re.compile(rf"(?:>+[ \t]+(?!{_DOSE})|>+(?=[^\W\d]|[*\"“])|[-*+•◦▪‣][ \t]+(?:\[[ xX]\] )?)*")
_CODE = re.compile(r"(?<!`)(`{1,3})(?!`)(.+?)\1")
_TAGS = "b|i|u|s|em|strong|code|kbd|mark|small|sub|span|p|li|a|h[1-6]|summary|div"
_INLINE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<!\w)!?\[([^\[\]]*)\]\((?:[^()\s]|\([^()\s]*\))*(?: \"[^\"]*\")?\)", r"\1"),
        (r"\]\((?:https?://|[/#])[^()\s]*\)", ""),  # A link that began in the sentence before.
        (r"(?<!\w)\[([^\[\]]*[^\W\d][^\[\]]*)\]\[\w*\]", r"\1"),
        (r"\[\^\w+\]:?", ""),
        (r"<((?:https?://|[\w.+-]+@)[^<>\s]+)>", r"\1"),
        (rf"<({_TAGS})(?: [^<>]*)?>(.*?)</\1>", r"\2"),
        (r"<br ?/?>", ", "),
        # Mathematics, as language models write it. A dollar before a digit may be money.
        (r"\$\$(?=[^$]*[\\=^])|(?<=[\w}])\$\$|\\[()\[\]]", ""),
        (r"(?<![\w$])\$([A-Za-z]|[^\s$][^$]*?[\\=^][^$]*(?<!\s)|\\[a-z]+|\\[^$]+)\$(?!\w)", r"\1"),
        (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r" \1/\2 "),
        (r"\^\{(-?\w+)\}", r"^\1"),
        # Stars are operators if both sides are alike: 2**10, 3 * 4, (a+b)*c. Otherwise they are emphasis.
        (r"(?<![\w)*\\])\*+(?=[^\s*])(?!\.\w)|(?<=[^\s*\\])\*+(?![\w(*])", ""),
        (r"(?<=[^\W\d])(\*{1,2})([^\W\d]{2,})\1(?=[^\W\d])", r"\2"),
        (r"(?<=[^\W\d]{3})\*\*(?=[^\W\d])", ""),
        (r"(?<![\w\\])_+(?=[^\W_])|(?<=[^\s_\\])_+(?!\w)|~~|`", ""),
        (r"\\([*_#`|~<>$%&.!+()\[\]{}-])", r"\1"),
    )
]
_TEX = table("""
    times ×, cdot ×, div ÷, pm ±, le ≤, leq ≤, ge ≥, geq ≥, ne ≠, neq ≠, approx ≈, sqrt √, infty ∞, sum ∑,
    int ∫, pi π, alpha α, beta β, theta θ, Delta Δ, to →, rightarrow →
""") | dict.fromkeys(["text", "mathrm", "mathbf", "boxed", "left", "right", "quad"], " ")
_TEX_COMMAND = re.compile(r"(?<![:\\])(?<![A-Za-z]{2})\\([A-Za-z]+)")
_ENTITY = re.compile(r"&(?:[a-zA-Z]{2,8}|#\d{1,6}|#x[0-9a-fA-F]{1,5});")


def is_heading(line: str) -> bool:
    return bool(HEADING.match(line) or _BOLD_LINE.fullmatch(line))


def strip_marks(sentence: str) -> str:
    """The sentence on one line, without Markdown's marks and links' addresses."""
    text = " ".join(_strip_block(line.strip()) for line in sentence.splitlines())
    # Code is kept from the rules below by a stand-in, a character that `plain` has taken out.
    code = [match[2] for match in _CODE.finditer(text)]
    text = _CODE.sub("\ue000", text)
    for pattern, replacement in _INLINE:
        text = pattern.sub(replacement, text)
    text = _TEX_COMMAND.sub(lambda match: _TEX.get(match[1], match[0]), text)
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), text)
    spans = iter(code)
    return re.sub("\ue000", lambda _: next(spans, ""), text)


def _strip_block(line: str) -> str:
    if line == "$$" or any(rule.fullmatch(line) for rule in (FENCE, RULE, _TABLE_RULE, _LINK_DEFINITION)):
        return ""
    line = _BLOCK_MARKS.sub("", line, count=1)
    if heading := HEADING.match(line):
        return re.sub(r" #+\Z", "", line[heading.end() :])
    if line.startswith("|") or line.endswith("|"):
        return ", ".join(filter(None, (cell.strip() for cell in re.split(r"(?<!\\)\|", line))))
    return line
