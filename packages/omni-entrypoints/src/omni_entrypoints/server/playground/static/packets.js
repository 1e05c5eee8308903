// An audio worklet that posts its input as packets of 16-bit samples.

class Packets extends AudioWorkletProcessor {
  #packet;
  #filled = 0;

  constructor({ processorOptions }) {
    super();
    this.#packet = new Int16Array(processorOptions.size);
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#packet[this.#filled] = Math.max(-1, Math.min(1, sample)) * 32767;
      this.#filled = (this.#filled + 1) % this.#packet.length;
      if (!this.#filled) this.port.postMessage(this.#packet);
    }
    return true;
  }
}

registerProcessor("packets", Packets);
