// The conversation, typed or recorded. Each request sends all of its turns.

import { events, post } from "./api.js";
import { $, setStatus } from "./dom.js";
import { dataUrl, kindOf } from "./files.js";
import { transcription } from "./transcribe.js";
import { chosenVoice, hasVoice } from "./voices.js";

export function chat(model) {
  if (!model.takes.length) return null;
  const [hears, speaks] = [model.takes, model.makes].map((kinds) => kinds.includes("audio"));
  const aloud = () => speaks && $("aloud").checked;
  // A model with a recogniser reads only a clip's words. Sent in its place, they are not heard again each turn.
  const isSent = (file) => !(model.recogniser && kindOf(file) === "audio");

  function checkSize(log, files) {
    const [limit, earlier] = [model.max_media_bytes, log.turns.flatMap((turn) => turn.files)];
    let total = earlier.filter(isSent).reduce((sum, file) => sum + file.size, 0);
    for (const file of files.filter(isSent)) {
      if ((total += file.size) <= limit) continue;
      const fix = file.size > limit ? "Attach a smaller one" : "Remove a file, or start a new conversation";
      throw new Error(`With ${file.name}, the conversation's files take over ${limit >> 20} MiB. ${fix}.`);
    }
  }

  async function listen(asked, signal) {
    const ids = [];
    for (const file of asked.files.filter((file) => kindOf(file) === "audio")) {
      const response = await transcription(file, { language: $("heard-language").value }, signal);
      ids.push(response.headers.get("x-request-id"));
      asked.hear(file, (await response.json()).text);
    }
    return ids.filter(Boolean);
  }

  /** The messages, and the name of each file by the field that holds it. */
  async function history(log) {
    const system = $("system").value.trim();
    const [messages, names] = [system ? [{ role: "system", content: system }] : [], {}];
    for (const turn of log.turns) {
      const content = [];
      for (const file of turn.files.filter(isSent)) {
        const type = `${kindOf(file)}_url`;
        names[`messages[${messages.length}].content[${content.length}]`] = file.name;
        content.push({ type, [type]: { url: await dataUrl(file) } });
      }
      const text = model.recogniser ? turn.words : turn.text;
      if (text.trim()) content.push({ type: "text", text });
      if (content.length) messages.push({ role: turn.role, content });
    }
    return { messages, names };
  }

  async function run({ asked, answer, log, signal, since }) {
    if (model.recogniser) {
      answer.requests = await listen(asked, signal);
      if (!asked.words && !asked.files.some(isSent)) throw new Error(`Nobody speaks in ${asked.files[0].name}.`);
    }
    const { messages, names } = await history(log);
    const spoken = aloud() && { modalities: ["text", "audio"], audio: { ...chosenVoice(), format: "pcm16" } };
    const body = { messages, modalities: ["text"], stream: true, ...spoken };
    const response = await post("v1/chat/completions", body, signal).catch((error) => {
      error.message = error.message.replace(/messages\[\d+\]\.content\[\d+\]/g, (field) => names[field] ?? field);
      throw error;
    });
    answer.requests.push(response.headers.get("x-request-id"));
    // Only for the screen, so it waits until the answer has begun, and outlasts a Stop.
    if (!model.recogniser) listen(asked).catch((error) => asked.note(`No transcript: ${error.message}`));
    setStatus("Answering");
    for await (const { choices } of events(response, signal)) {
      const [{ delta, finish_reason: reason }] = choices;
      answer.write(delta.content);
      if (delta.audio?.data) answer.speak(delta.audio.data, since);
      answer.ended(reason);
    }
  }

  const task = {
    name: "Chat",
    hint: hears ? "Type or record a message, or press Call and just talk." : "Type a message.",
    placeholder: "Message",
    missing: "Ask something first.",
    verb: "Send",
    kinds: model.takes.filter((kind) => kind !== "text"),
    settings: [
      "system",
      ...(speaks ? ["voice", "aloud"] : []),
      ...(model.instructions ? ["manner"] : []),
      ...(hears ? ["turn-end"] : []),
      ...(model.heard_languages.length > 1 ? ["heard-language"] : []),
    ],
    converses: true,
    takesCalls: hears,
    check({ files }) {
      checkSize(task.log, files);
      return !aloud() || hasVoice();
    },
    run,
  };
  return task;
}
