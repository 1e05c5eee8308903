// Offers the tasks that the model can do, each with its own turns, draft and settings.

import { stop } from "./activity.js";
import { get } from "./api.js";
import { hangUp, setUpCall } from "./call.js";
import { chat } from "./chat.js";
import { setUpComposer, showComposer } from "./composer.js";
import { $, element, setStatus } from "./dom.js";
import { Log } from "./log.js";
import { pictures } from "./pictures.js";
import { readAloud } from "./speech.js";
import { hideTimeline } from "./timeline.js";
import { transcribe } from "./transcribe.js";
import { setUpVoices } from "./voices.js";

let task;

/**
 * A task has a `name`, a `hint` for its empty page, the `settings` that it shows, the `placeholder` of its
 * text if it takes any, the `kinds` of file that it takes, its button's `verb`, and `run`, which answers.
 * Its `check` may throw, or give false, to hold a draft back. With `keepsDraft` the form is not emptied.
 */
function show(chosen) {
  task = chosen;
  hangUp();
  hideTimeline();
  setStatus("");
  task.log.show();
  showComposer(task);
  $("hint").textContent = task.hint;
  $("new").textContent = task.converses ? "New conversation" : "Clear";
  $("work").classList.toggle("speaks", task.settings.includes("voice"));
  $("call").hidden = !task.takesCalls;
  $("settings").hidden = !task.settings.length;
  for (const field of document.querySelectorAll("[data-setting]")) {
    field.hidden = !task.settings.includes(field.dataset.setting);
  }
}

async function start() {
  const model = await get("v1/omni/model");
  if (model.reads_aloud || model.makes.includes("audio")) await setUpVoices(model);
  const tasks = [chat, readAloud, transcribe, pictures].map((make) => make(model)).filter(Boolean);
  if (!tasks.length) throw new Error(`The playground has no task for ${model.name}. Use the API.`);
  for (const one of tasks) {
    one.log = new Log(model.sample_rate);
    const radio = element("input", { type: "radio", name: "task", className: "unseen", checked: one === tasks[0] });
    radio.onchange = () => show(one);
    $("tasks").append(element("label", {}, radio, one.name));
  }
  $("tasks").hidden = tasks.length < 2;
  $("model").textContent = model.name;
  $("settings").onsubmit = (event) => event.preventDefault();
  $("new").onclick = () => {
    stop();
    task.log.clear();
    show(task);
    $("text").focus();
  };
  setUpComposer();
  setUpCall(model, tasks[0].log);
  show(tasks[0]);
  document.querySelector("main").hidden = false;
  $(task.placeholder ? "text" : "attach").focus();
}

$("retry").onclick = () => location.reload();
start().catch((error) => {
  const needsKey = error.status === 401;
  $("start-error").textContent = needsKey ? "This server needs an API key." : error.message;
  $("retry").textContent = needsKey ? "Enter the key" : "Try again";
  $("closed").hidden = false;
  $("retry").focus();
});
