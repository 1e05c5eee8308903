// A player for sound that may still be arriving. One plays at a time.
//
// It begins with `Playback`, which has the least delay. At the first pause, seek or change of speed an audio
// element takes over, with a file of the sound so far: only that can change speed and keep the pitch.

import { fromBase64 } from "./api.js";
import { $, download } from "./dom.js";
import { Playback } from "./playback.js";

const PEAK_SAMPLES = 480;
const BARS = 64;
const NEARLY = 0.01; // Seconds from the end that count as the end.
let playing = null;

/** Tells of each `change` in whether something plays. */
export const playerEvents = new EventTarget();
export const isPlaying = () => playing !== null;
export const pause = () => playing?.pause();

function setPlaying(player) {
  playing = player;
  playerEvents.dispatchEvent(new Event("change"));
}

export class Player {
  node = $("player").content.firstElementChild.cloneNode(true);
  #chunks = [];
  #peaks = [];
  #samples = 0;
  #loaded = 0; // The samples in the audio element's file.
  #complete = false;
  #audio = new Audio();
  #frame = 0;
  #live;
  #rate;

  constructor(rate) {
    pause();
    setPlaying(this);
    this.#rate = rate;
    this.#live = new Playback(rate, () => this.#update());
    this.#audio.onpause = () => (this.#audio.paused && !this.#audio.ended ? this.pause() : this.#update());
    this.#part(".toggle").onclick = () => (playing === this ? this.pause() : this.#play());
    this.#part("input").oninput = ({ target }) => this.#seek(target.valueAsNumber);
    this.#part("select").onchange = ({ target }) => {
      this.#audio.playbackRate = this.#audio.defaultPlaybackRate = Number(target.value);
      this.#seek(this.position);
    };
    this.#part(".save").onclick = () => download(this.#wav(), "omni.wav");
  }

  get seconds() {
    return this.#samples / this.#rate;
  }

  get position() {
    return this.#live ? this.#live.position : this.#audio.currentTime;
  }

  /** Whether all of the sound has come, and has been played. */
  get isAtEnd() {
    return this.#complete && this.position > this.seconds - NEARLY;
  }

  add(base64) {
    const chunk = new Int16Array(fromBase64(base64).buffer);
    for (const sample of chunk) {
      const at = Math.floor(this.#samples++ / PEAK_SAMPLES);
      this.#peaks[at] = Math.max(this.#peaks[at] ?? 0, Math.abs(sample) / 32768);
    }
    this.#chunks.push(chunk);
    this.#live?.add(chunk);
    this.#drawWave();
    this.#update();
  }

  /** No more sound will come. */
  finish() {
    this.#complete = true;
    this.#update();
  }

  pause() {
    if (playing !== this) return;
    setPlaying(null);
    this.#audio.pause();
    this.#seek(this.position);
  }

  close() {
    this.pause();
    URL.revokeObjectURL(this.#audio.src);
  }

  #play() {
    pause();
    if (this.isAtEnd) this.#seek(0);
    setPlaying(this);
    this.#update();
  }

  #seek(seconds) {
    this.#live?.stop();
    this.#live = null;
    this.#load(seconds);
    this.#update();
  }

  #load(seconds) {
    if (this.#loaded < this.#samples) {
      URL.revokeObjectURL(this.#audio.src);
      this.#audio.src = URL.createObjectURL(this.#wav());
      this.#loaded = this.#samples;
    }
    this.#audio.currentTime = seconds;
  }

  /** Goes on, or ends, if the sound that was at hand has run out. */
  #update() {
    if (playing === this && (this.#live ? !this.#live.playing : this.#audio.paused)) {
      if (!this.#live && this.position < this.seconds - NEARLY) {
        this.#load(this.position);
        this.#audio.play().catch(() => {}); // A pause or a longer file overtook it.
      } else if (this.#complete) setPlaying(null);
    }
    this.#show();
  }

  #show() {
    const { position, seconds } = this;
    const clock = `${minutes(position)} / ${minutes(seconds)}`;
    Object.assign(this.#part("input"), { max: seconds, value: position, ariaValueText: clock });
    this.#part(".wave").style.setProperty("--played", `${(100 * position) / seconds}%`);
    this.#part(".clock").textContent = clock;
    this.#part(".toggle").ariaLabel = playing === this ? "Pause" : "Play";
    this.#part(".save").disabled = !this.#complete;
    cancelAnimationFrame(this.#frame);
    if (playing === this) this.#frame = requestAnimationFrame(() => this.#show());
  }

  #drawWave() {
    const peaks = this.#peaks;
    const levels = Array.from({ length: BARS }, (_, at) => {
      const from = Math.floor((at * peaks.length) / BARS);
      return Math.max(...peaks.slice(from, from + Math.ceil(peaks.length / BARS)));
    });
    const loudest = Math.max(0.05, ...levels);
    const bars = levels.map((level, at) => `M${at + 0.5} ${-level / loudest - 0.06}V${level / loudest + 0.06}`);
    this.#part("svg").setAttribute("viewBox", `0 -1.06 ${BARS} 2.12`);
    this.#part("path").setAttribute("d", bars.join(""));
  }

  #wav() {
    const [rate, size] = [this.#rate, 2 * this.#samples];
    const [long, short] = [Uint32Array, Uint16Array].map((kind) => (...values) => kind.from(values));
    const format = [long(16), short(1, 1), long(rate, 2 * rate), short(2, 16)];
    const header = ["RIFF", long(36 + size), "WAVEfmt ", ...format, "data", long(size)];
    return new Blob([...header, ...this.#chunks], { type: "audio/wav" });
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

const minutes = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
