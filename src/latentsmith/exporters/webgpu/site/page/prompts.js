// What helps with a prompt: its trigger words, examples, and notes on any part that the model will not read.

/** @import { Info, Model } from "../latentsmith.js" */

import { element, make, quoted, write } from "./dom.js";
import { changed, fields, onChange } from "./settings.js";

/** @param {string} text */
function setPrompt(text) {
  fields.prompt.value = text;
  fields.prompt.focus();
  changed();
}

/** @param {string} trigger */
function isInPrompt(trigger) {
  const literal = trigger.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  return new RegExp(`(?<!\\w)${literal}(?!\\w)`, "i").test(fields.prompt.value);
}

/**
 * @param {string} text
 * @param {Model} [model] It has the tokenizer, so nothing is known until it is loaded.
 */
function cutNote(text, model) {
  if (!model) return "";
  const { tokens, limit } = model.countTokens(text);
  if (tokens <= limit) return "";
  const starts = Array.from(new Intl.Segmenter("en", { granularity: "word" }).segment(text), ({ index }) => index);
  let [fits, over] = [0, starts.length];
  while (over - fits > 1) {
    const middle = (fits + over) >> 1;
    if (model.countTokens(text.slice(0, starts[middle])).tokens <= limit) fits = middle;
    else over = middle;
  }
  const rest = quoted(text.slice(starts[fits]).trim());
  return `This has ${tokens} tokens, and the model reads only the first ${limit}. It is cut at ${rest}.`;
}

/**
 * @param {Info} info
 * @param {() => Model | undefined} loaded
 */
export function helpWithPrompts({ triggers, examples }, loaded) {
  const chip = (/** @type {string} */ text, /** @type {string} */ title, /** @type {() => void} */ onclick) =>
    make("button", { type: "button", className: "chip", title, onclick }, text);
  const chips = triggers.map((word) =>
    chip(word, "Add it to the prompt", () => setPrompt(`${isInPrompt(word) ? "" : `${word}, `}${fields.prompt.value}`)),
  );
  if (chips.length) element("triggers").append(chips[1] ? "Trigger words: " : "Trigger word: ", ...chips);
  element("examples").append(...examples.map((text) => chip(text, text, () => setPrompt(text))));
  element("examples").hidden = !examples.length;

  onChange(() => {
    const lacksTrigger = triggers.length > 0 && !triggers.some(isInPrompt);
    const missing = "The prompt has no trigger word, so what the model was trained on may not appear.";
    write("prompt-note", lacksTrigger && missing, cutNote(fields.prompt.value, loaded()));
    const negative = fields.negative.value.trim();
    const isUnused = negative && fields.guidance.valueAsNumber <= 1;
    write("negative-note", isUnused ? "This is not used unless guidance is above 1." : cutNote(negative, loaded()));
  });
}
