// The microphone, as a stream or as packets of pcm.

export const RATE = 24000;
const PACKET_MS = 40;

export async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}.`);
  });
}

/** Gives `take` each packet of `stream` in base64, with its loudness from 0 to 1, until it is closed. */
export class Capture {
  #context = new AudioContext({ sampleRate: RATE });
  #packets = [];

  async start(stream, take) {
    await this.#context.audioWorklet.addModule("playground/packets.js");
    const node = new AudioWorkletNode(this.#context, "packets", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { size: (RATE * PACKET_MS) / 1000 },
    });
    node.port.onmessage = ({ data }) => {
      const level = Math.hypot(...data) / Math.sqrt(data.length) / 32768;
      this.#packets.push({ level, at: performance.now() });
      take(btoa(String.fromCharCode(...new Uint8Array(data.buffer))), level);
    };
    this.#context.createMediaStreamSource(stream).connect(node);
  }

  /** When the last loud packet between two places in the sound was recorded, by `performance.now()`. */
  lastSound(fromMs, toMs) {
    const packets = this.#packets.slice(Math.floor(fromMs / PACKET_MS), Math.ceil(toMs / PACKET_MS));
    const loudest = Math.max(...packets.map(({ level }) => level));
    return packets.findLast(({ level }) => level >= loudest / 20).at;
  }

  close() {
    this.#context.close();
  }
}
