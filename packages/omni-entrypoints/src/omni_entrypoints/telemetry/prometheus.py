"""One engine's Prometheus metrics, under vLLM-Omni's names and labels where it has them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from omni_core.ipc.stats import BATCHES, BYTES, SECONDS, HistogramCounts
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Finished

PREFIX = "vllm_omni:"
WHOLE = ("stop", "length")
"""The outcomes of a request that reached its end."""
LONG = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300)
RATIOS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 1.25, 1.5, 2, 5, 10)
REPLICA = ("stage", "replica")
EDGE = ("from_stage", "from_replica", "to_stage", "to_replica")
OF_ACCOUNTS: Sequence[tuple[Any, str, str, str]] = (
    (GaugeMetricFamily, "requests", "stage_requests", "Requests that the stage holds."),
    (GaugeMetricFamily, "waiting", "stage_waiting_requests", "Held requests that have no place in a batch."),
    (GaugeMetricFamily, "cache_use", "stage_kv_cache_usage_ratio", "The share of KV blocks in use."),
    (CounterMetricFamily, "cache_hits", "stage_cache_hits", "Tokens or items served from a cache."),
    (CounterMetricFamily, "preemptions", "stage_preemptions", "Requests put back for lack of memory."),
)
OF_STEPS = (
    ("step", SECONDS, "stage_step_time_s", "The time of a step."),
    ("batch", BATCHES, "stage_batch_size", "Requests in a step."),
)
OF_TRANSFERS = (
    ("size", BYTES, "transfer_size_bytes", "The size of a transfer between two workers."),
    ("tx", SECONDS, "transfer_tx_s", "The sender's time in the connector."),
    ("rx", SECONDS, "transfer_rx_s", "The receiver's time in the connector."),
    ("in_flight", SECONDS, "transfer_in_flight_s", "From the sending to the receiving, on one machine."),
)


class Played(NamedTuple):
    """How one sample's audio reached its listener."""

    first_seconds: float
    samples: float
    longest_gap: float
    underruns: int


