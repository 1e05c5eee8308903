// A button that records a clip.

import { reporting } from "./dom.js";
import { openMicrophone } from "./microphone.js";

/** Makes `button` start and stop the microphone. `keep` gets each recording as a file. */
export function recorder(button, errors, maxSeconds, keep) {
  let active = null;
  let finished = Promise.resolve();

  async function record() {
    const stream = await openMicrophone();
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
    if (data.size) await keep(new File([data], `recording.${type.split("/")[1]}`, { type }));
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
