"""The records that `log_stats` writes, one line of JSON each, under vLLM-Omni's field names."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from omni_core.outputs import Finished

Record = dict[str, Any]
log = logging.getLogger("omni.stats")


def enable() -> None:
    """Make the records visible even in a program that never set up logging."""
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


def write(record: Record) -> None:
    log.info("%s", json.dumps(record))


def request_record(request_id: str, seconds: float, finished: Mapping[int, Finished]) -> Record:
    """`finished` is by stage number."""
    stages: dict[int, Record] = {
        number: {"stage_gen_time_ms": end.seconds * 1e3, "num_tokens_out": end.tokens_out}
        for number, end in sorted(finished.items())
    }
    tokens = sum(end.tokens_out for end in finished.values())
    if 0 in finished:
        stages[0]["num_tokens_in"] = finished[0].tokens_in
        tokens += finished[0].tokens_in
    return {
        "type": "request_level_metrics",
        "request_id": request_id,
        "e2e_time_ms": seconds * 1e3,
        "e2e_tpt": _ratio(seconds * 1e3, tokens),
        "e2e_total_tokens": tokens,
        "stages": stages,
    }


def summary_record(requests: list[Record], seconds: float) -> Record:
    tokens = sum(request["e2e_total_tokens"] for request in requests)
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
