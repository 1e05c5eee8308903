import asyncio
import json
import logging
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from omni_core import ConfigError, EngineDeadError, InvalidRequestError
from omni_entrypoints import AsyncOmni, CompletionOutput, Omni, RequestOutputKind, SamplingParams
from testing.checkpoints import tiny_tts
from testing.harness.inspection import as_async, first_pids
from testing.harness.serving import FRAME, SMALL, is_gone, until

STALL_SECONDS = 2


def prompt(count, text="Hello there.", **information):
    """Exactly `count` greedy frames."""
    lists = {key: [value] for key, value in {"text": text, "max_new_tokens": count, **information}.items()}
    return {"additional_information": lists, "temperature": 0, "min_tokens": count}


def held(engine):
    return sum(usage.requests for usage in engine._engine.orchestrator.usage().values())


async def read(outputs):
    return [output async for output in outputs]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def omni(model):
    overrides = {"0": {"max_num_seqs": 4}}
    with Omni(model, **SMALL, stage_overrides=overrides, log_stats=True, stall_timeout=STALL_SECONDS) as omni:
        yield omni


@pytest.fixture(scope="module")
def engine(omni):
    return as_async(omni)


def test_an_output_has_the_shape_that_old_and_new_scripts_read(omni):
    [output] = omni.generate(
        {"prompt_token_ids": [1] * 9999, **prompt(5, speaker="Ryan", language="english")}
    )
    assert output.request_id.startswith("0_")
    assert (output.finished, output.stage_id, output.final_output_type, output.error) == (
        True,
        1,
        "audio",
        None,
    )
    completion = output.outputs[0]
    assert completion is output.request_output[0].outputs[0] is output.request_output.outputs[0]
    assert completion.finish_reason == "length"
    assert completion.finished() and not CompletionOutput().finished()
    audio, rate, codes = (output.multimodal_output[key] for key in ("audio", "sr", "codes"))
    assert (audio.shape, audio.dtype, codes.shape) == ((5 * FRAME,), torch.float32, (5, 16))
    assert int(rate) == rate.item() == 24000
    assert output.metrics["stages"][0]["num_tokens_out"] == 5
    assert output.stage_durations.keys() == {"talker", "code2wav"}
    assert output.to_dict()["outputs"][0]["multimodal_output"]["audio"] is audio


def test_the_engine_describes_its_stages(omni):
    assert (omni.num_stages, omni.is_running, omni.errored) == (2, True, False)
    limits = [(stage.model_stage, stage.engine_args.max_num_seqs) for stage in omni.stage_configs]
    assert limits == [("talker", 4), ("code2wav", 8)]
    omni.default_sampling_params_list[0].temperature = 5
    assert omni.default_sampling_params_list[0].temperature == 0.9
    assert omni.get_tokenizer().decode(omni.get_tokenizer().encode("Hello")) == "Hello"
    assert omni.reset_prefix_cache()


def test_sampling_may_be_one_object_a_list_or_keys_of_the_prompt(omni):
    params = SamplingParams(temperature=0, max_tokens=3, min_tokens=3)
    outputs = [
        *omni.generate("Hi.", params),
        *omni.generate("Hi.", [params, SamplingParams(max_tokens=1)]),
        *omni.generate({"prompt": "Hi.", "max_tokens": 3}, SamplingParams(temperature=0, min_tokens=9)),
    ]
    codes = [output.multimodal_output["codes"].tolist() for output in outputs]
    assert len(codes[0]) == 3 and codes == [codes[0]] * 3
    with pytest.raises(ValueError, match="each of 2 stages"):
        omni.generate("Hi.", [params])


