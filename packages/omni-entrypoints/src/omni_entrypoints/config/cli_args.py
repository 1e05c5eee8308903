"""The argument parsers of vLLM-Omni's scripts, and how their results become the engine's keywords."""

import logging
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omni_entrypoints.config import keys

log = logging.getLogger("omni")

FILE_SETTINGS = {
    "async_chunk",
    "devices",
    "distributed_executor_backend",
    "dtype",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "load_format",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "mm_processor_cache_gb",
    "num_replicas",
    "quantization",
    "quantization_config",
    "tensor_parallel_size",
    "trust_remote_code",
}
"""The settings for which vLLM-Omni lets a deployment file win over a flag's default."""

_script_arguments: set[frozenset[str]] = set()
"""For each parser that this module has seen, the names of its arguments that are not the engine's."""


class FlexibleArgumentParser(ArgumentParser):
    """An `ArgumentParser` that takes `--max_num_seqs` and `--max-num-seqs` alike, as vLLM's does."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        _remember(self)
        flags = {_dashed(flag): flag for flag in self._option_string_actions}
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words[: words.index("--") if "--" in words else None]):
            flag, equals, value = word.partition("=")
            if flag not in self._option_string_actions and _dashed(flag) in flags:
                words[index] = flags[_dashed(flag)] + equals + value
        return super().parse_known_args(words, namespace)


class TrackingNamespace(Namespace):
    """Parsed arguments that know which of them were typed."""

    __slots__ = ("explicit_keys",)  # A slot stays out of `vars`.
    explicit_keys: frozenset[str]

    def get_explicit_kwargs_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.explicit_keys}


class TrackingArgumentParser(FlexibleArgumentParser):
    """A parser whose defaults `from_cli_args` leaves out, so that they override no deployment file."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        parsed, rest = super().parse_known_args(words, namespace)
        tracked = TrackingNamespace(**vars(parsed))
        tracked.explicit_keys = frozenset(vars(parsed).keys() - _at_default(self, parsed, words))
        return tracked, rest


def nullify_stage_engine_defaults(parser: ArgumentParser) -> None:
    """Set the defaults of the flags that a deployment file can also set to None, so that the file wins
    unless they are typed. `Omni(**vars(args))` then takes this parser's result whole."""
    _remember(parser)
    for action in parser._actions:
        if action.option_strings and action.dest in FILE_SETTINGS and action.default is not SUPPRESS:
            action.default = None


def engine_arguments(args: Namespace, parser: ArgumentParser | None) -> dict[str, Any]:
    """The keywords for an engine, out of all of a script's arguments."""
    given = vars(args)
    if isinstance(args, TrackingNamespace):
        given = args.get_explicit_kwargs_dict() | {"model": given.get("model")}
    elif parser is not None:
        defaults = FILE_SETTINGS & _at_default(parser, args, sys.argv[1:])
        given = {name: value for name, value in given.items() if name not in defaults}
    own = {name for name in given if not keys.is_known(name)}
    if given.get("model") not in (None, keys.DEFAULT_MODEL):  # Such a script's --speaker names a voice.
        own |= given.keys() & keys.PARTS
    return {name: value for name, value in _without(given, own).items() if value is not None}


def without_script_arguments(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """For `Omni(**vars(args))`: drop a known parser's own arguments if all of them are there. Any other
    unknown keyword stays, and is an error."""
    own = {name for names in _script_arguments if names <= keywords.keys() for name in names}
    return _without(keywords, own)


def _without(arguments: Mapping[str, Any], own: set[str]) -> dict[str, Any]:
    if own:
        log.info("These arguments are the script's own, and not the engine's: %s.", ", ".join(sorted(own)))
    return {name: value for name, value in arguments.items() if name not in own}


def _remember(parser: ArgumentParser) -> None:
    names = {action.dest for action in parser._actions if SUPPRESS not in (action.dest, action.default)}
    if own := {name for name in names | parser._defaults.keys() if not keys.is_known(name)}:
        _script_arguments.add(frozenset(own | names.intersection(keys.PARTS)))


def _at_default(parser: ArgumentParser, args: Namespace, words: Sequence[str]) -> set[str]:
    """The arguments that have their defaults, unless their flag is among `words`."""
    flags = {_dashed(word.partition("=")[0]) for word in words}
    typed = {action.dest for action in parser._actions if flags & set(map(_dashed, action.option_strings))}
    return {name for name, value in vars(args).items() if value == parser.get_default(name)} - typed


def _dashed(flag: str) -> str:
    return flag.replace("_", "-") if flag.startswith("--") else flag
