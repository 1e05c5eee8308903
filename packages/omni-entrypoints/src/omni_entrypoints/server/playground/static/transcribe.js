// Writes down a recording, and gives it as text or subtitles.

import { exclusively } from "./activity.js";
import { events, form, post } from "./api.js";
import { $, download, element, reporting, setStatus } from "./dom.js";
import { naming } from "./files.js";
import { languageOptions } from "./languages.js";

const SUBTITLES = { srt: "SubRip", vtt: "WebVTT" };

export const transcription = (file, fields, signal) =>
  post("v1/audio/transcriptions", form({ ...fields, file }), signal).catch(naming("file", file));

async function run({ asked, answer, signal }) {
  const [[file], language] = [asked.files, $("heard-language").value];
  const response = await transcription(file, { language, stream: true }, signal);
  setStatus("Transcribing");
  for await (const event of events(response, signal)) {
    answer.write(event.delta);
    answer.ended(event.finish_reason);
  }
  if (!answer.text) return answer.note("Nobody speaks in it");

  const stem = file.name.replace(/\.[^.]*$/, "");
  const button = (label, work) => element("button", { type: "button", onclick: reporting($("error"), work) }, label);
  // A stream has no times, so the file is heard again for them.
  const subtitles = (format) => async (signal) => {
    setStatus("Timing the words");
    const response = await transcription(file, { language, response_format: format }, signal);
    download(await response.blob(), `${stem}.${format}`);
  };
  const buttons = [
    button("Text", () => download(new Blob([`${answer.text.trim()}\n`]), `${stem}.txt`)),
    ...Object.entries(SUBTITLES).map(([format, name]) => button(name, () => exclusively(subtitles(format)))),
  ];
  answer.add(element("div", { className: "row" }, element("span", { className: "note" }, "Download"), ...buttons));
}

export function transcribe(model) {
  if (!model.recogniser && !model.takes.includes("audio")) return null;
  $("heard-language").append(...languageOptions(model.heard_languages));
  return {
    name: "Transcribe",
    hint: "Record speech, or attach audio or a video. Its words appear as they are heard.",
    missing: "Record or attach some speech first.",
    verb: "Transcribe",
    kinds: ["audio", "video"],
    oneFile: true,
    settings: model.heard_languages.length > 1 ? ["heard-language"] : [],
    run,
  };
}
