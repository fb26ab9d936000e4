// Compares this device with the results that PyTorch gave when the model was exported.

/** @import { Check, Tensors, TestOptions } from "../latentsmith.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { Part, Stage } from "./types.js" */

import { requireVariant } from "./kernels.js";
import { Noise } from "./noise.js";

// An error of a thousandth. Float32 sums in another order leave about a hundredth of that.
const PASS_DECIBELS = 60;
const MAX_DECIBELS = 200;

/**
 * @param {Pipeline} pipeline
 * @param {TestOptions} options
 */
export async function checkAll(pipeline, options) {
  const { signal, onCheck } = options;
  requireVariant(options.variant);
  const { encoders, noise, sizes } = pipeline.manifest;
  // No stage reads these, so their checksums are tried here.
  for (const { rows } of sizes.flatMap((size) => Object.values(size.schedules)))
    await pipeline.parts.join(rows, signal);
  const jobs = [
    ...encoders.map(
      ({ name }, index) =>
        () =>
          checkTokenizer(`tokenizer of ${name}`, pipeline.tokenizers[index]),
    ),
    () => checkNoise(noise),
    ...pipeline.stages.map((stage) => () => checkStage(pipeline, stage, options)),
  ];
  const checks = [];
  for (const job of jobs) {
    const check = await job();
    checks.push(check);
    onCheck?.(check);
  }
  return checks;
}

/**
 * @param {string} name
 * @param {Tokenizer} tokenizer
 * @returns {Check}
 */
function checkTokenizer(name, tokenizer) {
  const start = performance.now();
  const wrong = tokenizer.file.probes.find(({ text, ids }) => `${tokenizer.encode(text).ids}` !== `${ids}`);
  const fault = wrong ? `The ${name} differs from Python's on "${wrong.text.slice(0, 40)}".` : null;
  return { name, decibels: null, milliseconds: performance.now() - start, fault };
}

/** @param {{ seed: number, values: number[] }} wanted */
function checkNoise({ seed, values }) {
  const start = performance.now();
  const found = new Noise(seed).normal(values.length);
  return judge("noise", decibelsOf(found, values), performance.now() - start);
}

/**
 * @param {Pipeline} pipeline
 * @param {Stage} stage
 * @param {TestOptions} options
 */
async function checkStage(pipeline, stage, { signal, variant }) {
  const fetchAll = async (/** @type {Record<string, Part[]>} */ named) => {
    /** @type {Tensors} */
    const tensors = {};
    for (const [name, parts] of Object.entries(named)) {
      tensors[name] = new Float32Array(await pipeline.parts.join(parts, signal));
    }
    return tensors;
  };
  const inputs = await fetchAll(stage.check.inputs);
  const wanted = await fetchAll(stage.check.outputs);
  return pipeline.within(stage, { signal, variant }, async (session) => {
    const start = performance.now();
    await session.run(inputs, signal);
    const milliseconds = performance.now() - start;
    const found = await session.readAll();
    const worst = Math.min(...Object.keys(wanted).map((name) => decibelsOf(found[name], wanted[name])));
    return judge(stage.name, worst, milliseconds);
  });
}

/**
 * The signal over the error. A result that is not a number gets the lowest mark.
 * @param {ArrayLike<number>} found
 * @param {ArrayLike<number>} wanted
 */
function decibelsOf(found, wanted) {
  let signal = 0;
  let error = 0;
  for (let at = 0; at < wanted.length; at++) {
    signal += wanted[at] ** 2;
    error += (found[at] - wanted[at]) ** 2;
  }
  if (error === 0) return MAX_DECIBELS;
  const decibels = 10 * Math.log10(signal / error);
  return Number.isFinite(decibels) ? Math.round(10 * decibels) / 10 : -MAX_DECIBELS;
}

/**
 * @param {string} name
 * @param {number} decibels
 * @param {number} milliseconds
 * @returns {Check}
 */
function judge(name, decibels, milliseconds) {
  const fault = `The ${name} differs from PyTorch's: ${decibels} dB, where ${PASS_DECIBELS} dB passes.`;
  return { name, decibels, milliseconds, fault: decibels >= PASS_DECIBELS ? null : fault };
}
