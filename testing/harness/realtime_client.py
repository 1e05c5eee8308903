"""A realtime session through OpenAI's SDK, which checks every event against the SDK's types."""

import base64
import io
import json
from contextlib import contextmanager

import numpy as np
import openai
import pydantic
import websockets.sync.client
from openai.types.realtime import RealtimeServerEvent

EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
SECONDS = 120
RATE = 24000
OPTIONS = {"proxy": None, "max_queue": None}
MANUAL = {"input": {"turn_detection": None}}


def b64(data):
    return base64.b64encode(data).decode()


def silence(seconds):
    return bytes(2 * round(seconds * RATE))


def cough():
    """Half a second of noise that dies away."""
    burst = np.random.default_rng(0).normal(0, 6000, RATE // 2) * np.exp(-np.linspace(0, 4, RATE // 2))
    return burst.astype("<i2").tobytes()


def picture(seed, width=64, height=64):
    """A data URL of random pixels."""
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{b64(file.getvalue())}"


def of(events, kind):
    return [event for event in events if event["type"] == kind]


def sound(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of(events, "response.output_audio.delta"))


def floats(pcm):
    return np.frombuffer(pcm, "<i2").astype(np.float32) / 32768


def said(events):
    kinds = ("response.output_text.delta", "response.output_audio_transcript.delta")
    return "".join(event["delta"] for event in events if event["type"] in kinds)


class Talk:
    def __init__(self, connection):
        self.sdk, self.raw = connection, connection._connection
        self.seen = []

    def next(self):
        data = self.raw.recv(SECONDS)  # The SDK's own call has no deadline.
        EVENT.validate_json(data, strict=True)
        self.seen.append(json.loads(data))
        assert self.sdk.parse_event(data).type == self.seen[-1]["type"]
        return self.seen[-1]

    def until(self, kind):
        """The events up to the next of this type. An error on the way fails the test."""
        events = [self.next()]
        while events[-1]["type"] != kind:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events

    def error(self):
        return self.until("error")[-1]["error"]

    def update(self, **session):
        self.sdk.session.update(session={"type": "realtime", **session})
        return self.until("session.updated")[-1]["session"]

    def settle(self):
        """The events that all sent so far has caused at once."""
        self.sdk.session.update(session={"type": "realtime"})
        return self.until("session.updated")[:-1]

    def append(self, data, piece=4800):
        for start in range(0, len(data), piece):
            self.sdk.input_audio_buffer.append(audio=b64(data[start : start + piece]))

    def commit(self, data):
        self.append(data)
        self.sdk.input_audio_buffer.commit()
        return self.until("conversation.item.done")[-1]["item"]["id"]

    def write(self, text, role="user", **fields):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        self.sdk.conversation.item.create(
            item={"type": "message", "role": role, "content": content}, **fields
        )
        return self.until("conversation.item.done")[-1]["item"]["id"]

    def respond(self, **response):
        self.sdk.response.create(response=response)
        return self.until("response.done")

    def retrieve(self, id):
        self.sdk.conversation.item.retrieve(item_id=id)
        return self.until("conversation.item.retrieved")[-1]["item"]


@contextmanager
def connected(http, prefix="/v1", model="gpt-realtime", key="none", **options):
    with (
        openai.OpenAI(base_url=str(http.base_url.join(prefix)), api_key=key) as client,
        client.realtime.connect(model=model, websocket_connection_options=OPTIONS, **options) as connection,
    ):
        yield Talk(connection)


@contextmanager
def talking(http, **session):
    with connected(http) as talk:
        talk.until("session.created")
        if session:
            talk.update(**session)
        yield talk


class Plain:
    """A client without the SDK."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def next(self):
        return json.loads(self.socket.recv(SECONDS))

    until = Talk.until


@contextmanager
def plain(http, path="/v1/realtime", **options):
    address = f"ws://127.0.0.1:{http.base_url.port}{path}"
    with websockets.sync.client.connect(address, proxy=None, max_queue=None, **options) as socket:
        yield Plain(socket)
