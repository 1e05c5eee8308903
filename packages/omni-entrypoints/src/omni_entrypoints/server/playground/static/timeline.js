// Where the time of an answer went, stage by stage.

import { get } from "./api.js";
import { $, duration, element } from "./dom.js";

const TRIES = 20;
let shown = null;

export function hideTimeline() {
  shown = null;
  $("timeline").hidden = true;
}

/** Draws the requests of a turn one after the other, if it is still the newest on screen. */
export async function showTimeline(turn) {
  const ids = turn.requests.filter(Boolean);
  shown = turn;
  // Whatever keeps a record away has already failed the request, with a better message.
  const records = await Promise.all(ids.map(ended)).catch(() => []);
  if (records.length && shown === turn && turn.node.isConnected && !turn.node.nextSibling) draw(records);
}

/** A request's record. The server learns a moment later than the page that one was stopped. */
async function ended(id) {
  for (let tries = 1; ; tries++) {
    const record = await get(`v1/omni/requests/${encodeURIComponent(id)}`);
    if (record.outcome || tries === TRIES) return record;
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

function draw(records) {
  const last = records.at(-1);
  const total = records.reduce((sum, record) => sum + record.e2e_time_ms, 0);
  const seconds = last.audio_seconds;
  const firstAudio = total - last.e2e_time_ms + last.first_audio_ms;
  const figures = {
    "First audio": seconds && duration(firstAudio),
    "Real-time factor": seconds && (total / 1000 / seconds).toFixed(2),
    Speech: seconds && duration(1000 * seconds),
    [last.outcome === "abort" ? "Stopped after" : "Whole request"]: duration(total),
  };
  const figure = ([name, value]) =>
    element("div", {}, element("dt", { className: "note" }, name), element("dd", {}, value));

  function bar(className, from, to = from, text = "") {
    const made = element("span", { className }, text);
    made.style.left = `${(100 * from) / total}%`;
    if (to > from) made.style.width = `${(100 * (to - from)) / total}%`;
    return made;
  }

  function row(stage, offset, { e2e_time_ms: length }) {
    const { start_ms: start, end_ms: end, work_ms: work } = stage;
    const track = element("div", { className: "track" });
    const facts = [];
    if (end == null) {
      track.append(bar("cut", offset + (start ?? 0), offset + length));
      facts.push("cut short");
    } else {
      const worked = work.reduce((sum, [from, to]) => sum + to - from, 0);
      track.append(bar("waiting", offset + start, offset + end));
      track.append(...work.map(([from, to]) => bar("working", offset + from, offset + to)));
      facts.push(`worked ${duration(worked)}`, `waited ${duration(Math.max(0, end - start - worked))}`);
    }
    if (seconds) track.append(bar("mark", firstAudio));
    const { tokens_in: taken, tokens_out: given } = stage;
    const tokens = taken ? `${taken} tokens in, ${given} out` : given ? `${given} tokens out` : "";
    const note = element("span", { className: "note end" }, facts.join(" · "));
    const head = element("div", { className: "row" }, element("b", {}, stage.stage), note);
    return element("li", {}, head, track, element("p", { className: "note" }, tokens));
  }

  const rows = [];
  let offset = 0;
  for (const record of records) {
    rows.push(...record.stages.map((stage) => row(stage, offset, record)));
    offset += record.e2e_time_ms;
  }
  const label = (ms) => (total < 1000 ? `${ms} ms` : `${ms / 1000} s`);
  $("axis").replaceChildren(...ticks(total).map((ms) => bar("tick", ms, ms, label(ms))));
  $("request-id").textContent = last.request_id;
  $("figures").replaceChildren(...Object.entries(figures).filter(([, value]) => value).map(figure));
  $("stages").replaceChildren(...rows);
  $("mark-key").hidden = !seconds;
  $("cut-key").hidden = !$("stages").querySelector(".cut");
  $("timeline").hidden = false;
}

/** At most five round times from 0, with room for the last one's label before `total`. */
function ticks(total) {
  const unit = 10 ** Math.max(0, Math.floor(Math.log10(total / 5)));
  const step = unit * [1, 2, 5, 10].find((factor) => 5 * factor * unit >= total);
  return Array.from({ length: Math.floor((0.88 * total) / step) + 1 }, (_, at) => at * step);
}
