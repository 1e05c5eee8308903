// The form under the turns. It gives each draft to the chosen task, or to the call.

import { exclusively } from "./activity.js";
import { callSays, isCalling } from "./call.js";
import { $, reporting } from "./dom.js";
import { chooser, kindOf, preview, typed } from "./files.js";
import { recorder } from "./recorder.js";
import { hideTimeline, showTimeline } from "./timeline.js";

const MAX_RECORDING_SECONDS = 299; // The server takes 300.
let task;
let finishRecording;

export function setUpComposer() {
  finishRecording = recorder($("record"), $("error"), MAX_RECORDING_SECONDS, attach);
  chooser($("attach"), $("files"), $("error"), attach);
  $("composer").onsubmit = reporting($("error"), send);
  $("text").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!(task.converses || event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    $("composer").requestSubmit();
  };
  $("call").addEventListener("click", finishRecording);
}

export function showComposer(chosen) {
  finishRecording(); // Its button may be about to be hidden.
  if (task) task.draft = takeDraft();
  task = chosen;
  putDraft(task.draft ?? { text: "", files: [] });
  $("error").textContent = "";
  $("text").hidden = !task.placeholder;
  $("text").placeholder = $("text").ariaLabel = task.placeholder ?? "";
  $("record").hidden = !task.kinds.includes("audio");
  $("attach").hidden = !task.kinds.length;
  $("attach").title = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(task.kinds);
  $("files").accept = task.kinds.map((kind) => (kind === "audio" ? "audio/*,.webm" : `${kind}/*`)).join();
  $("files").multiple = !task.oneFile;
  $("send").textContent = task.verb;
  $("send").title = task.converses ? "Enter" : "Ctrl+Enter";
}

async function send() {
  await finishRecording();
  const { log, run, check, keepsDraft } = task;
  const draft = readDraft();
  if (!draft.text.trim() && !draft.files.length) throw new Error(task.missing);
  if (isCalling()) {
    const said = callSays(draft);
    takeDraft();
    return said;
  }
  if (check?.(draft) === false) return;
  if (!keepsDraft) takeDraft();
  hideTimeline();
  const [asked, answer] = [log.add("user", draft.text, draft.files), log.add("assistant")];
  answer.busy = true;
  await exclusively(async (signal) => {
    try {
      await run({ asked, answer, log, signal, since: performance.now() });
    } catch (error) {
      if (signal.aborted || !answer.isEmpty) answer.note(signal.aborted ? "Stopped" : "Failed");
      else takeBack(log, asked, answer);
      throw error;
    } finally {
      answer.busy = false;
      answer.player?.finish();
      showTimeline(answer);
    }
  });
}

/** A refused turn would fail every later one. It goes back to the form, ahead of what was typed since. */
function takeBack(log, asked, answer) {
  log.remove(asked, answer);
  if (log !== task.log || task.keepsDraft) return;
  const { text, files } = takeDraft();
  putDraft({ text: [asked.text, text].filter(Boolean).join("\n"), files: [...asked.files, ...files] });
}

async function attach(given) {
  const file = await typed(given);
  if (!task.kinds.includes(kindOf(file))) {
    throw new Error(`${file.name} is not of a kind that is taken here: ${task.kinds.join(", ") || "text"}.`);
  }
  putDraft({ text: $("text").value, files: [file] });
}

const readDraft = () => ({ text: $("text").value, files: [...$("attachments").children].map((item) => item.file) });

function takeDraft() {
  const draft = readDraft();
  for (const item of [...$("attachments").children]) item.discard();
  $("text").value = "";
  return draft;
}

function putDraft({ text, files }) {
  if (task.oneFile) takeDraft();
  $("text").value = text;
  $("attachments").append(...files.slice(task.oneFile ? -1 : 0).map((file) => preview(file, $("attach"))));
}
