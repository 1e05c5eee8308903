"""The logs of `log_stats` (a line of JSON per record, under vLLM-Omni's field names) and `log_file`."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from omni_core import ConfigError
from omni_core.outputs import Finished
from omni_core.pipeline import Pipeline
from omni_entrypoints.telemetry.timeline import Timeline

Record = dict[str, Any]
SUMMED = (
    "samples",
    "total_bytes",
    "total_time_ms",
    "rx_samples",
    "rx_total_bytes",
    "rx_total_time_ms",
    "total_transfer_time_ms",
)
log = logging.getLogger("omni.stats")


def enable() -> None:
    """Make the records visible even in a program that never set up logging."""
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


def write(record: Record) -> None:
    log.info("%s", json.dumps(record))


def request_record(timeline: Timeline, finished: Mapping[int, Finished], pipeline: Pipeline) -> Record:
    """One request's record. `finished` is keyed by stage number."""
    stages: dict[int, Record] = {
        number: {"stage_gen_time_ms": end.seconds * 1e3, "num_tokens_out": end.tokens_out}
        for number, end in sorted(finished.items())
    }
    tokens = sum(end.tokens_out for end in finished.values())
    if 0 in finished:
        stages[0]["num_tokens_in"] = finished[0].tokens_in
        tokens += finished[0].tokens_in
    seconds, transfers = timeline.seconds, []
    numbers = {spec.name: number for number, spec in enumerate(pipeline.numbered)}
    for (source, sender), (target, receiver) in itertools.pairwise(timeline.stages.items()):
        tx, rx = sender.sent, receiver.received
        sums = tx.chunks, round(tx.size), tx.seconds * 1e3, rx.chunks, round(rx.size), rx.seconds * 1e3
        whole = (tx.seconds + rx.in_flight + rx.seconds) * 1e3
        transfers.append(_transfer(numbers.get(source, source), numbers.get(target, target), *sums, whole))
    return {
        "type": "request_level_metrics",
        "request_id": timeline.id,
        "e2e_time_ms": seconds * 1e3,
        "e2e_tpt": _ratio(seconds * 1e3, tokens),
        "e2e_total_tokens": tokens,
        "transfers_total_time_ms": sum((edge["total_transfer_time_ms"] for edge in transfers), 0.0),
        "transfers_total_bytes": sum(edge["total_bytes"] for edge in transfers),
        "stages": stages,
        "transfers": transfers,
    }


def summary_record(requests: list[Record], seconds: float) -> Record:
    tokens = sum(request["e2e_total_tokens"] for request in requests)
    edges: dict[tuple[int | str, int | str], list[Record]] = {}
    for edge in (edge for request in requests for edge in request["transfers"]):
        edges.setdefault((edge["from_stage"], edge["to_stage"]), []).append(edge)
    return {
        "e2e_requests": len(requests),
        "e2e_total_time_ms": seconds * 1e3,
        "e2e_sum_time_ms": sum(request["e2e_time_ms"] for request in requests),
        "e2e_total_tokens": tokens,
        "e2e_avg_time_per_request_ms": _ratio(seconds * 1e3, len(requests)),
        "e2e_avg_tokens_per_s": _ratio(tokens, seconds),
        "wall_time_ms": seconds * 1e3,
        "e2e_wall_time_ms": seconds * 1e3,
        "final_stage_id": {r["request_id"]: max(r["stages"]) for r in requests if r["stages"]},
        "stages": [
            _stage_summary(number, [r["stages"][number] for r in requests if number in r["stages"]])
            for number in sorted({number for request in requests for number in request["stages"]})
        ],
        "transfers": [
            _transfer(*ends, *(sum(run[field] for run in runs) for field in SUMMED))
            for ends, runs in edges.items()
        ],
    }


def _transfer(source: int | str, target: int | str, *sums: float) -> Record:
    """One edge's record. `sums` are the values of the `SUMMED` fields."""
    edge = dict(zip(SUMMED, sums, strict=True))
    sent, received = edge["total_bytes"] * 8e-3, edge["rx_total_bytes"] * 8e-3  # Kilobits.
    return {
        "from_stage": source,
        "to_stage": target,
        **edge,
        "total_samples": edge["rx_samples"],
        "tx_mbps": _ratio(sent, edge["total_time_ms"]),
        "rx_mbps": _ratio(received, edge["rx_total_time_ms"]),
        "total_mbps": _ratio(sent, edge["total_transfer_time_ms"]),
    }


def _stage_summary(number: int, runs: list[Record]) -> Record:
    tokens = sum(run["num_tokens_out"] for run in runs)
    milliseconds = sum(run["stage_gen_time_ms"] for run in runs)
    return {
        "stage_id": number,
        "requests": len(runs),
        "tokens": tokens,
        "total_time_ms": milliseconds,
        "avg_time_per_request_ms": _ratio(milliseconds, len(runs)),
        "avg_tokens_per_s": _ratio(tokens * 1e3, milliseconds),
    }


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


@contextmanager
def logging_to(path: str) -> Iterator[None]:
    """Append the `omni` logger's records to a file: from INFO up, unless the logger has a level."""
    try:
        handler = logging.FileHandler(os.path.expanduser(path), encoding="utf-8", errors="backslashreplace")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write log_file {path!r:.200}: {error}.", "log_file") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("omni")
    # Python prints warnings only while no handler is set, so the file alone would take them off the screen.
    handlers = [handler] if logger.hasHandlers() or not logging.lastResort else [handler, logging.lastResort]
    level = logger.level
    logger.setLevel(level or logging.INFO)
    for one in handlers:
        logger.addHandler(one)
    with closing(handler):
        try:
            yield
        finally:
            logger.setLevel(level)
            for one in handlers:
                logger.removeHandler(one)