def test_bad_prompts_fail_alone_and_the_list_keeps_its_order(omni):
    bad = [
        (prompt(2, speaker="nobody"), "nobody"),
        (prompt(2, text=" "), "empty"),
        (prompt(2, text="\ud800"), "text"),
        (prompt(2, speeker="ryan"), "'speaker'"),
        (prompt(2, language=5), "language"),
        ({"additional_information": {"speaker": "ryan", "language": "English"}}, "needs `text`"),
        ({"promt": "Hi."}, "'prompt'"),
        ({"prompt": "Hi.", "temperature": "hot"}, "temperature"),
        ({"prompt": "Hi.", "multi_modal_data": {"image": object()}}, "image"),
        ({"prompt": "Hi.", "modalities": ["text"]}, "modalities"),
        ({"messages": [{"role": "user", "content": "Hi.", "tool_calls": []}]}, "tool_calls"),
        ({"prompt": "Hi.", "multi_modal_data": {"image": torch.zeros(4, 4, 3)}}, "takes no image"),
        ({"prompt": "Hi.", "multi_modal_data": {"video": torch.zeros(2, 4, 4, 3)}}, "takes no video"),
        ({"prompt": "Hi.", "mm_processor_kwargs": {"fps": 1}}, "mm_processor_kwargs"),
        ({"prompt": "Hi.", "logprobs": 1}, "logprobs"),
        ({"prompt": "Hi.", "additional_information": {"speaker": "nobody"}}, "nobody"),
        (prompt(2, ref_audio=(torch.zeros(9, dtype=torch.bfloat16), torch.tensor(8000))), "Base"),
        (None, "string or a dict"),
    ]
    first, *failed, last = outputs = omni.generate([prompt(9), *(case for case, _ in bad), prompt(2)])
    assert [output.request_id.split("_")[0] for output in outputs] == [str(n) for n in range(len(bad) + 2)]
    assert [len(output.multimodal_output["audio"]) for output in (first, last)] == [9 * FRAME, 2 * FRAME]
    for output, (_, cause) in zip(failed, bad, strict=True):
        assert cause in output.error
        assert (output.error_status_code, output.error_type) == (400, "invalid_request_error")


def test_an_unread_generator_loses_nothing(omni):
    outputs = omni.generate([prompt(2), prompt(200, initial_codec_chunk_frames=1)], py_generator=True)
    next(outputs)
    until(lambda: not held(omni), 120)
    time.sleep(STALL_SECONDS + 1)
    assert len(next(outputs).multimodal_output["audio"]) == 200 * FRAME


def test_abort_and_a_dropped_generator_end_requests(omni):
    outputs = omni.generate([prompt(2), prompt(3000), prompt(3000)], py_generator=True)
    batch = next(outputs).request_id.removeprefix("0_")
    omni.abort([f"1_{batch}", "unknown"])
    assert next(outputs).outputs[0].finish_reason == "abort"
    assert until(lambda: held(omni))
    outputs.close()
    until(lambda: not held(omni), 5)


def test_ctrl_c_aborts_the_batch_and_leaves_the_engine_open(omni):
    def interrupt():
        until(lambda: held(omni))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        omni.generate([prompt(3000)] * 6)
    until(lambda: not held(omni), 5)
    assert omni.generate(prompt(2))[0].error is None


def test_omni_works_inside_a_running_loop(omni):
    async def cell():
        return omni.generate(prompt(2))

    assert len(asyncio.run(cell())[0].multimodal_output["audio"]) == 2 * FRAME


def test_log_stats_writes_a_record_per_request_and_a_summary(omni, caplog):
    with caplog.at_level(logging.INFO, "omni.stats"):
        omni.generate([prompt(2), prompt(3)])
    *requests, summary = [json.loads(r.getMessage()) for r in caplog.records if r.name == "omni.stats"]
    assert [record["type"] for record in requests] == ["request_level_metrics"] * 2
    assert (summary["e2e_requests"], summary["stages"][0]["tokens"]) == (2, 5)
    assert summary["e2e_total_tokens"] == sum(record["e2e_total_tokens"] for record in requests)


def test_the_profiler_writes_traces(omni, tmp_path):
    omni.start_profile(str(tmp_path / "trace"))
    omni.generate(prompt(2))
    paths = omni.stop_profile()
    assert paths and all(path.startswith(str(tmp_path)) and os.path.getsize(path) for path in paths)


