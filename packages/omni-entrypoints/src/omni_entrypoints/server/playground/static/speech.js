// Reads a text aloud.

import { events, post } from "./api.js";
import { setStatus } from "./dom.js";
import { chosenVoice, hasVoice } from "./voices.js";

async function run({ asked, answer, signal, since }) {
  const body = { input: asked.text, ...chosenVoice(), response_format: "pcm", stream_format: "sse" };
  const response = await post("v1/audio/speech", body, signal);
  answer.requests.push(response.headers.get("x-request-id"));
  setStatus("Reading");
  for await (const event of events(response, signal)) {
    if (event.audio) answer.speak(event.audio, since);
    answer.ended(event.finish_reason);
  }
}

export const readAloud = (model) =>
  model.reads_aloud && {
    name: "Read aloud",
    hint: "Type a text, and hear it as it is made.",
    placeholder: "What the voice should say",
    missing: "Type a text first.",
    verb: "Read",
    kinds: [],
    settings: model.instructions ? ["voice", "manner"] : ["voice"],
    check: hasVoice,
    run,
  };
