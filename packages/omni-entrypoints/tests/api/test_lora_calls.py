"""Adapters as vLLM's and verl's scripts load and name them."""

import asyncio
from dataclasses import asdict
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file

from omni_core import ConfigError, InvalidRequestError
from omni_entrypoints import AsyncOmni, LoRARequest, Omni
from omni_entrypoints.config.options import translate
from testing.checkpoints import adapters, trained

IDS = [40, 50, 60, 70]
PROMPT = {"prompt_token_ids": IDS, "temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trained.write_text(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def paths(folder):
    model = adapters.trainable("text", folder)
    return [adapters.write(model, folder / f"a{n}", n, target_modules=adapters.ATTENTION) for n in (1, 2)]


@pytest.fixture(scope="module")
def expected(folder, paths):
    """PEFT's greedy ids, by adapter and scale."""

    def ids(path=None, scale=1.0):
        model = adapters.trainable("text", folder)
        model = adapters.merge(model, path, scale) if path else model
        made = [*IDS]
        for _ in range(6):
            made.append(int(model(torch.tensor([made])).logits[0, -1].argmax()))
        return made[len(IDS) :]

    found = {"base": ids(), 0: ids(paths[0]), 1: ids(paths[1]), "doubled": ids(paths[0], 2)}
    assert len(set(map(str, found.values()))) == 4
    return found


@pytest.fixture(scope="module")
def engine(folder):
    with Omni(folder, device="cpu", enable_lora=True, max_loras=2, max_cpu_loras=4) as omni:
        yield omni


@pytest.fixture
def omni(engine):
    yield engine
    assert all(map(engine.remove_lora, engine.list_loras()))


def said(omni, count=1, **keywords):
    outputs = omni.generate([PROMPT] * count, use_tqdm=False, **keywords)
    return [output.error or output.outputs[0].token_ids for output in outputs]


def test_a_request_loads_its_adapter_and_ids_tell_adapters_of_one_name_apart(omni, paths, expected):
    first, second = (LoRARequest("mine", n + 1, path) for n, path in enumerate(paths))
    mixed = said(omni, 4, lora_request=[first, None, second, first])
    assert mixed == [expected[key] for key in (0, "base", 1, 0)] and omni.list_loras() == [1, 2]
    assert said(omni, lora_request=second) == [expected[1]]
    assert said(omni, lora_request="mine", lora_scale=2) == [expected["doubled"]]
    assert (omni.pin_lora(2), omni.remove_lora(2), omni.pin_lora(2), omni.remove_lora(2)) == (1, 1, 0, 0)


def test_a_loaded_id_is_replaced_only_when_that_is_asked_for(omni, paths, expected):
    assert omni.add_lora(LoRARequest("mine", 7, paths[0])) and omni.add_lora(LoRARequest("mine", 7, paths[0]))
    with pytest.raises(InvalidRequestError, match="another adapter: 'mine'"):
        said(omni, lora_request=LoRARequest("mine", 7, paths[1]))
    assert said(omni, lora_request=LoRARequest("mine", 7)) == [expected[0]]
    assert said(omni, lora_request=LoRARequest("mine", 7, paths[1], load_inplace=True)) == [expected[1]]


def test_verls_tensors_replace_an_adapter(folder, paths, expected):
    named = {"lora_name": "123", "lora_int_id": 123, "lora_path": "simon_lora_path"}

    async def steps(omni):
        for number, path in enumerate(paths):
            config = asdict(peft.LoraConfig.from_pretrained(path))
            tensors = load_file(f"{path}/adapter_model.safetensors")
            await omni.add_lora(SimpleNamespace(**named, peft_config=config, lora_tensors=tensors))
            await omni.sleep(level=2)
            await omni.wake_up()
            assert await omni.reset_prefix_cache(reset_connector=True) and 123 in await omni.list_loras()
            asked = PROMPT | {"output_kind": "FINAL_ONLY"}
            [output] = [one async for one in omni.generate(asked, lora_request=SimpleNamespace(**named))]
            assert output.outputs[0].token_ids == expected[number]

    with AsyncOmni(folder, device="cpu", enable_lora=True) as omni:
        asyncio.run(steps(omni))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (3, "must be a LoRARequest"),
        ([None, None], "one entry for each of 1"),
        (LoRARequest("mine", 1), "Give lora_path"),
        (LoRARequest("mine", 0, "/no/such"), "above 0"),
        (LoRARequest("mine", 1, "/no/such"), "cannot be read"),
        (LoRARequest("mine", 1, lora_tensors={}), "together"),
    ],
)
def test_a_bad_lora_request_is_refused(omni, given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        said(omni, lora_request=given)
    assert omni.list_loras() == []


def test_a_name_that_is_not_loaded_or_a_scale_alone_fails_its_request(omni, paths):
    assert "adapter" in said(omni, lora_request=paths[0])[0]
    assert "needs an adapter" in said(omni, lora_scale=0.5)[0]


def test_lora_modules_has_vllms_forms(tmp_path):
    (file := tmp_path / "deploy.yaml").write_text("stages: [{stage_id: 0, lora_modules: {a: /x=y}}]")
    forms = ["a=/x=y", ['{"name": "a", "path": "/x=y"}'], {"a": "/x=y"}, [{"name": "a", "path": "/x=y"}]]
    for keywords in [*({"lora_modules": form} for form in forms), {"deploy_config": file}]:
        [module] = translate(keywords)[1].lora_modules
        assert (module.name, module.path) == ("a", "/x=y")
    with pytest.raises(ConfigError, match="NAME=PATH"):
        translate({"lora_modules": ["/x"]})
