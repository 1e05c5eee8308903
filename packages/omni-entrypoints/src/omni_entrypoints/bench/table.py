"""Renders a benchmark report as a text table."""

from typing import Any

_CAUSES_SHOWN = 10
_BUSY_CLIENT = 0.8  # of a core


def render(report: dict[str, Any]) -> str:
    settings, underruns = report["settings"], report["underruns"]
    load = (
        f"{settings['rate']:g} requests/s" if settings["rate"] else f"concurrency {settings['concurrency']}"
    )
    rows = [
        ("server", settings["url"]),
        ("load", f"{load}, processes {settings['processes']}, seed {settings['seed']}"),
        ("requests", f"{report['succeeded']} succeeded, {report['failed']} failed"),
    ]
    if report["refusals"]:
        fate = "each turned a request away" if settings["rate"] else "each request was sent again"
        rows.append(("refusals", f"{report['refusals']} × HTTP 429: {fate}"))
    if text := report.get("first_text_ms"):
        rows.append(("first text", f"median {text['median']:.1f} ms, p95 {text['p95']:.1f} ms"))
        if gap := report["token_ms"]:
            rows.append(("each token", f"median {gap['median']:.2f} ms, p95 {gap['p95']:.2f} ms"))
        rows.append(
            ("text", f"{report['token_throughput']:.1f} tokens/s over {report['duration_seconds']:.2f} s")
        )
    if report["rtf"]:
        first, rtf = report["first_audio_ms"], report["rtf"]
        steady = "the run is too short to tell"
        if report["steady_throughput"] is not None:
            steady = f"{report['steady_throughput']:.1f} audio s/s over {report['steady_seconds']:.2f} s"
        rows += [
            ("first audio", f"median {first['median']:.1f} ms, p95 {first['p95']:.1f} ms"),
            ("first chunk", f"holds {report['first_chunk_ms']['median']:.0f} ms of sound (median)"),
            ("RTF", f"median {rtf['median']:.3f}, p95 {rtf['p95']:.3f}"),
            ("throughput", f"{report['throughput']:.1f} audio s/s over {report['duration_seconds']:.2f} s"),
            ("steady part", steady),
            (
                "underruns",
                f"{underruns['streams']} of {report['succeeded']} streams, {underruns['chunks']} of "
                f"{report['chunks']} chunks, {underruns['seconds']:.2f} s of silence",
            ),
        ]
    if report["succeeded"]:
        rows.append(("client CPU", f"{report['client_cpu']:.0%} of a core in the busiest process"))
        if settings["rate"]:
            rows.append(("send lag", f"at most {report['max_send_lag_ms']:.1f} ms"))
        if report["client_cpu"] > _BUSY_CLIENT:
            rows.append(("warning", "the client may be the limit: raise --processes"))
    for label, causes in (("warm-up failed", report["warmup_failures"]), ("failed", report["failures"])):
        rows += [(label, f"{count} × {cause}") for cause, count in list(causes.items())[:_CAUSES_SHOWN]]
        if len(causes) > _CAUSES_SHOWN:
            rows.append((label, f"{len(causes) - _CAUSES_SHOWN} more causes: --json lists them"))
    return "\n".join(f"{label:<16}{_printable(value)}" for label, value in rows)


def _printable(value: str) -> str:
    # Causes quote the server, which must not be able to steer the terminal.
    return "".join(character if character.isprintable() else " " for character in value)
