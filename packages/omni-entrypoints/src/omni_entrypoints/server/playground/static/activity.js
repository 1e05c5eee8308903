// The one request that runs at a time, and Stop, which ends it and any sound.

import { $, setStatus } from "./dom.js";
import { isPlaying, pause, playerEvents } from "./player.js";

let running = null;

/** Tells of each `stop`, before the sound is paused. */
export const activityEvents = new EventTarget();

export function stop() {
  running?.abort();
  activityEvents.dispatchEvent(new Event("stop"));
  pause();
}

/** Runs `work(signal)` in place of the request before it, until it ends or Stop aborts it. */
export async function exclusively(work) {
  stop();
  const control = (running = new AbortController());
  let end = "Done";
  setStatus("Working");
  showStop();
  try {
    await work(control.signal);
  } catch (error) {
    end = control.signal.aborted ? "Stopped" : "Failed";
    if (!control.signal.aborted) throw error;
  } finally {
    if (running === control) {
      running = null;
      setStatus(end);
    }
    showStop();
  }
}

function showStop() {
  $("stop").disabled = !(running || isPlaying());
}

$("stop").onclick = stop;
playerEvents.addEventListener("change", showStop);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) stop();
});
