// Plays chunks of 16-bit mono pcm as they arrive, without a gap between them.

const LEAD_SECONDS = 0.08; // Before the first chunk, and after an underrun.
const MAX_QUEUED = 64; // Chunks given to the browser at once, which holds them as floats.
const contexts = {};

export class Playback {
  #chunks = [];
  #queued = new Set();
  #offset = 0; // The place in the sound of the first sample that is not yet queued,
  #frame = 0; // and its place on the context's clock.
  #context;
  #changed;

  /** `changed` is called when a chunk has been played. */
  constructor(rate, changed) {
    // At the sound's own rate, chunks meet sample to sample and are resampled as one stream.
    this.#context = contexts[rate] ??= new AudioContext({ sampleRate: rate });
    this.#changed = changed;
  }

  get playing() {
    return this.#queued.size > 0;
  }

  /** The seconds that have been played. */
  get position() {
    const { currentTime, sampleRate } = this.#context;
    const ahead = Math.max(0, this.#frame / sampleRate - currentTime);
    return Math.max(0, this.#offset / sampleRate - ahead);
  }

  add(chunk) {
    this.#chunks.push(chunk);
    this.#queue();
  }

  stop() {
    for (const source of this.#queued) source.stop();
    this.#queued.clear();
  }

  #queue() {
    const context = this.#context;
    const rate = context.sampleRate;
    // Read once, so that chunks which are there together are joined however long this takes.
    const soonest = context.currentTime + context.baseLatency;
    while (this.#chunks.length && this.#queued.size < MAX_QUEUED) {
      const chunk = this.#chunks.shift();
      const buffer = context.createBuffer(1, chunk.length, rate);
      buffer.copyToChannel(Float32Array.from(chunk, (sample) => sample / 32768), 0);
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(context.destination);
      source.onended = () => {
        if (!this.#queued.delete(source)) return;
        this.#queue();
        this.#changed();
      };
      if (this.#frame <= soonest * rate) this.#frame = Math.ceil((soonest + LEAD_SECONDS) * rate);
      source.start(this.#frame / rate);
      this.#queued.add(source);
      this.#frame += chunk.length;
      this.#offset += chunk.length;
    }
  }
}
