"""Qwen3-TTS's first audio against its throughput: our sweep, the peers, and the targets."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.table import swept
from benchmarks.targets import BUSY, FIRST_AUDIO_MS, PEAK, QUOTED, RTF, find


def draw(results: dict[str, Any], path: Path) -> None:
    setting, sections = results["setting"], results["sections"]
    figure = Figure((9, 6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")

    def note(label: str, x: float, y: float, below: bool = False) -> None:
        offset = {"xytext": (0, -7 if below else 7), "textcoords": "offset points"}
        axes.annotate(label, (x, y), ha="center", va="top" if below else "bottom", fontsize=8, **offset)

    if reports := swept(sections):
        throughputs = [report["throughput"] for report in reports.values()]
        medians, slowest = (
            [r["first_audio_ms"][rank] for r in reports.values()] for rank in ("median", "p95")
        )
        axes.plot(
            throughputs, medians, "o-", color="C0", label="Omni by number of clients, median (measured)"
        )
        axes.vlines(throughputs, medians, slowest, color="C0", alpha=0.4, label="up to p95")
        for (clients, report), *point in zip(reports.items(), throughputs, medians, strict=True):
            spoiled = report["underruns"]["streams"]
            note(f"{clients}\n({spoiled} underran)" if spoiled else str(clients), *point, below=True)
    for chunks in ("default_chunks", "one_frame_chunks"):
        if row := find(sections, f"faster-qwen3-tts/{chunks}"):
            label = "faster-qwen3-tts, one client, no HTTP (measured)" if chunks == "default_chunks" else None
            axes.plot(1 / row["rtf"], row["first_audio_ms"], "s", color="C1", label=label)
            note(f"{row['chunk_frames']}-frame chunks", 1 / row["rtf"], row["first_audio_ms"])
    # Their first audio under load is not published, so a peak is a line and not a point.
    for number, peer in enumerate(QUOTED, 3):
        label, color = f"{peer.system}: one client, and peak (quoted)", f"C{number}"
        axes.plot(1 / peer.rtf, peer.first_audio_ms, "D:", color=color, fillstyle="none", label=label)
        axes.axvline(peer.peak, color=color, linestyle=":")
    axes.plot(
        1 / RTF, FIRST_AUDIO_MS, "*--", color="C2", markersize=12, label="targets: one client, 64, peak"
    )
    for throughput in (BUSY, PEAK):
        axes.axvline(throughput, color="C2", linestyle="--")

    model = "A rehearsal on a small checkpoint" if setting["quick"] else "Qwen3-TTS 1.7B"
    axes.set_title(
        f"{model}, {setting['device']}\nMeasured with random weights; quoted with trained ones, on an H100"
    )
    axes.set(xlabel="seconds of audio a second", ylabel="first audio, ms")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(0.08)
    axes.grid(alpha=0.2, which="both")
    figure.legend(loc="outside lower center", ncols=2, fontsize=8)
    figure.savefig(path, dpi=130)
