"""One sample of a chat reply: whole or streamed, in OpenAI's shape or in vLLM-Omni's."""

import itertools
import time
from collections.abc import AsyncGenerator

import numpy as np

from omni_core.outputs import Audio
from omni_entrypoints.audio.writer import AudioFormat
from omni_entrypoints.audio.writer import Writer as AudioWriter
from omni_entrypoints.engine.call import join
from omni_entrypoints.engine.logprobs import for_chat, for_codes, for_codes_end, for_prompt_on_thread
from omni_entrypoints.engine.spelling import Speller
from omni_entrypoints.server.context import LIFETIME_SECONDS, ServerContext, new_audio_id
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.text.answer import Answer, Written
from omni_entrypoints.server.text.chat_body import FORMATS, ChatOptions


class Writer:
    """Gives an answer the shape of a whole reply, or of a stream's chunks."""

    def __init__(
        self, context: ServerContext, body: ChatOptions, answer: Answer, model: str, speller: Speller | None
    ) -> None:
        self._body, self.answer, self._speller = body, answer, speller
        self._rate, self._transcripts = context.engine.pipeline.sample_rate, context.transcripts
        self._head: Json = {"id": f"chatcmpl-{answer.call.id}", "created": int(time.time()), "model": model}
        self._form = AudioFormat(FORMATS[body.format])
        self._audio_id = new_audio_id()
        self._expires_at = self._head["created"] + LIFETIME_SECONDS
        self._speaks = answer.call.plan.legs[-1].stage != answer.thinker
        self._talker = answer.call.scored_stage(answer.call.plan)
        """The stage whose codes the reply gives, if it was asked for logprobs."""
        [sampling] = (leg.sampling for leg in answer.call.plan.legs if leg.stage == answer.thinker)
        self._gives_logprobs = sampling is not None and sampling.logprobs is not None
        self._opening: Json = {"role": "assistant"}
        self._call_numbers = itertools.count()

    async def whole(self) -> Json:
        body, answer = self._body, self.answer
        pieces = [piece async for piece in answer]
        texts = [piece for piece in pieces if isinstance(piece, Written)]
        content = "".join(text.content for text in texts)
        calls = [call for text in texts for call in _tool_calls(text)]
        transcript = "".join(text.transcript for text in texts)
        reasoning = "".join(text.reasoning for text in texts)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning and body.include_reasoning is not False:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        choice = {"index": answer.index, "message": message, "stop_reason": answer.stop_reason}
        choice |= self._tokens(texts)
        choices = [choice | {"finish_reason": answer.reason if body.openai_shape else answer.text_reason}]
        if not (body.gives_text or calls):
            choices = []
        if self._speaks and (content or not calls):
            speech = join([piece for piece in pieces if isinstance(piece, Audio)])
            file = await self._file(speech.samples)
            audio = {"id": self._audio_id, "data": file, "expires_at": self._expires_at}
            self._transcripts.keep(self._audio_id, transcript)
            if body.openai_shape:
                message["audio"] = audio | {"transcript": transcript}
            else:
                choices.append(self._audio_choice(audio | {"transcript": ""}, len(speech.samples)))
            choices[-1] |= for_codes(speech) | self._codes_end() if self._talker else {}
        reply = self._head | {"object": "chat.completion", "choices": choices, "usage": answer.usage}
        if body.return_stage_metrics or not body.openai_shape:
            reply["metrics"] = answer.call.record()
        if self._speller and (scores := texts[0].tokens.prompt_logprobs):
            reply["prompt_logprobs"] = await for_prompt_on_thread(scores, self._speller.text)
        return reply | self._prompt()

    async def chunks(self) -> AsyncGenerator[Json, None]:
        body, answer = self._body, self.answer
        encoder = AudioWriter(self._form, self._rate) if body.openai_shape else None
        modality, spoken = "text", False
        transcript = []
        try:
            if encoder and self._speaks:
                await encoder.write()  # Opens the codec while the model works.
            async for piece in answer:
                if isinstance(piece, Written):
                    transcript.append(piece.transcript)
                    if delta := self._text_delta(piece):
                        yield self._chunk(delta, "text", **self._tokens([piece]))
                    continue
                if self._talker and piece.codes is not None:
                    yield self._chunk({}, "audio", **for_codes(piece))
                if len(samples := piece.samples):
                    modality, spoken = "audio", True
                    data = await (encoder.write(samples) if encoder else self._file(samples))
                    answer.sample.stream.encoded()
                    if encoder is None:
                        yield self._chunk({"content": data}, modality)
                    elif data:
                        yield self._chunk({"audio": {"id": self._audio_id, "data": data}}, modality)
            rest = await encoder.write(last=True) if encoder and self._speaks else b""
        finally:  # A client that interrupts the reply has its id too.
            if encoder and self._speaks:
                encoder.close()
                self._transcripts.keep(self._audio_id, "".join(transcript))
        if encoder and self._speaks and (spoken or answer.reason != "tool_calls"):
            yield self._chunk({"audio": {"id": self._audio_id, "data": rest}}, modality)
            yield self._chunk({"audio": {"expires_at": self._expires_at}}, modality)
        ends = {"finish_reason": answer.reason, "stop_reason": answer.stop_reason} | self._codes_end()
        last = self._chunk({}, modality, **ends)
        yield last | ({"metrics": answer.call.record()} if body.return_stage_metrics else {})

    def usage_chunk(self, usage: Json) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": [], "usage": usage}

    def _codes_end(self) -> Json:
        return for_codes_end(self.answer.sample.finished.get(self._talker)) if self._talker else {}

    def _text_delta(self, written: Written) -> Json:
        calls = [{"index": next(self._call_numbers), **call} for call in _tool_calls(written)]
        delta: Json = {"tool_calls": calls} if calls else {}
        has_tokens = written.tokens.token_ids and (self._speller or self._body.return_token_ids)
        if self._body.gives_text and (written.content or has_tokens):
            delta["content"] = written.content
        if written.reasoning and self._body.gives_text and self._body.include_reasoning is not False:
            delta["reasoning"] = written.reasoning
        if written.transcript and self._body.openai_shape and self._speaks:
            delta["audio"] = {"id": self._audio_id, "transcript": written.transcript}
        return delta

    def _chunk(self, delta: Json, modality: str, **fields: object) -> Json:
        choice = {"index": self.answer.index, "delta": self._opening | delta}
        choice |= {"logprobs": None, "finish_reason": None}
        chunk = self._head | {"object": "chat.completion.chunk", "choices": [choice | fields]}
        if self._opening:
            chunk |= self._prompt()
            self._opening = {}
        if not self._body.openai_shape:
            chunk["modality"] = modality
        return chunk

    def _audio_choice(self, audio: Json, count: int) -> Json:
        about = {
            "format": self._body.format,
            "sample_rate_hz": self._rate,
            "frame_count": count,
            "channels": 1,
        }
        return {
            "index": self.answer.index,
            "message": {"role": "assistant", "content": None, "audio": audio},
            "audio_metadata": about,
            "logprobs": None,
            "finish_reason": self.answer.reason,
        }

    def _tokens(self, texts: list[Written]) -> Json:
        fields: Json = {"logprobs": None}
        if (speller := self._speller) and self._gives_logprobs:
            fields["logprobs"] = {
                "content": [one for text in texts for one in for_chat(text.tokens, speller)]
            }
        if self._body.return_token_ids:
            fields["token_ids"] = [token for text in texts for token in text.tokens.token_ids]
        return fields

    def _prompt(self) -> Json:
        ids = self.answer.call.plan.prompt_token_ids
        return {"prompt_token_ids": ids} if self._body.return_token_ids else {}

    async def _file(self, samples: np.ndarray) -> bytes:
        return await AudioWriter(self._form, self._rate).whole(samples)


def _tool_calls(written: Written) -> list[Json]:
    return [{"id": id, "type": "function", "function": call} for id, call in written.calls.items()]
