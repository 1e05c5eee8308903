// Plays 16-bit mono pcm as it arrives, and keeps it for a replay or a file.

const LEAD_SECONDS = 0.08; // Before the first chunk, and after an underrun.
const MAX_QUEUED = 64; // Chunks given to the browser at once, which holds them as floats.
const PEAK_SAMPLES = 480;

export class Player {
  /** The loudest sample in each stretch of the sound, from 0 to 1. */
  peaks = [];
  #chunks = [];
  #samples = 0;
  #queued = new Set();
  #next = 0; // The first chunk that is not yet queued,
  #offset = 0; // its first sample's place in the sound,
  #frame = 0; // and that sample's place on the context's clock.
  #stopped = false;
  #context;
  #changed;

  /** `changed` is called when there is more sound, and when playing begins or ends. */
  constructor(rate, changed) {
    // At the sound's own rate, chunks meet sample to sample and are resampled as one stream.
    this.#context = new AudioContext({ sampleRate: rate });
    this.#changed = changed;
  }

  get seconds() {
    return this.#samples / this.#context.sampleRate;
  }

  get playing() {
    return this.#queued.size > 0;
  }

  get position() {
    const { currentTime, sampleRate } = this.#context;
    return this.playing ? Math.max(0, currentTime - (this.#frame - this.#offset) / sampleRate) : this.seconds;
  }

  add(base64) {
    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    const chunk = new Int16Array(bytes.buffer);
    for (const sample of chunk) {
      const at = Math.floor(this.#samples++ / PEAK_SAMPLES);
      this.peaks[at] = Math.max(this.peaks[at] ?? 0, Math.abs(sample) / 32768);
    }
    this.#chunks.push(chunk);
    this.#queue();
  }

  stop() {
    this.#stopped = true;
    for (const source of this.#queued) source.stop();
    this.#queued.clear();
    this.#changed();
  }

  replay() {
    this.stop();
    this.#next = this.#offset = this.#frame = 0;
    this.#stopped = false;
    this.#queue();
  }

  close() {
    this.stop();
    this.#context.close();
  }

  wav() {
    const rate = this.#context.sampleRate;
    const size = 2 * this.#samples;
    const [long, short] = [Uint32Array, Uint16Array].map((kind) => (...values) => kind.from(values));
    const format = [long(16), short(1, 1), long(rate, 2 * rate), short(2, 16)];
    const header = ["RIFF", long(36 + size), "WAVEfmt ", ...format, "data", long(size)];
    return new Blob([...header, ...this.#chunks], { type: "audio/wav" });
  }

  #queue() {
    const context = this.#context;
    const rate = context.sampleRate;
    // Read once, so that chunks which are there together are joined however long this takes.
    const soonest = context.currentTime + context.baseLatency;
    while (!this.#stopped && this.#next < this.#chunks.length && this.#queued.size < MAX_QUEUED) {
      const chunk = this.#chunks[this.#next++];
      const buffer = context.createBuffer(1, chunk.length, rate);
      buffer.copyToChannel(Float32Array.from(chunk, (sample) => sample / 32768), 0);
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(context.destination);
      source.onended = () => this.#queued.delete(source) && this.#queue();
      if (this.#frame <= soonest * rate) this.#frame = Math.ceil((soonest + LEAD_SECONDS) * rate);
      source.start(this.#frame / rate);
      this.#queued.add(source);
      this.#frame += chunk.length;
      this.#offset += chunk.length;
    }
    this.#changed();
  }
}
