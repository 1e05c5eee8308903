"""Read sentences aloud as one batch, into 0.wav, 1.wav and so on.

python examples/speak_batch.py [MODEL]
"""

import sys
import wave

from omni_entrypoints import Omni

SENTENCES = ["Good morning.", "The train leaves at nine.", "Please mind the gap."]

with Omni(sys.argv[1] if len(sys.argv) > 1 else "cascade") as omni:
    outputs = omni.generate([{"additional_information": {"text": text}} for text in SENTENCES])

for index, output in enumerate(outputs):
    if output.error:
        print(f"Sentence {index} failed: {output.error}")
        continue
    audio, rate = output.multimodal_output["audio"], output.multimodal_output["sr"]
    with wave.open(f"{index}.wav", "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio.clamp(-1, 1) * 32767).short().numpy().tobytes())
    print(f"{index}.wav: {len(audio) / rate:.1f} s")
