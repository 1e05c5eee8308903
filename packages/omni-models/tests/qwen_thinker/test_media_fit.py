"""Images and videos are scaled and thinned to the room that the prompt and the answer leave."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.request import RgbImage, Video
from omni_core.sampling import SamplingParams
from omni_models.qwen_thinker.media import Features
from omni_models.qwen_thinker.processor import MultimodalProcessor
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.reference.omni_cases import Case, ask, clip, request, thinker_config

CONTEXT, AMPLE = 8192, 1 << 22


def blank(*shape):
    return np.broadcast_to(np.uint8(0), (*shape, 3))


def film(seconds, height=720, width=1280, sound=None):
    return Video(blank(2 * seconds, height, width), 2.0, sound)


PHOTO = RgbImage(blank(3024, 4032))


@pytest.fixture(scope="module", params=["qwen3", "qwen25"])
def processor(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    is_qwen3 = request.param == "qwen3"
    folder = tiny_qwen3_omni.write(folder, weights=False) if is_qwen3 else tiny_qwen2_5_omni.describe(folder)
    config = thinker_config(folder)
    config.preprocessor.min_pixels, config.preprocessor.max_pixels = 3136, 12_845_056  # As published.
    return MultimodalProcessor(config, Deployment())


def prepare(processor, case, max_tokens=2048, context=CONTEXT):
    return processor.prepare(request(case, [SamplingParams(max_tokens=max_tokens)]), context)


def seconds(span):
    return span.grid[0] * span.seconds_per_grid


@pytest.mark.parametrize(
    ("max_tokens", "left"), [(16, 16), (2048, 2048), (5000, 5000), (None, 2000), (8100, 4000)]
)
def test_a_photo_is_scaled_to_what_the_answer_leaves(processor, max_tokens, left):
    prompt = prepare(processor, ask(PHOTO, "What is this?"), max_tokens)
    assert 0.75 * (CONTEXT - left) < len(prompt.ids) <= CONTEXT - left
    _, height, width = prompt.spans[0].grid
    assert width / height == pytest.approx(4 / 3, rel=0.03)


@pytest.mark.parametrize("max_tokens", [16, None, 8100, 10**6])
def test_what_fits_is_not_scaled(processor, max_tokens):
    case = ask(RgbImage(blank(1800, 2400)), RgbImage(blank(480, 640)))
    assert prepare(processor, case, max_tokens).ids == prepare(processor, case, 1, AMPLE).ids


def test_a_video_is_scaled_before_it_is_thinned(processor):
    short, long = (prepare(processor, ask(film(length))).spans[0] for length in (12, 120))
    assert short.grid[0] == 12 and 4000 < short.rows <= 6144
    assert 30 < long.grid[0] < 60 and 110 <= long.rows / long.grid[0] <= 128
    assert (seconds(short), seconds(long)) == pytest.approx((12, 120))


def test_a_thinned_video_keeps_evenly_spaced_frames(processor):
    frames = np.broadcast_to(np.arange(40, dtype=np.uint8)[:, None, None, None], (40, 32, 32, 3))
    made = processor.plan(request(ask(Video(frames)), [SamplingParams()]), {"thinker": 800})
    kept = made.legs[0].input.items[0].frames[:, 0, 0, 0]
    assert len(kept) in (8, 10) and kept.tolist() == list(range(0, 40, 40 // len(kept)))


def test_a_videos_sound_is_kept_whole(processor):
    case = ask(film(30, sound=clip(30, 0)), use_audio_in_video=True)
    fitted, whole = prepare(processor, case), prepare(processor, case, context=AMPLE)
    assert len(fitted.ids) <= CONTEXT - 2048 and fitted.spans[0].audio_rows == whole.spans[0].audio_rows > 0
    assert fitted.positions[:, 0].max() == pytest.approx(whole.positions[:, 0].max(), abs=30)


def test_the_largest_items_shrink_first(processor):
    icon = RgbImage(blank(224, 224))
    spans = prepare(processor, ask(PHOTO, icon, film(12), PHOTO)).spans
    assert spans[1].grid == prepare(processor, ask(icon)).spans[0].grid
    assert all(1300 < span.rows < 2000 for span in (spans[0], *spans[2:]))


def test_a_long_text_does_not_squeeze_out_a_small_image(processor):
    case = ask(RgbImage(blank(480, 640)), "1" * 6500)
    assert prepare(processor, case).ids == prepare(processor, case, 1, AMPLE).ids


def test_later_turns_keep_the_photos_size(processor):
    first = ask(PHOTO, "What is this?")
    later = Case([*first.turns, ("assistant", ["1" * 300]), ("user", ["And then?"])])
    ids = prepare(processor, first).ids
    assert prepare(processor, later).ids[: len(ids)] == ids


def test_an_image_that_its_decoder_scaled_counts_at_its_full_size(processor):
    scaled = RgbImage(blank(300, 400), (3024, 4032))
    assert prepare(processor, ask(scaled)).ids == prepare(processor, ask(PHOTO)).ids


def test_explicit_options_are_kept_or_refused_from_sizes_alone(processor, monkeypatch):
    monkeypatch.delattr(Features, "of")
    side = processor.config.thinker.vision_config.row_side
    assert prepare(processor, ask(PHOTO, min_pixels=np.int64(7000 * side**2))).spans[0].rows >= 7000
    assert prepare(processor, ask(film(60), fps=2)).spans[0].grid[0] == 60
    huge = ask(RgbImage(blank(64, 64)), min_pixels=10**8)
    for case, option in ((huge, "min_pixels"), (ask(film(120), fps=2), "fps")):
        with pytest.raises(InvalidRequestError, match=f"Lower {option} in mm_processor_kwargs"):
            processor.plan(request(case, [SamplingParams()]), {"thinker": CONTEXT})
    counted = processor.tokenize(request(huge, [SamplingParams()]), {"thinker": CONTEXT}, AMPLE)
    assert len(counted) > 10**8 / side**2


SIDES = st.integers(40, 5000)
IMAGES = st.builds(lambda *size: RgbImage(blank(*size)), SIDES, SIDES)
FILMS = st.builds(film, st.integers(1, 120), SIDES, SIDES)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(IMAGES, max_size=6),
    st.lists(FILMS, max_size=3),
    st.integers(600, 20_000),
    st.none() | st.integers(1, 30_000),
)
def test_any_mix_fits_and_videos_keep_their_length(processor, images, films, context, max_tokens):
    case = ask(*images, *films, "Compare them.")
    prompt = prepare(processor, case, max_tokens, context)
    assert len(prompt.ids) + (max_tokens if max_tokens and max_tokens < context / 4 else 16) <= context
    for span, (sight, rows), item in zip(prompt.spans, prompt.items, [*images, *films], strict=True):
        assert len(rows) == span.rows > 0 and -(-len(sight.kept) // 2) == span.grid[0]
        if isinstance(item, Video):
            assert seconds(span) == pytest.approx(len(item.frames) / 2)
