// A line, a bar and an alert. Generating and testing each have their own, beside their results.

import { element, messageOf, write } from "./dom.js";

/** @param {number} milliseconds */
export const duration = (milliseconds) =>
  milliseconds < 1000 ? `${Math.ceil(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;

export class Status {
  /** @param {string} prefix Of its elements' ids. */
  constructor(prefix) {
    this.prefix = prefix;
    this.bar = element(`${prefix}progress`, HTMLProgressElement);
  }

  /**
   * @param {string} text
   * @param {number} [share] Of the work that is done. Without it, the bar only shows that there is work.
   */
  busy(text, share) {
    this.#show(text, "", true);
    if (share === undefined) this.bar.removeAttribute("value");
    else this.bar.value = share;
  }

  /** @param {string} text */
  say(text) {
    this.#show(text, "", false);
  }

  /**
   * @param {unknown} error
   * @param {string} [text]
   */
  complain(error, text = "") {
    this.#show(text, messageOf(error), false);
    element(`${this.prefix}error`).scrollIntoView({ block: "nearest" });
  }

  /**
   * @param {string} text
   * @param {string} error
   * @param {boolean} isBusy
   */
  #show(text, error, isBusy) {
    write(`${this.prefix}status`, text);
    write(`${this.prefix}error`, error);
    this.bar.classList.toggle("busy", isBusy);
  }
}

export const generating = new Status("");
export const testing = new Status("test-");
