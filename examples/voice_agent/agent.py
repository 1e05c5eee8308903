"""A LiveKit voice agent that looks up orders. docs/guide/voice-agent.md goes through it.

python agent.py console
"""

import os

from livekit import agents
from livekit.plugins import openai
from openai.types.realtime.realtime_audio_input_turn_detection import SemanticVad

ORDERS = {17: "arrives on Friday", 42: "was delivered yesterday"}


class Clerk(agents.Agent):
    def __init__(self) -> None:
        super().__init__(instructions="You answer a shop's phone. Keep to one short sentence.")

    @agents.function_tool
    async def order_status(self, number: int) -> str:
        """Look up where an order is.

        Args:
            number: The order's number.
        """
        return f"Order {number} {ORDERS.get(number, 'does not exist')}."


def realtime_model() -> openai.realtime.RealtimeModel:
    return openai.realtime.RealtimeModel(
        base_url=os.environ.get("OMNI_URL", "http://localhost:8000/v1"),
        api_key=os.environ.get("OMNI_API_KEY", "none"),
        turn_detection=SemanticVad(type="semantic_vad", create_response=True, interrupt_response=True),
    )


server = agents.AgentServer()


@server.rtc_session()
async def call(context: agents.JobContext) -> None:
    await agents.AgentSession(llm=realtime_model()).start(Clerk(), room=context.room)


if __name__ == "__main__":
    agents.cli.run_app(server)
