"""The process that compiles grammars and makes their masks, for one stage. It ends when its socket closes.

In the worker, llguidance would hold the GIL for a second while it reads a vocabulary, and a grammar that
overflows its stack would end every request.
"""

import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer

from omni_core.errors import InvalidRequestError
from omni_core.ipc.frames import FrameReader, FrameWriter
from omni_core.runners.autoregressive.masks import mask_bytes
from omni_models.grammar import lark
from omni_models.grammar.constraints import Grammar
from omni_models.grammar.messages import Answers, Orders, Start
from omni_models.processing.reply import TAGS
from omni_models.processing.vocabulary import read_tokenizer

STACK_BYTES = 256 << 20
"""llguidance recurses along a chain of rules or references. This holds the longest that the size limit lets
through, and only what is used of it takes memory."""
QUICK_THREADS, SLOW_THREADS = 4, 16
BATCH = 16
SLOW_SECONDS = 0.002
"""A request whose last mask took longer gets a thread to itself, so that no other waits for it."""


@dataclass
class _Request:
    id: int
    field: str
    matcher: LLMatcher | None = None
    is_slow: bool = False


class Matchers:
    def __init__(self, start: Start, send: Callable[[Answers], None]) -> None:
        self._tokenizer, self._send = _load_tokenizer(start), send
        self._mask_bytes = mask_bytes(start.vocab)
        self._requests: dict[int, _Request] = {}
        self._quick, self._slow = ThreadPoolExecutor(QUICK_THREADS), ThreadPoolExecutor(SLOW_THREADS)
        self._compiled = lru_cache(16)(self._compile)

    def take(self, orders: Orders) -> None:
        for id_, grammar in orders.opened:
            self._requests[id_] = request = _Request(id_, grammar.field)
            self._slow.submit(_or_exit, self._open, request, grammar)
        steps = [(self._requests[id_], token) for id_, token in orders.tokens]
        quick = [step for step in steps if not step[0].is_slow]
        for step in steps:
            if step[0].is_slow:
                self._slow.submit(_or_exit, self._advance, [step])
        for at in range(0, len(quick), BATCH):
            self._quick.submit(_or_exit, self._advance, quick[at : at + BATCH])
        for id_ in orders.closed:
            del self._requests[id_]

    def _compile(self, encoded: bytes) -> LLMatcher:
        text = lark.write(msgspec.msgpack.decode(encoded, type=Grammar))
        return LLMatcher(self._tokenizer, text, log_level=0, limits=lark.LIMITS)

    def _open(self, request: _Request, grammar: Grammar) -> None:
        if request.id not in self._requests:
            return
        try:
            request.matcher = self._compiled(msgspec.msgpack.encode(grammar)).deep_copy()
        except InvalidRequestError as error:
            return self._send(Answers(refusals=[(request.id, str(error), error.param)]))
        self._advance([(request, None)])

    def _advance(self, steps: list[tuple[_Request, int | None]]) -> None:
        answers, masks = Answers(), []
        for request, token in steps:
            matcher, began = request.matcher, time.thread_time()
            assert matcher
            if token is not None:
                matcher.consume_token(token)
            mask = matcher.compute_bitmask()[: self._mask_bytes]  # It has spare bits.
            request.is_slow = time.thread_time() - began > SLOW_SECONDS
            if matcher.is_error():
                message = f"{request.field} cannot be enforced: {lark.shortened(matcher.get_error())}."
                answers.refusals.append((request.id, f"{message} Simplify it.", request.field))
            else:
                answers.requests.append(request.id)
                masks.append(mask)
        answers.masks = memoryview(b"".join(masks))
        self._send(answers)


def _load_tokenizer(start: Start) -> LLTokenizer:
    """No text matches an added token such as `<|im_end|>`. The reply parser's tags become ordinary tokens, as
    it finds them by their text, however that is spelled."""
    tokenizer = read_tokenizer(Path(start.tokenizer_folder))
    file, size = json.loads(tokenizer.to_str()), max(start.vocab, tokenizer.get_vocab_size())
    if isinstance(vocab := file["model"]["vocab"], dict):
        vocab |= {token["content"]: token["id"] for token in file["added_tokens"]}
        file["added_tokens"] = [token for token in file["added_tokens"] if token["content"] not in TAGS]
    return LLTokenizer(json.dumps(file), n_vocab=size, eos_token=start.eos_ids)


def _or_exit(work: Callable[..., None], *arguments: Any) -> None:
    """An error that a thread kept to itself would leave a request without an answer."""
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _serve(start: Start, incoming: socket.socket, outgoing: socket.socket) -> None:
    reader, writer = FrameReader(incoming), FrameWriter(outgoing)
    matchers = Matchers(start, lambda answers: writer.write([msgspec.msgpack.encode(answers)]))
    while not reader.has_ended:
        select.select([incoming], [], [])
        for message in reader.read():
            matchers.take(msgspec.msgpack.decode(message, type=Orders))
    os._exit(0)  # Without waiting for a compiler.


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    sockets = socket.socket(fileno=0), socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    _thread = threading.Thread(
        target=_or_exit, args=(_serve, msgspec.json.decode(sys.argv[1], type=Start), *sockets)
    )
    _thread.start()
    _thread.join()