def test_traces_go_to_vllms_profiler_folder(omni, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", str(tmp_path / "new"))
    omni.start_profile()
    assert sorted(omni.stop_profile()) == sorted(map(str, (tmp_path / "new").iterdir())) != []


def test_streamed_pieces_hold_only_new_samples(omni, engine):
    whole = omni.generate(prompt(40))[0].multimodal_output
    pieces = asyncio.run(read(engine.generate(prompt(40))))
    assert len(pieces) > 2
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    for key in ("audio", "codes"):
        joined = torch.cat([piece.multimodal_output[key] for piece in pieces])
        np.testing.assert_allclose(joined, whole[key], atol=1e-4)


def test_request_output_lists_all_chunks_so_far(engine):
    pieces = asyncio.run(read(engine.generate(prompt(40))))
    for count, piece in enumerate(pieces, 1):
        so_far = piece.request_output.outputs[0].multimodal_output
        for key in ("audio", "codes"):
            joined = torch.cat([one.multimodal_output[key] for one in pieces[:count]])
            assert torch.equal(torch.cat(so_far[key]), joined)
    assert len(torch.cat(so_far["audio"])) == 40 * FRAME and so_far["sr"] == 24000
    assert len(pieces[-1].request_output[0].outputs[0].token_ids) == 40


def test_a_stream_of_deltas_keeps_no_audio(engine):
    async def most_chunks_alive():
        chunks, most = [], 0
        async for piece in engine.generate(prompt(80), [None, {"output_kind": RequestOutputKind.DELTA}]):
            chunks.append(weakref.ref(piece.request_output.outputs[0].multimodal_output["audio"]))
            most = max(most, sum(chunk() is not None for chunk in chunks))
        return most, len(chunks)

    most, count = asyncio.run(most_chunks_alive())
    assert most <= 2 < count


def test_both_argument_orders_work(engine):
    params = [SamplingParams(max_tokens=3, min_tokens=3, output_kind="FINAL_ONLY"), SamplingParams()]
    params[1].output_kind = "FINAL_ONLY"
    calls = [
        engine.generate("Hi.", "mine", params),
        engine.generate("Hi.", "mine", sampling_params_list=params),
        engine.generate("Hi.", params, "mine", priority=1, lora_request=None, session_id="s"),
        engine.generate(prompt="Hi.", request_id="mine", sampling_params_list=params),
    ]
    for call in calls:
        [output] = asyncio.run(read(call))
        assert (output.request_id, len(output.multimodal_output["audio"])) == ("mine", 3 * FRAME)
    with pytest.raises(InvalidRequestError, match="lora_request"):
        asyncio.run(read(engine.generate("Hi.", lora_request=object())))


def test_async_abort_and_leaving_the_generator_end_requests(engine):
    async def scenario():
        aborted, left = engine.generate(prompt(3000), "a"), engine.generate(prompt(3000), "b")
        await asyncio.gather(anext(aborted), anext(left))
        with pytest.raises(InvalidRequestError, match="running already"):
            await anext(engine.generate("Hi.", "a"))
        await engine.abort("a")
        await left.aclose()
        return (await read(aborted))[-1]

    last = asyncio.run(scenario())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
    until(lambda: not held(engine), 1)


def test_without_async_chunk_audio_comes_whole_and_close_ends_everything(model):
    omni = Omni(model, **SMALL, async_chunk=False)
    engine = as_async(omni)
    workers = [psutil.Process(pid) for pid in first_pids(engine._engine.orchestrator).values()]
    with omni, ThreadPoolExecutor() as pool:
        [output] = asyncio.run(read(engine.generate(prompt(40))))
        assert (output.finished, len(output.multimodal_output["audio"])) == (True, 40 * FRAME)
        running = pool.submit(omni.generate, prompt(3000))
        until(lambda: held(engine))
        omni.shutdown(timeout=5)
        assert running.result(10)[0].error_status_code == 503
    assert all(map(is_gone, workers)) and not omni.is_running
    with pytest.raises(EngineDeadError):
        omni.generate("Hi.")
    with pytest.raises(EngineDeadError):
        asyncio.run(engine.check_health())


def test_a_wrong_stage_or_modality_is_refused(model):
    with pytest.raises(ConfigError, match="thinker"):
        AsyncOmni(model, **SMALL, stage_overrides={"thinker": {"max_num_seqs": 1}})
    with pytest.raises(ConfigError, match="output_modalities"):
        AsyncOmni(model, **SMALL, output_modalities=["text"])
