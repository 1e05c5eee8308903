"""The results as text: the sweep, a frame's parts, each figure against its target, and what went wrong."""

from collections.abc import Iterator
from typing import Any

from benchmarks.targets import TARGETS, find


def render(results: dict[str, Any]) -> str:
    setting, sections = results["setting"], results["sections"]
    lines = [*_sweep(sections), *_profile(sections), *_targets(sections)]
    for name, entry in sections.items():
        if entry["status"] != "done":
            lines.append(f"{name}: {entry['status']}. {entry.get('error', ''):.300}".rstrip())
    kind = (
        "A REHEARSAL, whose figures mean nothing" if setting["quick"] else "Qwen's models have random weights"
    )
    return "\n".join([*lines, f"{setting['device']}, {setting['cores']} cores. {kind}."])


def swept(sections: dict[str, Any]) -> dict[int, Any]:
    """Reports, by their number of clients."""
    rows = find(sections, "sweep") or {}
    return {
        report["settings"]["concurrency"]: report for name, report in rows.items() if name.endswith("clients")
    }


def _sweep(sections: dict[str, Any]) -> Iterator[str]:
    if reports := swept(sections):
        yield "clients  first audio, median / p95  audio s/s  streams with underruns   429s  client CPU"
        for clients, report in reports.items():
            first, spoiled = (
                report["first_audio_ms"],
                f"{report['underruns']['streams']} of {report['succeeded']}",
            )
            yield (
                f"{clients:>7}{first['median']:>14.1f} /{first['p95']:>8.1f} ms{report['throughput']:>11.1f}"
                f"{spoiled:>24}{report['refusals']:>7}{report['client_cpu']:>12.0%}"
            )
        yield ""


def _profile(sections: dict[str, Any]) -> Iterator[str]:
    batches = {
        name: row for name, row in (find(sections, "profile") or {}).items() if name.startswith("batch")
    }
    if batches:
        yield "a frame, ms (limit)" + "".join(f"{name:>26}" for name in batches)
        for part in next(iter(batches.values())):
            yield f"{part:<19}" + "".join(f"{_part(**row[part]):>26}" for row in batches.values())
        counts = [find(sections, f"profile/kernels at {name}/count") for name in batches]
        yield f"{'kernels':<19}" + "".join(f"{_number(count):>26}" for count in counts)
        if first := find(sections, "profile/first audio"):
            yield "a first chunk, ms: talker {talker_ms:.2f}, vocoder {vocoder_ms:.2f}".format(**first)
        yield ""


def _part(ms: float, limit_ms: float | None = None, bound: str = "") -> str:
    return f"{ms:.2f}" + (f" ({limit_ms:.2f}, {bound})" if bound else "")


def _targets(sections: dict[str, Any]) -> Iterator[str]:
    yield f"{'':<48}{'figure':>8}{'target':>10}"
    for target in TARGETS:
        if target.path.partition("/")[0] not in sections:
            continue
        figure, bound, verdict = find(sections, target.path), "", ""
        if (target.at_most, target.at_least) != (None, None):
            bound = f"<= {target.at_most:g}" if target.at_least is None else f">= {target.at_least:g}"
            verdict = "met" if figure is not None and target.is_met(sections) else "NOT MET"
        if figure is None:
            verdict = "not measured"
        elif target.load and (report := find(sections, target.load)):
            verdict += f" (of {report['requests']}: {report['underruns']['streams']} with underruns, "
            verdict += f"{report['requests'] - report['succeeded']} not served)"
        verdict += f" [quoted: {target.quoted}]" if target.quoted else ""
        yield f"{target.label:<48}{_number(figure):>8}{bound:>10}  {verdict}".rstrip()


def _number(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.0f}" if figure >= 1000 else f"{figure:.4g}"