class Metrics:
    """An engine's metrics. Request metrics are counted at a request's end, worker metrics at a scrape."""

    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator, self._registry = orchestrator, CollectorRegistry()
        pipeline = orchestrator.pipeline
        self._labels = {spec.name: spec.name for spec in pipeline.stages}
        self._labels |= {spec.name: str(number) for number, spec in enumerate(pipeline.numbered)}

        def make(kind: Any, name: str, meaning: str, labels: Sequence[str] = (), **more: Any) -> Any:
            return kind(PREFIX + name, meaning, labels, registry=self._registry, **more)

        counter, histogram = partial(make, Counter), partial(make, Histogram, buckets=LONG)
        self._success = counter("requests_success", "Requests that ended without error.", ["finished_reason"])
        self._failed = counter("requests_failed", "Requests that ended with an error.", ["reason"])
        self._prompt = counter("prompt_tokens", "Tokens that stage 0 read.")
        self._generation = counter("generation_tokens", "Tokens and frames that all stages made.")
        self._latency = histogram("e2e_request_latency_s", "From arrival to end, of whole requests.")
        self._wait = histogram("request_queue_wait_s", "From arrival until workers were given it.")
        self._stage = histogram("stage_gen_time_s", "A request's time in a stage.", ["stage", "stage_type"])
        self._first = histogram("audio_ttfp_s", "From arrival to the first sample.", REPLICA)
        self._duration = histogram("audio_duration_s", "The length of a request's audio.", REPLICA)
        self._rtf = histogram("audio_rtf", "Time taken over the audio's length.", REPLICA, buckets=RATIOS)
        self._samples = counter("audio_frames", "Audio samples given out.", REPLICA)
        self._gap = histogram(
            "audio_underrun_s", "A request's longest gap.", REPLICA, buckets=(0, *SECONDS[3:])
        )
        self._underruns = counter("audio_underruns", "Chunks that came too late to play.", REPLICA)
        self._completed = counter("speech_stream_completed", "Requests for speech that reached their end.")
        self._aborted = counter("speech_stream_aborted", "Requests for speech that did not.", ["reason"])
        self._frontends = counter("frontend_restarts", "Frontend processes that died, and were replaced.")
        # `rate` misses the first rise of a series that did not exist before.
        for reason in ("stop", "length", "abort"):
            self._success.labels(reason)
        for reason in ("stage_error", "overloaded", "queue_full"):
            self._failed.labels(reason)
        self._aborted.labels("abort")

    def stage_ended(self, stage: str, end: Finished, first_sample: bool) -> None:
        label = self._labels[stage]
        self._stage.labels(label, "diffusion" if self._orchestrator.pipeline.imaging else "llm").observe(
            end.seconds
        )
        if label != stage:  # An input encoder makes no tokens.
            self._generation.inc(end.tokens_out)
        if label == "0" and first_sample:
            self._prompt.inc(end.tokens_in)

    def failed(self, reason: str) -> None:
        self._failed.labels(reason).inc()

    def frontend_died(self) -> None:
        self._frontends.inc()

    def request_ended(self, outcome: str, seconds: float, queue_wait: float | None, speaks: bool) -> None:
        whole = outcome in WHOLE
        (self._success if whole or outcome == "abort" else self._failed).labels(outcome).inc()
        if whole:
            self._latency.observe(seconds)
        if queue_wait is not None:
            self._wait.observe(queue_wait)
        if speaks:
            (self._completed if whole else self._aborted.labels(outcome)).inc()

    def audio_ended(self, outcome: str, seconds: float, played: Played, stage: str, worker: int) -> None:
        labels = self._labels[stage], self._orchestrator.worker_stats.replica(stage, worker)
        self._first.labels(*labels).observe(played.first_seconds)
        self._samples.labels(*labels).inc(played.samples)
        self._gap.labels(*labels).observe(played.longest_gap)
        self._underruns.labels(*labels).inc(played.underruns)
        if outcome in WHOLE:
            duration = played.samples / self._orchestrator.pipeline.sample_rate
            self._duration.labels(*labels).observe(duration)
            self._rtf.labels(*labels).observe(seconds / duration)

    def render(self, model_name: str) -> bytes:
        running, waiting = self._orchestrator.request_counts()
        families = [
            GaugeMetricFamily(PREFIX + "num_requests_running", "Requests that workers were given.", running),
            GaugeMetricFamily(PREFIX + "num_requests_waiting", "Requests that no worker has yet.", waiting),
            *self._registry.collect(),
            *self._of_workers(),
        ]
        for family in families:
            family.samples = [
                sample._replace(labels={"model_name": model_name, **sample.labels})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return generate_latest(_Scrape(families))

    def _of_workers(self) -> Iterator[Metric]:
        worker_stats, label = self._orchestrator.worker_stats, self._labels
        accounts = {(label[stage], str(n)): account for (stage, n), account in worker_stats.accounts.items()}
        for kind, field, name, meaning in OF_ACCOUNTS:
            family = kind(PREFIX + name, meaning, labels=REPLICA)
            for labels, account in accounts.items():
                family.add_metric(labels, getattr(account, field))
            yield family
        for key, bounds, name, meaning in OF_STEPS:
            rows = [(labels, one.histograms.get(key, HistogramCounts())) for labels, one in accounts.items()]
            yield _histogram(name, meaning, REPLICA, bounds, rows)
        links = worker_stats.edges.copy()
        edges = {(label[a], str(m), label[b], str(n)): one for (a, m, b, n), one in links.items()}
        for key, bounds, name, meaning in OF_TRANSFERS:
            yield _histogram(
                name, meaning, EDGE, bounds, [(at, one[key]) for at, one in edges.items() if key in one]
            )
        restarts = CounterMetricFamily(PREFIX + "stage_restarts", "Restarts of its worker.", labels=REPLICA)
        about = GaugeMetricFamily(PREFIX + "stage_info", "Always 1.", labels=(*REPLICA, "name", "state"))
        for one in self._orchestrator.health().stages:
            restarts.add_metric((label[one.stage], str(one.replica)), one.restarts)
            about.add_metric((label[one.stage], str(one.replica), one.stage, one.state), 1)
        yield from (restarts, about)


@dataclass
class _Scrape(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _histogram(
    name: str,
    meaning: str,
    labels: Sequence[str],
    bounds: Sequence[float],
    rows: Iterable[tuple[Sequence[str], HistogramCounts]],
) -> Metric:
    family = HistogramMetricFamily(PREFIX + name, meaning, labels=labels)
    limits = [*map(floatToGoString, bounds), "+Inf"]
    for values, histogram in rows:
        counts = itertools.accumulate(histogram.counts.get(at, 0) for at in range(len(limits)))
        family.add_metric(values, list(zip(limits, counts, strict=True)), histogram.total)
    return family
