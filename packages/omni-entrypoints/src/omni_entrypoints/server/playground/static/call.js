// A hands-free call over `/v1/realtime`. It goes on from the turns on screen, and adds to them.

import { activityEvents, stop } from "./activity.js";
import { post } from "./api.js";
import { $, duration, reporting, setStatus } from "./dom.js";
import { dataUrl, kindOf } from "./files.js";
import { Capture, RATE, openMicrophone } from "./microphone.js";
import { isPlaying, pause, playerEvents } from "./player.js";
import { hideTimeline } from "./timeline.js";
import { chosenVoice, hasVoice } from "./voices.js";

const MAX_MIB = 11; // As base64 it must fit in a socket's message of 16.
const fits = (file) => kindOf(file) === "image" && file.size <= MAX_MIB << 20;
let call = null;

export const isCalling = () => call !== null;
export const callSays = (draft) => call.say(draft);

export function setUpCall(model, log) {
  const aloud = () => model.makes.includes("audio") && $("aloud").checked;
  const session = () => ({
    type: "realtime",
    instructions: $("system").value.trim() || null,
    output_modalities: [aloud() ? "audio" : "text"],
    audio: {
      input: {
        transcription: { language: $("heard-language").value || null },
        turn_detection: { type: $("turn-end").value },
      },
      output: aloud() ? { instructions: null, ...chosenVoice() } : undefined,
    },
  });
  $("call").onclick = reporting($("error"), async () => {
    if (call) return hangUp();
    if (aloud() && !hasVoice()) return;
    stop();
    const mine = (call = new Call(log));
    showCall();
    hideTimeline();
    await mine.open(session()).catch((error) => {
      if (call !== mine) return;
      hangUp();
      throw error;
    });
  });
  $("mute").onclick = () => {
    $("mute").ariaPressed = $("mute").ariaPressed !== "true";
    call.showState();
  };
  $("settings").onchange = () => call?.send("session.update", { session: session() });
  activityEvents.addEventListener("stop", () => call?.interrupt());
  playerEvents.addEventListener("change", () => call?.playerChanged());
}

export function hangUp() {
  if (!call) return;
  call.close();
  call = null;
  showCall();
}

function showCall() {
  $("work").classList.toggle("calling", isCalling());
  $("call").textContent = call ? "Hang up" : "Call";
  $("level").hidden = $("mute").hidden = !call;
  $("mute").ariaPressed = false;
  setStatus(call ? "Connecting" : "Call ended");
}

class Call {
  #control = new AbortController();
  #capture = new Capture();
  #turns = new Map(); // By the server's item id.
  #speech = null; // Where in the microphone's sound the user began the turn that is under way.
  #asked = null; // When the user's last turn ended, and how long the server took to tell.
  #response = null; // The id of the response that is being made.
  #answer = null; // The item id of the newest answer, until it is heard or interrupted.
  #log;
  #stream;
  #socket;

  constructor(log) {
    this.#log = log;
  }

