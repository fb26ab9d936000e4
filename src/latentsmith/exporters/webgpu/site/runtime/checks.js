// Compares this device with the results that PyTorch gave when the model was exported.

/** @import { Check, Precision, TestOptions } from "../latentsmith.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Choice } from "./precision.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { Stage } from "./types.js" */

import { variantOf } from "./kernels.js";
import { Noise } from "./noise.js";
import { decibelsOf } from "./numbers.js";
import { compare, FLOAT32_DECIBELS, inPrecision, markOf } from "./precision.js";
import { hasMatrices } from "./shaders.js";

/**
 * @param {Pipeline} pipeline
 * @param {TestOptions} options
 */
export async function checkAll(pipeline, { signal, onCheck, variant, precision, exhaustive }) {
  pipeline.kernels.require(variant);
  pipeline.precisions.require(precision);
  const { encoders, noise, sizes } = pipeline.manifest;
  // No stage reads these, so their checksums are tried here.
  for (const { rows } of sizes.flatMap((size) => Object.values(size.schedules)))
    await pipeline.parts.join(rows, signal);
  /** @type {Check[]} */
  const checks = [];
  const add = (/** @type {Check} */ check) => {
    checks.push(check);
    onCheck?.(check);
  };
  for (const [index, { name }] of encoders.entries())
    add(checkTokenizer(`tokenizer of ${name}`, pipeline.tokenizers[index]));
  add(checkNoise(noise));
  const seen = new Set();
  for (const stage of pipeline.stages) {
    const choices = exhaustive ? everyChoice(pipeline, stage, { variant, precision }, seen) : [{ variant, precision }];
    for (const choice of choices) {
      if (await compiles(pipeline, stage, choice)) add(await checkStage(pipeline, stage, { ...choice, signal }));
    }
  }
  return checks;
}

/**
 * Each precision, with the plain kernels and then with each other variant. An emulator takes seconds to compile a
 * shader, so there a variant is run only once for each kind: in the costliest shader of the first stage that has it.
 * @param {Pipeline} pipeline
 * @param {Stage} stage
 * @param {Choice} fixed
 * @param {Set<string>} seen It is added to.
 * @returns {Generator<Choice>}
 */
function* everyChoice({ gpu, kernels, precisions, programs }, stage, fixed, seen) {
  const [plain, ...others] = fixed.variant ? [fixed.variant] : kernels.variants;
  const { dispatches } = programs[stage.name];
  const byCost = new Set(dispatches.toSorted((first, second) => second.cost - first.cost).map((each) => each.shader));
  for (const precision of fixed.precision ? [fixed.precision] : precisions.of(stage)) {
    yield { precision, variant: plain };
    const { shaders } = inPrecision(programs[stage.name], precision);
    for (const variant of others) {
      const only = [...byCost].filter((place) => {
        const shader = shaders[place];
        const key = `${shader.kind}, ${precision}, ${variant}`;
        const isOffered = kernels.offered(shader).some((each) => variantOf(shader.variants[each]) === variant);
        return isOffered && !(gpu.adapter.isEmulated && seen.has(key)) && seen.add(key);
      });
      if (only.length) yield { precision, variant, only };
    }
  }
}

/**
 * False if the choice has subgroup matrices in a dialect that this browser refuses. They are experimental, and no
 * device would choose such a kernel, so it is no fault of the export. The tuner's report names it.
 * @param {Pipeline} pipeline
 * @param {Stage} stage
 * @param {Choice} choice
 */
async function compiles({ kernels, programs }, stage, { precision, variant, only }) {
  if (!only || !precision || !variant) return true;
  const { shaders } = inPrecision(programs[stage.name], precision);
  const results = only.map((place) => {
    const shader = shaders[place];
    const at = shader.variants.findIndex((file) => variantOf(file) === variant);
    return !hasMatrices(kernels.text(shader, at)) || kernels.tuner.compiles(shader, at);
  });
  return (await Promise.all(results)).every(Boolean);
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
  const milliseconds = performance.now() - start;
  const decibels = decibelsOf(found, values);
  return { name: "noise", decibels, milliseconds, fault: faultOf("noise", decibels, FLOAT32_DECIBELS) };
}

/**
 * @param {Pipeline} pipeline
 * @param {Stage} stage
 * @param {Choice} choice
 * @returns {Promise<Check>}
 */
function checkStage(pipeline, stage, choice) {
  return pipeline.within(stage, choice, async (session) => {
    const { decibels, milliseconds } = await compare(session, stage, pipeline.parts, choice.signal);
    const { name } = stage;
    const { precision, variants } = session.used;
    const subject = precision === "float32" ? name : `${name} in ${precision}`;
    const fault = faultOf(subject, decibels, markOf(session.program, precision));
    return { name, decibels, milliseconds, fault, precision, variant: choice.variant, variants };
  });
}

/**
 * @param {string} subject
 * @param {number} decibels
 * @param {number} mark
 */
function faultOf(subject, decibels, mark) {
  const fault = `The ${subject} differs from PyTorch's: ${decibels} dB, where ${mark} dB passes.`;
  return decibels >= mark ? null : fault;
}
