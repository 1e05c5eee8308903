// Recordings and chosen files.

import { element, reporting } from "./dom.js";

export const kindOf = (file) => file.type.split("/")[0];

/** Makes `button` start and stop the microphone. `keep` gets each recording as a file. */
export function recorder(button, errors, maxSeconds, keep) {
  let active = null;
  let finished = Promise.resolve();

  async function record() {
    if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
      throw new Error(`The microphone cannot be used: ${error.message}.`);
    });
    const media = new MediaRecorder(stream);
    const began = performance.now();
    const tick = () => {
      const seconds = (performance.now() - began) / 1000;
      button.textContent = `Finish (${Math.floor(seconds)} s)`;
      if (seconds >= maxSeconds) media.stop();
    };
    const timer = setInterval(tick, 200);
    button.classList.add("on");
    tick();
    const recorded = new Promise((resolve) => (media.ondataavailable = resolve));
    media.start();
    if (active.stopped) media.stop();
    active.stop = () => media.stop();
    const { data } = await recorded;
    clearInterval(timer);
    for (const track of stream.getTracks()) track.stop();
    button.classList.remove("on");
    button.textContent = "Record";
    const type = data.type.split(";")[0];
    if (data.size) keep(new File([data], `recording.${type.split("/")[1]}`, { type }));
  }

  button.onclick = reporting(errors, () => {
    if (active) return active.stop();
    // The browser may take long to ask for leave to record.
    active = { stop: () => (active.stopped = true) };
    return (finished = record().finally(() => (active = null)));
  });

  /** Ends a recording that is under way, and waits until it is kept. */
  return async () => {
    if (!active) return;
    active.stop();
    await finished;
  };
}

/** Makes `button` open the file chooser `input`. */
export function chooser(button, input, errors, keep) {
  button.onclick = () => input.click();
  input.onchange = reporting(errors, () => {
    const files = [...input.files];
    input.value = "";
    files.forEach(keep);
  });
}

/** A list item that shows `file`. `neighbour` takes the focus when it is removed. */
export function preview(file, kind, neighbour) {
  const src = URL.createObjectURL(file);
  const view = kind === "image" ? element("img", { src, alt: "" }) : element(kind, { src });
  if (kind === "audio") view.controls = true;
  const button = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
  const item = element("li", { className: "file", file }, view, element("span", {}, file.name), button);
  item.discard = () => {
    URL.revokeObjectURL(src);
    item.remove();
  };
  button.onclick = () => {
    item.discard();
    neighbour.focus();
  };
  return item;
}

/** `file` as a part of a chat message. */
export async function toPart(file) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
  const type = `${kindOf(file)}_url`;
  return { type, [type]: { url } };
}
