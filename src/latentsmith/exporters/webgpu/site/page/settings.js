// The fields. Their values are text, whether they come from a visitor, a link or the history.

/** @import { Info, Memory, Precision, Sampler } from "../latentsmith.js" */

import { element, quoted, write } from "./dom.js";

/** @typedef {keyof typeof fields} Name */
/** @typedef {Partial<Record<Name, string>>} Settings */

// The sampler comes before the steps, which it limits.
export const fields = {
  prompt: element("prompt", HTMLTextAreaElement),
  negative: element("negative", HTMLInputElement),
  seed: element("seed", HTMLInputElement),
  size: element("size", HTMLSelectElement),
  sampler: element("sampler", HTMLSelectElement),
  steps: element("steps", HTMLInputElement),
  guidance: element("guidance", HTMLInputElement),
  strength: element("strength", HTMLInputElement),
  memory: element("memory", HTMLSelectElement),
  precision: element("precision", HTMLSelectElement),
};
export const NAMES = /** @type {Name[]} */ (Object.keys(fields));
const SEEDS = "a whole number from 0 to 2^64 - 1";

/** @type {Settings} */
export const defaults = { negative: "", seed: "", memory: "auto", precision: "auto" };

/** @param {() => void} listener */
export const onChange = (listener) => document.addEventListener("input", listener);
export const changed = () => document.dispatchEvent(new Event("input"));

/** @type {Info["samplers"]} */
let mostSteps = {};

/** @param {Info} info */
export function setUpFields(info) {
  mostSteps = info.samplers;
  fields.size.append(...info.sizes.map((size) => new Option(size.replace("x", " × "), size)));
  fields.sampler.append(...Object.keys(info.samplers).map((name) => new Option(name)));
  fields.negative.disabled = !info.takesNegative;
  fields.guidance.disabled = !info.takesGuidance;
  fields.strength.disabled = !info.takesInitImage;
  if (!info.takesNegative) fields.negative.placeholder = "This model takes none";
  for (const [name, value] of Object.entries(info.defaults)) Object.assign(defaults, { [name]: String(value) });
  defaults.size = info.sizes[0];
  defaults.prompt = info.examples[0] ?? info.triggers.map((trigger) => `${trigger}, `).join("");
  onChange(() => {
    fields.steps.max = String(mostSteps[/** @type {Sampler} */ (fields.sampler.value)]);
    fields.seed.setCustomValidity(seedIn(fields.seed.value) === undefined ? `A seed is ${SEEDS}.` : "");
    write("strength-value", fields.strength.valueAsNumber.toFixed(2));
  });
}

/**
 * Other programs take -1 for a random seed, which here is "".
 * @param {string} text
 */
function seedIn(text) {
  const digits = text.trim().replace(/^-1$/, "");
  return /^\d{0,20}$/.test(digits) && BigInt(digits) < 2n ** 64n ? digits : undefined;
}

/**
 * The value as its field has it, if the field can, and what the field takes.
 * @param {Name} name
 * @param {string} text
 * @returns {[string | undefined, string]}
 */
function parse(name, text) {
  const field = fields[name];
  const number = text.trim() ? Number(text) : Number.NaN;
  const numberIf = (/** @type {boolean} */ isRight) => (isRight ? String(number) : undefined);
  if (field instanceof HTMLSelectElement) {
    const values = Array.from(field.options, (option) => option.value);
    const spelled = text.toLowerCase().replaceAll(" ", "").replace("×", "x").replace(/^\d+$/, "$&x$&");
    return [
      values.find((value) => value === spelled),
      new Intl.ListFormat("en", { type: "disjunction" }).format(values),
    ];
  }
  const most = mostSteps[/** @type {Sampler} */ (fields.sampler.value)] ?? 1;
  if (name === "seed") return [seedIn(text), SEEDS];
  if (name === "steps") return [numberIf(Number.isInteger(number) && number >= 1 && number <= most), `1 to ${most}`];
  if (name === "guidance") return [numberIf(Number.isFinite(number) && number >= 0), "a number that is 0 or more"];
  if (name === "strength") return [numberIf(number >= 0.01 && number <= 1), "0.01 to 1"];
  return [text.length <= field.maxLength ? text : undefined, `at most ${field.maxLength} characters`];
}

/**
 * Sets every field. One that is given nothing that it can use gets its default.
 * @param {Settings} given
 * @returns {string[]} A sentence for each value that was not used.
 */
export function fill(given) {
  const unused = [];
  for (const name of NAMES) {
    const text = given[name] ?? defaults[name] ?? "";
    const [value, takes] = fields[name].disabled ? [undefined, "none"] : parse(name, text);
    fields[name].value = value ?? defaults[name] ?? "";
    if (value === undefined && text && text !== defaults[name]) {
      unused.push(`${name} ${quoted(text)} is left out, since this page takes ${takes}.`);
    }
  }
  changed();
  return unused;
}

/** @returns {Settings} */
export const current = () =>
  Object.fromEntries(NAMES.filter((name) => !fields[name].disabled).map((name) => [name, fields[name].value]));

/** Those of the next image, which has a seed of its own if none is given. */
export function nextImage() {
  const { memory: _memory, precision: _precision, ...settings } = current();
  return { ...settings, seed: seedIn(fields.seed.value) || String(crypto.getRandomValues(new Uint32Array(1))[0]) };
}

/** @param {Settings} settings */
export const generateOptions = ({ prompt = "", negative, seed = "0", size, sampler, steps, guidance, strength }) => ({
  prompt,
  negative,
  seed: BigInt(seed),
  size,
  sampler: /** @type {Sampler} */ (sampler),
  steps: Number(steps),
  guidance: guidance ? Number(guidance) : undefined,
  strength: strength ? Number(strength) : undefined,
});

export const loadOptions = () => ({
  memory: /** @type {Memory} */ (fields.memory.value),
  precision: fields.precision.value === "auto" ? undefined : /** @type {Precision} */ (fields.precision.value),
});
