// One request's record, drawn stage by stage.

import { $, element } from "./dom.js";

const duration = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export function showTimeline(record) {
  const { e2e_time_ms: total, first_audio_ms: firstAudio, audio_seconds: seconds } = record;
  const figures = {
    "First audio": seconds && duration(firstAudio),
    "Real-time factor": seconds && (total / 1000 / seconds).toFixed(2),
    Speech: seconds && duration(1000 * seconds),
    "Whole request": duration(total),
  };
  const figure = ([name, value]) =>
    element("div", {}, element("dt", { className: "note" }, name), element("dd", {}, value));

  function bar(className, from, to) {
    const made = element("span", { className });
    made.style.left = `${(100 * from) / total}%`;
    made.style.width = `${(100 * (to - from)) / total}%`;
    return made;
  }

  function row(stage) {
    const [start, first, end] = [stage.start_ms, stage.first_output_ms, stage.end_ms];
    const track = element("div", { className: "track" });
    const facts = [];
    if (start != null) track.append(bar("waiting", start, end ?? total));
    if (first != null) track.append(bar("giving", first, end ?? total));
    if (seconds) track.append(bar("mark", firstAudio, firstAudio));
    if (stage.tokens_in || stage.tokens_out) facts.push(`${stage.tokens_in} tokens in, ${stage.tokens_out} out`);
    if (first != null) facts.push(`first at ${duration(first)}`);
    facts.push(end == null ? "unfinished" : `done at ${duration(end)}`);
    const name = element("b", {}, String(stage.stage));
    const note = element("span", { className: "note end" }, facts.join(" · "));
    return element("li", {}, element("div", { className: "row" }, name, note), track);
  }

  $("request-id").textContent = record.request_id;
  $("figures").replaceChildren(...Object.entries(figures).filter(([, value]) => value).map(figure));
  $("stages").replaceChildren(...record.stages.map(row));
  $("mark-key").hidden = !seconds;
  $("timeline").hidden = false;
}
