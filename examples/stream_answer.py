"""Ask the default model a question, and watch its text and speech arrive."""

import asyncio

from omni_entrypoints import AsyncOmni


async def ask(omni: AsyncOmni, question: str) -> None:
    prompt = {"messages": [{"role": "user", "content": question}], "output_kind": "DELTA"}
    async for output in omni.generate(prompt):
        if output.final_output_type == "text":
            print(output.outputs[0].text, end="", flush=True)
        elif samples := len(output.multimodal_output["audio"]):
            print(f" [{samples / output.multimodal_output['sr']:.1f} s of speech]", end="", flush=True)
    print()


with AsyncOmni() as omni:
    asyncio.run(ask(omni, "Why is the sky blue?"))
