// Reads a text aloud.

import { events, post } from "./api.js";
import { $, setStatus } from "./dom.js";
import { hasVoice } from "./voices.js";

async function run({ asked, answer, signal, since }) {
  const instructions = $("manner").value.trim() || undefined;
  const body = { input: asked.text, voice: $("voice").value, instructions };
  const response = await post("v1/audio/speech", { ...body, response_format: "pcm", stream_format: "sse" }, signal);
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
