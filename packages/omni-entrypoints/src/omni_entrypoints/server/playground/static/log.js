// The turns of one task, on screen. A conversation's history is read from them.

import { $, duration, element } from "./dom.js";
import { preview } from "./files.js";
import { Player } from "./player.js";

export class Log {
  turns = [];
  #node = element("div", { id: "turns" });
  #rate;

  constructor(rate) {
    this.#rate = rate;
  }

  show() {
    $("turns").replaceWith(this.#node);
  }

  add(role, text = "", files = []) {
    const turn = new Turn(role, text, files, this.#rate);
    this.turns.push(turn);
    this.#node.append(turn.node);
    $("scroller").scrollTop = 0; // Its end, since it is laid out in reverse so as to follow new text.
    return turn;
  }

  remove(...turns) {
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    for (const turn of turns) turn.discard();
  }

  clear() {
    this.remove(...this.turns);
  }
}

class Turn {
  /** What was typed, written or said in a call. */
  text = "";
  /** By file: the words in its sound. */
  heard = new Map();
  player = null;
  /** The server's ids of the requests that made it, in order. */
  requests = [];
  #words = element("p", { className: "words", dir: "auto" });
  #body = element("div", { className: "body" });
  #note = element("p", { className: "note" });
  #rate;

  constructor(role, text, files, rate) {
    Object.assign(this, { role, files });
    this.#rate = rate;
    this.#body.append(element("ul", {}, ...files.map((file) => preview(file))), this.#words);
    const ariaLabel = role === "user" ? "You" : "The model";
    this.node = element("article", { className: `turn ${role}`, ariaLabel }, this.#body, this.#note);
    this.write(text);
  }

  /** All that it says in words: its text, then its clips' transcripts. */
  get words() {
    return [this.text, ...this.heard.values()].filter((text) => text.trim()).join("\n");
  }

  get isEmpty() {
    return !this.#body.querySelector(":scope > :is(:not(:empty), .made)");
  }

  set busy(busy) {
    this.node.ariaBusy = busy;
  }

  write(text) {
    if (!text) return;
    this.text += text;
    this.#words.append(text);
  }

  hear(file, words) {
    this.heard.set(file, words);
    this.add(element("p", { className: "words", dir: "auto" }, words));
  }

  /** Shortens the text to `kept`. The rest stays on screen, struck out. */
  cut(kept) {
    const rest = this.#words.textContent.trim().slice(kept.trim().length);
    this.text = kept.trim();
    this.#words.replaceChildren(this.text, ...(rest ? [element("del", { title: "Not heard" }, rest)] : []));
  }

  /** Plays base64 pcm. The first is noted with its delay from the moment `since`. */
  speak(sound, since, rate = this.#rate) {
    if (!this.player) {
      this.player = new Player(rate);
      this.add(this.player.node);
      this.note(`First audio after ${duration(performance.now() - since)}`);
    }
    this.player.add(sound);
  }

  add(node) {
    this.#body.append(node);
  }

  note(text) {
    this.#note.append(this.#note.firstChild ? ` · ${text}` : text);
  }

  /** Notes why an answer ended, if that is news. */
  ended(reason) {
    const text = { length: "Cut off at the length limit", abort: "Aborted by the server" }[reason];
    if (text) this.note(text);
  }

  discard() {
    this.player?.close();
    for (const media of this.node.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
    this.node.remove();
  }
}
