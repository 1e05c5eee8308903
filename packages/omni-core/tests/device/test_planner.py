import random

import pytest

from omni_core import ConfigError, Deployment, StageOptions
from omni_core.device.budget import BLOCK_SIZE, MemoryDemand, plan_memory
from omni_core.ipc.messages import Loaded, Placed
from omni_core.orchestrator.plan.placement import split_memory


def talker(**changes):
    return MemoryDemand(
        **{"weights": 1000, "block_bytes": 10, "max_model_len": 1024, "max_num_seqs": 4, **changes}
    )


@pytest.mark.parametrize("seed", range(100))
def test_a_plan_fits_and_holds_one_longest_request_in_every_stage(seed):
    rng = random.Random(seed)
    needs = {
        f"stage{n}": MemoryDemand(
            weights=rng.randrange(5000),
            working=rng.randrange(500),
            slots=rng.randrange(500),
            block_bytes=rng.choice([0, 7, 64]),
            max_model_len=rng.randrange(2, 4000),
            max_num_seqs=rng.randrange(1, 9),
            may_shrink=rng.random() < 0.7,
        )
        for n in range(rng.randrange(1, 4))
    }
    fixed = 100 + sum(need.weights + need.working + need.slots for need in needs.values())
    least = fixed + sum(need.least_blocks * need.block_bytes for need in needs.values())
    with pytest.raises(ConfigError):
        plan_memory(needs, least - 1, 100, "x")
    budget = least + rng.choice([0, 300, 10_000, 10**9])
    budgets = plan_memory(needs, budget, 100, "x")
    assert fixed + sum(budgets[name].blocks * need.block_bytes for name, need in needs.items()) <= budget
    for name, need in needs.items():
        if need.block_bytes:
            assert (
                min(256, need.max_model_len)
                <= budgets[name].max_model_len
                <= budgets[name].blocks * BLOCK_SIZE
            )
            if not need.may_shrink or budget > 10**9:
                assert budgets[name].max_model_len == need.max_model_len


def test_a_default_context_shrinks_and_a_cache_stops_at_a_full_batch():
    assert plan_memory({"a": talker()}, 1400, 0, "x")["a"].max_model_len == 40 * BLOCK_SIZE
    assert plan_memory({"a": talker()}, 10**9, 0, "x")["a"].blocks == 4 * 64


def test_what_does_not_fit_is_told_stage_by_stage():
    with pytest.raises(ConfigError, match=r"a: weights 2\.00 GiB.*b: weights 1\.00 GiB.*Raise the_setting"):
        plan_memory(
            {"a": talker(weights=2 << 30), "b": MemoryDemand(weights=1 << 30)}, 1 << 30, 0, "the_setting"
        )
    with pytest.raises(ConfigError, match=r"1024 tokens in stage 'a'\. Raise it to 640"):
        plan_memory({"a": talker(cache_bytes=639, may_shrink=False)}, 10**9, 0, "x")


def test_only_the_default_share_of_a_gpu_grows_for_a_large_model():
    def blocks(weights, free, **settings):
        need = talker(weights=weights << 30, block_bytes=1 << 24, max_num_seqs=999)
        placed, reading = Placed(need, "cuda:0", "bfloat16", "gpu"), (free << 30, need.weights, 80 << 30)
        loaded = Loaded({"a": placed}, {"gpu": reading}, 0, None)
        return split_memory([loaded], Deployment(**settings))[0]["a"].blocks / 64  # In GiB.

    assert blocks(10, free=70) == 72 - 10 - 0.75
    assert blocks(10, free=20) == 20 - 0.375
    assert blocks(74, free=6) == 2
    assert blocks(78, free=2) == 2 - 0.375
    with pytest.raises(ConfigError, match="Raise gpu_memory_utilization"):
        blocks(74, free=6, gpu_memory_utilization=0.9)
    with pytest.raises(ConfigError, match="memory free on cuda:0"):
        blocks(79, free=0)


def test_a_stages_own_share_bounds_its_cache_and_one_that_is_too_small_names_every_need(caplog):
    def plan(*shares):
        needs = {name: talker(weights=8 << 30, block_bytes=1 << 24, max_num_seqs=999) for name in "ab"}
        needs["c"] = MemoryDemand(weights=2 << 30)
        placed = {name: Placed(need, "cuda:0", "bfloat16", "gpu") for name, need in needs.items()}
        loaded = Loaded(placed, {"gpu": (62 << 30, 18 << 30, 80 << 30)}, 0, None)
        own = {name: StageOptions(gpu_memory_utilization=s) for name, s in zip(needs, shares, strict=True)}
        [budgets] = split_memory([loaded], Deployment(stages=own))
        return [budgets[name].blocks / 64 for name in "ab"]  # In GiB.

    assert plan(0.25, 0.5, None) == [20 - 8, 40 - 8]
    assert sum(plan(0.25, None, None)) == pytest.approx(72 - 18 - 0.75, abs=0.05)
    assert plan(0.25, 0.5, 0.01) == [12, 32] and "'c' takes 2.00 GiB" in caplog.text
    with pytest.raises(ConfigError, match=r"'b' needs 8.25 GiB but may use 4.00 GiB \(a: weights 8.00.*c: w"):
        plan(0.25, 0.05, None)
    with pytest.raises(ConfigError, match=r"ask for 1.2 of its memory \(a 0.6, b 0.6\)"):
        plan(0.6, 0.6, None)


def test_qwen3_omni_on_an_h100_has_its_cache_and_room_for_an_eager_step_beside_its_graphs():
    """In MiB, as measured on that card: each stage's weights, state and activations, and its graph pool."""
    measured = {
        "encoder": (2263, 1288, 330, 186),
        "thinker": (58236, 134, 1626, 1052),
        "talker": (6935, 58, 130, 52),
        "code2wav": (412, 526, 916, 856),
    }
    total, outside_pytorch, lost_in_segments, for_graphs = 81079, 766, 205, 115
    placed = {}
    for name, (weights, slots, working, _) in measured.items():
        need = MemoryDemand(weights=weights << 20, slots=slots << 20, working=working << 20)
        if token_bytes := {"thinker": 102400, "talker": 20480}.get(name):
            need.block_bytes, need.max_model_len, need.max_num_seqs = token_bytes * BLOCK_SIZE, 32768, 128
        placed[name] = Placed(need, "cuda:0", "bfloat16", "gpu")
    held = sum(weights + slots for weights, slots, _, _ in measured.values())
    free = total - outside_pytorch - lost_in_segments - held
    reading = free << 20, held << 20, total << 20
    [budgets] = split_memory([Loaded(placed, {"gpu": reading}, 0, None)], Deployment())
    assert budgets["thinker"].blocks * BLOCK_SIZE >= 48_000
    assert budgets["thinker"].max_model_len == budgets["talker"].max_model_len == 32768
    caches = sum(budgets[name].blocks * stage.need.block_bytes for name, stage in placed.items()) >> 20
    pools = [pool for *_, pool in measured.values()]
    assert free - caches - sum(pools) - for_graphs > max(pools) + 512


def test_a_stage_with_short_requests_leaves_the_memory_to_one_with_long_ones():
    needs = {"long": talker(max_num_seqs=64), "short": talker(max_num_seqs=64, usual_tokens=BLOCK_SIZE * 2)}
    tight, ample = (plan_memory(needs, budget, 0, "") for budget in (20_000, 10**6))
    assert tight["short"].max_model_len == 1024 and tight["long"].blocks > 15 * tight["short"].blocks
    assert (ample["long"].blocks, ample["short"].blocks) == (64 * 1024 // BLOCK_SIZE, 64 * 2)