  async open(session) {
    const { signal } = this.#control;
    this.#stream = await openMicrophone();
    if (signal.aborted) return this.#release();
    this.#stream.getTracks()[0].onended = () => this.#fail("The microphone was disconnected.");
    // A browser cannot give a socket the API key as a header, and not every key fits in a subprotocol.
    const { value } = await (await post("v1/realtime/client_secrets", { session }, signal)).json();
    signal.throwIfAborted();
    const address = new URL("v1/realtime", location.href.replace("http", "ws"));
    const socket = (this.#socket = new WebSocket(address, ["realtime", `openai-insecure-api-key.${value}`]));
    socket.onmessage = ({ data }) => this.#handle(JSON.parse(data));
    socket.onclose = () => this.#fail("The connection to the server was lost.");
    await new Promise((resolve) => (socket.onopen = resolve));
    for (const turn of [...this.#log.turns]) await this.#tell(turn);
    await this.#capture.start(this.#stream, (audio, level) => {
      $("level").value = level;
      this.send("input_audio_buffer.append", { audio });
    });
    this.showState();
  }

  close() {
    this.#control.abort();
    this.#release();
    this.#capture.close();
    if (this.#socket) this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket?.close();
    pause();
    for (const turn of this.#turns.values()) this.#settle(turn);
  }

  send(type, fields = {}) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  /** Throws at once if the call cannot take the draft. */
  say({ text, files }) {
    if (this.#socket?.readyState !== WebSocket.OPEN) throw new Error("The call is still connecting.");
    const unfit = files.find((file) => !fits(file));
    if (unfit) throw new Error(`${unfit.name} cannot be sent in a call, which takes images of up to ${MAX_MIB} MiB.`);
    this.interrupt();
    this.#asked = { at: performance.now() };
    return this.#tell(this.#log.add("user", text, files)).then(() => this.send("response.create"));
  }

  /** Stops the answer, and tells the server how much of it was heard. */
  interrupt() {
    const [id, turn] = [this.#answer, this.#turns.get(this.#answer)];
    const isUnheard = turn?.player && !turn.player.isAtEnd;
    if (this.#response) this.send("response.cancel", { response_id: this.#response });
    if (isUnheard) {
      const heard = Math.floor(1000 * turn.player.position);
      this.send("conversation.item.truncate", { item_id: id, content_index: 0, audio_end_ms: heard });
      this.send("conversation.item.retrieve", { item_id: id });
    }
    if (turn && (this.#response || isUnheard)) turn.note("Interrupted");
    this.#response = this.#answer = null;
    pause();
  }

  playerChanged() {
    // An answer that was heard to its end stays whole, whatever happens to a replay.
    if (!this.#response && this.#turns.get(this.#answer)?.player?.isAtEnd) this.#answer = null;
    this.showState();
  }

  showState() {
    const muted = $("mute").ariaPressed === "true";
    for (const track of this.#stream?.getTracks() ?? []) track.enabled = !muted;
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    const idle = muted ? "Muted" : "Listening";
    setStatus(this.#speech !== null ? "Hearing you" : isPlaying() ? "Speaking" : this.#response ? "Thinking" : idle);
  }

  #handle(event) {
    const turn = this.#turns.get(event.item_id ?? event.item?.id);
    // Deltas of a response that this side has cancelled may still be on their way.
    const isCurrent = event.response_id === this.#response;
    switch (event.type) {
      case "session.created":
      case "session.updated":
        $("no-turn-model").hidden = event.session.audio.input.turn_detection.type === $("turn-end").value;
        break;
      case "input_audio_buffer.speech_started":
        this.interrupt();
        $("error").textContent = ""; // As sending a message does.
        this.#speech = event.audio_start_ms;
        this.#begin("user", event.item_id);
        break;
      case "input_audio_buffer.speech_stopped": {
        const at = this.#capture.lastSound(this.#speech, event.audio_end_ms);
        [this.#speech, this.#asked] = [null, { at, wait: performance.now() - at }];
        break;
      }
      case "conversation.item.input_audio_transcription.delta":
        turn.write(event.delta);
        break;
      case "conversation.item.input_audio_transcription.failed":
        $("error").textContent = event.error.message;
      // falls through
      case "conversation.item.input_audio_transcription.completed":
        this.#settle(turn);
        break;
      case "response.created":
        [this.#response, this.#answer] = [event.response.id, null];
        break;
      case "response.content_part.added":
        if (isCurrent) this.#begin("assistant", (this.#answer = event.item_id));
        break;
      case "response.output_text.delta":
        if (isCurrent && !turn.text) turn.note(`First word after ${duration(performance.now() - this.#asked.at)}`);
      // falls through
      case "response.output_audio_transcript.delta":
        if (isCurrent) turn.write(event.delta);
        break;
      case "response.output_audio.delta":
        if (isCurrent) this.#speak(turn, event.delta);
        break;
      case "response.output_item.done":
      case "conversation.item.retrieved":
        turn?.cut(event.item.content.map((part) => part.transcript ?? part.text).join(""));
        if (turn) this.#settle(turn);
        break;
      case "response.done":
        this.#done(event.response);
        break;
      case "error":
        // A response may end by itself while the cancellation travels.
        if (event.error.code !== "response_cancel_not_active") $("error").textContent = event.error.message;
    }
    this.showState();
  }

  #begin(role, id) {
    this.#turns.set(id, Object.assign(this.#log.add(role), { busy: true }));
  }

  #speak(turn, sound) {
    const [isFirst, { at, wait }] = [!turn.player, this.#asked];
    turn.speak(sound, at, RATE);
    if (isFirst && wait) turn.note(`your turn ended after ${duration(wait)}`);
  }

  #done({ id, status, status_details: details }) {
    if (id !== this.#response) return;
    this.#response = null;
    if (status === "failed") $("error").textContent = details.error.message;
    if (status === "incomplete") this.#turns.get(this.#answer)?.ended("length");
  }

  /** Nothing more comes for a turn. One without words, such as a cough, is taken off the screen. */
  #settle(turn) {
    turn.busy = false;
    turn.player?.finish();
    if (turn.isEmpty) this.#log.remove(turn);
  }

  /** Adds a turn on screen to the server's conversation. Of a clip it gives the words. */
  async #tell(turn) {
    const { role, files, heard, words } = turn;
    const create = (part) => this.send("conversation.item.create", { item: { type: "message", role, content: [part] } });
    for (const file of files.filter((file) => !heard.has(file))) {
      if (fits(file)) create({ type: "input_image", image_url: await dataUrl(file) });
      else turn.note(`${file.name} is not in the call`);
    }
    if (words) create({ type: role === "user" ? "input_text" : "output_text", text: words });
  }

  #release() {
    for (const track of this.#stream?.getTracks() ?? []) track.stop();
  }

  #fail(message) {
    $("error").textContent ||= message; // The server may have said why.
    hangUp();
  }
}
