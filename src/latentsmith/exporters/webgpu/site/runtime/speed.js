// How fast this device draws. It times the real steps of an image, so whatever a visitor waits for in one is counted.

/** @import { Speed, StageOptions } from "../latentsmith.js" */
/** @import { Pipeline } from "./pipeline.js" */

import { generate } from "./generate.js";
import { nameOf } from "./manifest.js";

// Ten ticks of the coarsest clock that a browser gives.
const MILLISECONDS = 1000;

/**
 * @param {Pipeline} pipeline
 * @param {StageOptions} options
 * @returns {Promise<Speed>}
 */
export async function benchmark(pipeline, { size: name, signal }) {
  const { gpu, manifest, precisions } = pipeline;
  const size = pipeline.size(name);
  const steps = size.schedules[manifest.defaults.sampler]?.lengths.length;
  const secondsPerStep = await timeSteps(pipeline, { size: name, steps }, signal);
  const passes = manifest.guided === "against negative" && manifest.defaults.guidance > 1 ? 2 : 1;
  const speed = {
    adapter: gpu.adapter.name,
    features: pipeline.kernels.report().features,
    size: nameOf(size),
    ...precisions.used[size.denoiser.network],
    passes,
    secondsPerStep,
    gflops: (passes * size.denoiser.cost) / secondsPerStep / 1e9,
  };
  const figure = (/** @type {number} */ value) => Number(value.toPrecision(3));
  const { software } = manifest;
  const lines = [
    `${manifest.name}: ${manifest.family} at ${manifest.bits} bits, by ${software.name} ${software.version}`,
    `GPU: ${speed.adapter}${gpu.adapter.isEmulated ? " (emulated)" : ""}`,
    `Features: ${speed.features.join(", ") || "none"}`,
    `Step: ${figure(secondsPerStep)} s at ${speed.size}, with ${passes === 1 ? "1 pass" : "2 passes"} of the denoiser`,
    `Speed: ${figure(speed.gflops)} GFLOPS, with activations in ${speed.precision}`,
    "Kernels:",
    ...Object.entries(speed.variants).map(([kind, file]) => `  ${kind}: ${file}`),
  ];
  return { ...speed, text: lines.join("\n") };
}

/**
 * Seconds for each step after the first, which compiles and tunes. The image is given up once enough have been timed.
 * @param {Pipeline} pipeline
 * @param {{ size?: string, steps?: number }} settings
 * @param {AbortSignal} [signal]
 */
async function timeSteps(pipeline, settings, signal) {
  const enough = new AbortController();
  const either = AbortSignal.any(signal ? [signal, enough.signal] : [enough.signal]);
  let [count, elapsed, last] = [0, 0, 0];
  const onStep = (/** @type {{ step: number }} */ { step }) => {
    const now = performance.now();
    if (step > 1) [count, elapsed] = [count + 1, elapsed + now - last];
    last = now;
    if (elapsed >= MILLISECONDS) enough.abort();
  };
  try {
    while (!enough.signal.aborted) await generate(pipeline, { ...settings, prompt: "a fox", signal: either, onStep });
  } catch (error) {
    if (!enough.signal.aborted) throw error;
  }
  return elapsed / count / 1000;
}
