// The list of voices, and the dialog that clones one.

import { get, request } from "./api.js";
import { $, element, reporting } from "./dom.js";
import { chooser, preview, recorder } from "./media.js";

const PATH = "v1/audio/voices";
const MAX_SECONDS = 29; // The server takes 30, and a recording ends a moment late.
let saved = [];

export async function setUpVoices(model) {
  $("clone").hidden = !model.clones;
  await list(model);

  $("voice").onchange = showDelete;
  $("delete").onclick = reporting($("error"), async () => {
    const name = $("voice").value;
    if (!confirm(`Delete the voice “${name}” from the server?`)) return;
    await request(`${PATH}/${encodeURIComponent(name)}`, { method: "DELETE" }).finally(() => list(model));
    $("voice").focus();
  });

  const sample = () => $("clone-sample").firstChild;
  const keep = (file) => {
    sample()?.discard();
    $("clone-sample").append(preview(file, "audio", $("clone-record")));
  };
  const finishRecording = recorder($("clone-record"), $("clone-error"), MAX_SECONDS, keep);
  chooser($("clone-choose"), $("clone-file"), $("clone-error"), keep);
  $("clone").onclick = reporting($("clone-error"), () => $("clone-dialog").showModal());
  $("clone-cancel").onclick = () => $("clone-dialog").close();
  $("clone-dialog").onclose = finishRecording;

  $("clone-form").onsubmit = reporting($("clone-error"), async () => {
    await finishRecording();
    if (!sample()) throw new Error("Record the voice, or choose a file.");
    const name = $("clone-name").value.trim();
    const taken = saved.some((other) => other.toLowerCase() === name.toLowerCase());
    if (taken && !confirm(`Replace the voice “${name}”?`)) return;
    const body = new FormData();
    body.set("name", name);
    body.set("consent", `Confirmed in the playground at ${new Date().toISOString()}`);
    body.set("audio_sample", sample().file);
    if ($("clone-text").value.trim()) body.set("ref_text", $("clone-text").value.trim());
    $("clone-save").disabled = true;
    const response = await request(PATH, { method: "POST", body }).finally(() => {
      $("clone-save").disabled = false;
    });
    await list(model, (await response.json()).voice.name);
    sample()?.discard();
    $("clone-form").reset();
    $("clone-dialog").close();
  });
}

async function list(model, chosen) {
  const { voices, uploaded_voices: uploaded = [] } = await get(PATH);
  saved = uploaded.map((voice) => voice.name);
  const own = voices.map((voice) => voice.id ?? voice).filter((name) => !saved.includes(name));
  const options = (names) => names.map((name) => new Option(name, name));
  $("voice").replaceChildren(...options(own));
  if (saved.length) $("voice").append(element("optgroup", { label: "Cloned" }, ...options(saved)));
  // A model that clones has no voice of its own.
  $("voice").value = chosen ?? (model.clones && saved.length ? saved[0] : "default");
  showDelete();
}

function showDelete() {
  $("delete").hidden = !saved.includes($("voice").value);
}
