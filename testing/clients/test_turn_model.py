"""Turns by meaning with the trained Smart Turn, against Pipecat's analyser, whose wheel holds the model.

The speech is Piper's, on which the model is often wrong. So its own verdicts are the truth here.
"""

import json
import os
import subprocess

import numpy as np
import pytest
import soxr
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3

from testing.clients.client_caller import TURN_MODEL, Caller
from testing.harness.realtime_client import RATE, floats, of, silence, talking

WHOLE = [
    "What is the capital of France?",
    "I would like to book a table for two.",
    "Can you tell me what time it is?",
    "Please cancel my last order.",
    "How many legs does a spider have?",
    "That is all I needed today.",
    "Where is the nearest train station?",
    "My package has not arrived yet.",
    "Do you open on Sundays?",
    "I forgot my password.",
    "How much does the ticket cost?",
    "Thank you very much.",
    "Could you say that again?",
    "The screen stays black when I turn it on.",
    "Is there a vegetarian menu?",
    "Send it to my home address.",
    "Yes.",
    "I have been waiting for the repair since the first week of March and nobody at your company has been "
    "able to tell me when the missing part will finally arrive at the shop in my town.",
]
BEGUN = [
    "I was thinking that maybe we could,",
    "I want to go to the store and",
    "The reason I am calling is that,",
    "Could you check whether the,",
    "I need a flight from Boston to,",
    "We could meet on Monday or,",
    "I tried to log in but,",
    "It stopped working because,",
    "I would like to order a,",
    "If it rains tomorrow then,",
    "My question is about the,",
    "Let me see if I can find my,",
    "I called you yesterday and,",
    "The last time I was there they,",
    "What I really need is a,",
    "First I opened the box and then I,",
    "Can you tell me how to,",
    "I am not sure whether,",
]
OMNIS = """
import json, sys, numpy
from omni_models.processing.smart_turn import SmartTurn
model = SmartTurn(sys.argv[1])
print(json.dumps([model.probability(clip) for clip in numpy.load(sys.argv[2]).values()]))
"""
STOPPED = "input_audio_buffer.speech_stopped"
RULES = {"type": "semantic_vad", "create_response": False}


@pytest.fixture(scope="module")
def clips(cascade):
    """Each begins with some silence, and ends with its last word."""
    made = [silence(0.3) + Caller(cascade).speech(text) for text in WHOLE + BEGUN]
    return [pcm[: 2 * np.flatnonzero(abs(floats(pcm)) > 0.02)[-1]] for pcm in made]


@pytest.fixture(scope="module")
def pipecats():
    analyser = LocalSmartTurnAnalyzerV3()
    return lambda pcm: analyser._predict_endpoint(for_model(pcm))


def for_model(pcm):
    return soxr.resample(floats(pcm), RATE, 16000)


def test_the_verdicts_are_pipecats(clips, pipecats, tmp_path):
    paused = [clip + silence(0.2) for clip in clips]
    np.savez(tmp_path / "clips.npz", *map(for_model, paused))
    command = [os.environ["OMNI_PYTHON"], "-c", OMNIS, TURN_MODEL, tmp_path / "clips.npz"]
    ours, theirs = json.loads(subprocess.check_output(command, timeout=300)), [*map(pipecats, paused)]
    assert [chance > 0.5 for chance in ours] == [bool(one["prediction"]) for one in theirs]
    # The model is quantized, so a feature's last bit can move a probability.
    np.testing.assert_allclose(ours, [one["probability"] for one in theirs], atol=0.05)
    assert 10 <= sum(chance > 0.5 for chance in ours) <= len(clips) - 10


@pytest.fixture(scope="module")
def clear(clips, pipecats):
    """By Pipecat's verdict, the clips for which that does not hang on how much of the pause it hears."""
    chances = {clip: [pipecats(clip + silence(s))["probability"] for s in (0.17, 0.3)] for clip in clips}
    return {
        True: [clip for clip in clips if min(chances[clip]) > 0.8],
        False: [clip for clip in clips if max(chances[clip]) < 0.2],
    }


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_finished_turn_ends_at_once_and_an_unfinished_one_after_three_seconds(cascade, clear, is_finished):
    assert len(clear[is_finished]) >= 5
    for number, clip in enumerate(clear[is_finished]):
        with talking(cascade.http, audio={"input": {"turn_detection": RULES}}) as talk:
            talk.append(clip, piece=len(clip))
            talk.settle()
            ends = []
            for seconds in np.diff([0, 0.35, 0.8, 3, 3.25]):
                talk.append(silence(seconds), piece=1 << 20)
                ends.append(len(of(talk.settle(), STOPPED)))
                if ends[-1]:
                    break
        assert ends == ([1] if is_finished else [0, 0, 0, 1]), number


def test_a_pause_that_is_not_the_end_leaves_one_turn_and_one_answer(cascade, clips, clear):
    begun, rest = clear[False][0], clips[0]
    heard = {"turn_detection": {"type": "semantic_vad"}, "transcription": {}}
    with talking(cascade.http, audio={"input": heard}, max_output_tokens=2) as talk:
        talk.append(begun + silence(0.8), piece=1 << 20)
        assert [event["type"] for event in talk.settle()] == ["input_audio_buffer.speech_started"]
        talk.append(rest[len(silence(0.3)) :] + silence(3.5), piece=1 << 20)
        events = talk.until("response.done") + talk.settle()
    [transcript] = of(events, "conversation.item.input_audio_transcription.completed")
    assert transcript["usage"]["seconds"] > (len(begun) + len(rest)) / 2 / RATE
    assert "France" in transcript["transcript"]
    assert len(of(events, "input_audio_buffer.committed")) == len(of(events, "response.created")) == 1
