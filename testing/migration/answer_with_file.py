"""Start a model with a deployment file, save its answer's audio and print its text."""

import sys

import soundfile

from omni_entrypoints import Omni

model, file = sys.argv[1:]
# Some files ask for random weights, whose answer could not be checked.
with Omni(model, deploy_config=file, load_format="auto") as omni:
    prompt = "Hello." if "TTS" in model else {"messages": [{"role": "user", "content": "Hello."}]}
    for output in omni.generate(prompt, use_tqdm=False):
        if output.final_output_type == "audio":
            soundfile.write("answer.wav", output.multimodal_output["audio"], output.multimodal_output["sr"])
        else:
            print(output.outputs[0].text)
