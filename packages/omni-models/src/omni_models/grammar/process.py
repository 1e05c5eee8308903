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
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from omni_core.errors import InvalidRequestError
from omni_core.ipc.frames import FrameReader, FrameWriter
from omni_core.runners.autoregressive.masks import mask_bytes
from omni_models.grammar import lark
from omni_models.grammar.messages import Answers, Orders, Start
from omni_models.processing.constraints import Grammar
from omni_models.processing.reply import TAGS
from omni_models.processing.vocabulary import read_tokenizer

STACK_BYTES = 256 << 20
"""llguidance recurses along a chain of rules or references. This holds the longest that the size limit lets
through, and only what is used of it takes memory."""
BATCH_THREADS, OWN_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8), 16
SLOW_SECONDS = 0.008
"""After a batch of masks that took longer, each is made on a thread of its own, once. A request whose own
took half as long keeps that thread, so that no other waits for it."""
IDLE_SECONDS = 5.0
"""How long a compiler may run on once no request is open. Only the end of the process can stop it."""


@dataclass
class _Request:
    id: int
    field: str
    matcher: LLMatcher
    is_suspect: bool = False
    is_slow: bool = False


class Matchers:
    def __init__(self, start: Start, send: Callable[[Answers], None]) -> None:
        self._tokenizer, self._send = _load_tokenizer(start), send
        self._mask_bytes = mask_bytes(start.vocab)
        self._open: set[int] = set()
        self._requests: dict[int, _Request] = {}
        """The open requests whose grammars are compiled."""
        self._compiling: set[Future[None]] = set()
        self._executor, self._threads = LLExecutor(BATCH_THREADS), ThreadPoolExecutor(OWN_THREADS)
        self._compiled = lru_cache(16)(self._compile)

    @property
    def is_wasting_time(self) -> bool:
        return bool(self._compiling) and not self._open

    def take(self, orders: Orders) -> None:
        for id_, grammar, tokens in orders.opened:
            self._open.add(id_)
            self._compiling.add(future := self._threads.submit(_or_exit, self._begin, id_, grammar, tokens))
            future.add_done_callback(self._compiling.discard)
        batch = []
        for id_, token in orders.tokens:
            if (request := self._requests[id_]).is_slow or request.is_suspect:
                self._threads.submit(_or_exit, self._advance_alone, request, token)
            else:
                batch.append((request, token))
        if len(batch) == 1:
            self._advance_alone(*batch[0])
        elif batch:
            self._advance_together(batch)
        for id_ in orders.closed:
            self._open.remove(id_)
            self._requests.pop(id_, None)

    def _compile(self, encoded: bytes) -> LLMatcher:
        text = lark.write(msgspec.msgpack.decode(encoded, type=Grammar))
        return LLMatcher(self._tokenizer, text, log_level=0, limits=lark.LIMITS)

    def _begin(self, id_: int, grammar: Grammar, tokens: list[int]) -> None:
        if id_ not in self._open:
            return self._send(Answers(refusals=[(id_, "It was closed.", None)]))
        try:
            matcher = self._compiled(msgspec.msgpack.encode(grammar)).deep_copy()
        except InvalidRequestError as error:
            return self._send(Answers(refusals=[(id_, str(error), error.param)]))
        matcher.consume_tokens(tokens)
        self._requests[id_] = request = _Request(id_, grammar.field, matcher)
        if id_ not in self._open:  # It was closed meanwhile.
            self._requests.pop(id_, None)
        self._answer([request], [matcher.compute_bitmask()])

    def _advance_alone(self, request: _Request, token: int) -> None:
        began = time.thread_time()
        request.matcher.consume_token(token)
        mask = request.matcher.compute_bitmask()
        request.is_slow |= time.thread_time() - began > SLOW_SECONDS / 2
        request.is_suspect = False
        self._answer([request], [mask])

    def _advance_together(self, batch: list[tuple[_Request, int]]) -> None:
        """On llguidance's threads: Python's would spend more time on the GIL than on the masks."""
        requests, began = [request for request, _ in batch], time.monotonic()
        masks = allocate_token_bitmask(len(batch), self._tokenizer.vocab_size)
        self._executor.consume_token_par([(request.matcher, token) for request, token in batch])
        fill_next_token_bitmask_par(
            self._executor, [(one.matcher, n) for n, one in enumerate(requests)], masks
        )
        if time.monotonic() - began > SLOW_SECONDS:
            for request in requests:
                request.is_suspect = True
        self._answer(requests, [mask.tobytes() for mask in masks])

    def _answer(self, requests: list[_Request], masks: list[bytes]) -> None:
        answers, by_mask = Answers(), dict[bytes, list[int]]()
        for request, mask in zip(requests, masks, strict=True):
            if request.matcher.is_error():
                cause = lark.shortened(request.matcher.get_error())
                message = f"{request.field} cannot be enforced: {cause}. Simplify it."
                answers.refusals.append((request.id, message, request.field))
            else:  # llguidance's masks may have spare bits.
                by_mask.setdefault(mask[: self._mask_bytes], []).append(request.id)
        answers.masks = [(memoryview(mask), ids) for mask, ids in by_mask.items()]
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
        if not select.select([incoming], [], [], IDLE_SECONDS)[0] and matchers.is_wasting_time:
            break
        for message in reader.read():
            matchers.take(msgspec.msgpack.decode(message, type=Orders))
    os._exit(0)  # Without waiting for a compiler.


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    os.environ["RUST_MIN_STACK"] = str(STACK_BYTES)
    sockets = socket.socket(fileno=0), socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    _thread = threading.Thread(
        target=_or_exit, args=(_serve, msgspec.json.decode(sys.argv[1], type=Start), *sockets)
    )
    _thread.start()
    _thread.join()
