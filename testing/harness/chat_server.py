"""A chat server on loopback that streams as OpenAI's does, and does what a test tells it to."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def words(text):
    """A whole reply."""
    usage = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}
    return [
        *(chunk(content=word) for word in text.replace(" ", "\0 ").split("\0")),
        chunk("stop"),
        usage,
        "[DONE]",
    ]


class ChatServer:
    def __init__(self):
        self.models = ["far"]
        self.replies = {}
        """By the last message's text: a status and body, or events, among which a number is a wait."""
        self.bodies, self.headers, self.ports, self.aborted = [], [], [], []

    async def _models(self, request):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _chat(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        self.ports.append(request.transport.get_extra_info("peername")[1])
        asked = body["messages"][-1]["content"]
        if isinstance(reply := self.replies.get(asked, words("Fine.")), tuple):
            return web.Response(status=reply[0], text=reply[1], headers={"location": "/v1/chat/completions"})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        try:
            for event in reply:
                if isinstance(event, float):
                    await asyncio.sleep(event)
                elif event is None:
                    request.transport.abort()
                else:
                    data = event if isinstance(event, str) else json.dumps(event)
                    await response.write(f": note\r\ndata: {data}\r\n\r\n".encode())
        except (asyncio.CancelledError, ConnectionError):
            self.aborted.append(asked)
            raise
        return response


@contextmanager
def chat_server():
    server, loop, app = ChatServer(), asyncio.new_event_loop(), web.Application()
    app.add_routes([web.get("/v1/models", server._models), web.post("/v1/chat/completions", server._chat)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(10)
        loop.call_soon_threadsafe(loop.stop)
        thread.join(10)
        loop.close()
