// The list of voices, and the dialog that clones one.

import { form, get, post, request } from "./api.js";
import { $, element, reporting } from "./dom.js";
import { chooser, naming, preview } from "./files.js";
import { recorder } from "./recorder.js";

const PATH = "v1/audio/voices";
const MAX_SECONDS = 29; // The server takes 30, and a recording ends a moment late.
let model;
let saved = [];
let saving = null;

/** The chosen voice, and how it is to speak. */
export function chosenVoice() {
  const instructions = $("manner").value.trim();
  return { voice: $("voice").value, ...(instructions && { instructions }) };
}

/** Whether there is a voice to speak in. If not, the dialog that clones one opens. */
export function hasVoice() {
  if (!$("voice").value) $("clone").click();
  return Boolean($("voice").value);
}

export async function setUpVoices(served) {
  model = served;
  $("clone").hidden = !model.clones;
  await list();

  $("voice").onchange = showDelete;
  $("delete").onclick = reporting($("error"), async () => {
    const name = $("voice").value;
    if (!confirm(`Delete the voice “${name}” from the server?`)) return;
    await remove(name).finally(list);
    $("clone").focus();
  });

  const sample = () => $("clone-sample").firstChild;
  const keep = async (file) => {
    sample()?.discard();
    $("clone-sample").append(preview(file, $("clone-record"), "audio"));
  };
  const finishRecording = recorder($("clone-record"), $("clone-error"), MAX_SECONDS, keep);
  chooser($("clone-choose"), $("clone-file"), $("clone-error"), keep);
  $("clone").onclick = $("first-clone").onclick = reporting($("clone-error"), () => $("clone-dialog").showModal());
  $("clone-cancel").onclick = () => $("clone-dialog").close();
  $("clone-dialog").onclose = () => {
    saving?.abort();
    finishRecording();
  };

  $("clone-form").onsubmit = reporting($("clone-error"), async () => {
    const { signal } = (saving = new AbortController());
    await finishRecording();
    if (!sample()) throw new Error("Record the voice, or choose a file.");
    const fields = {
      name: $("clone-name").value.trim(),
      consent: `Confirmed in the playground at ${new Date().toISOString()}`,
      audio_sample: sample().file,
      ref_text: $("clone-text").value.trim(),
    };
    $("clone-save").disabled = true;
    const name = await save(fields, false, signal).finally(() => ($("clone-save").disabled = false));
    if (!name) return;
    await list(name);
    sample()?.discard();
    $("error").textContent = "";
    $("clone-form").reset();
    $("clone-dialog").close();
  });
}

/** The voice's name, or nothing if it was not saved. The server knows of names that another tab took. */
async function save(fields, overwrite, signal) {
  try {
    const sent = post(PATH, form({ ...fields, overwrite }), signal);
    return (await (await sent.catch(naming("audio_sample", fields.audio_sample))).json()).voice.name;
  } catch (error) {
    if (signal.aborted) return reporting($("error"), () => undo(fields, overwrite))();
    if (error.status !== 409) throw error;
    return confirm(`Replace the voice “${fields.name}”?`) && save(fields, true, signal);
  }
}

/** The server drops an upload whose client leaves, but it may have been done a moment before. */
async function undo({ consent }, overwrote) {
  await list();
  const late = saved.find((voice) => voice.consent === consent);
  if (late && overwrote) throw new Error(`Too late to cancel: the voice “${late.name}” has been replaced.`);
  if (late) await remove(late.name).finally(list);
}

const remove = (name) => request(`${PATH}/${encodeURIComponent(name)}`, { method: "DELETE" });

async function list(chosen = $("voice").value) {
  const { voices, uploaded_voices: uploaded } = await get(PATH);
  saved = uploaded;
  const cloned = saved.map((voice) => voice.name);
  const names = voices.map((voice) => voice.id ?? voice);
  const own = names.filter((name) => !cloned.includes(name) && (name !== "default" || !model.needs_clone));
  const options = (names) => names.map((name) => new Option(name, name));
  const group = (label, names) => element("optgroup", { label }, ...options(names));
  const languages = new Map(Object.entries(model.voice_languages));
  const byLanguage = Map.groupBy(own, (name) => languages.get(name));
  $("voice").replaceChildren(...options(byLanguage.get(undefined) ?? []));
  for (const [language, names] of byLanguage) if (language) $("voice").append(group(language, names));
  if (cloned.length) $("voice").append(group("Cloned", cloned));
  const all = [...own, ...cloned];
  $("voice").value = [chosen, "default", all[0]].find((name) => all.includes(name));
  $("voice").hidden = !all.length;
  $("first-clone").hidden = all.length > 0;
  showDelete();
}

function showDelete() {
  $("delete").hidden = !saved.some((voice) => voice.name === $("voice").value);
}
