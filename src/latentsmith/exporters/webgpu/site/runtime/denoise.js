// Takes a schedule's steps. The latents stay on the GPU from the first to the last.

/** @import { GenerateOptions, Tensors } from "../latentsmith.js" */
/** @import { Noise } from "./noise.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Row } from "./schedule.js" */
/** @import { Inputs, Session } from "./session.js" */
/** @import { Size, Stage } from "./types.js" */

import { hasCode } from "./errors.js";
import { toImage } from "./pictures.js";

/**
 * @typedef {object} Plan
 * @property {Size} size
 * @property {Stage} denoiser The size's, for as many references as `sides` have.
 * @property {{ tensors: Tensors, settings: Inputs }[]} sides The prompt's conditioning, and any to be guided against.
 * @property {Row[]} rows One for each step.
 * @property {number} guidance
 * @property {Float32Array<ArrayBuffer>} start The latents before the first step.
 * @property {Noise} noise For the samplers that add some between steps.
 */

/** The name of a pair's input or output for the negative prompt. */
const negative = (/** @type {string} */ name) => `negative ${name}`;

/**
 * Both passes of guidance are one batch, unless the export has no program for that or there is no room for it.
 * @param {Pipeline} pipeline
 * @param {Plan} plan
 * @param {GenerateOptions} options
 */
export async function denoise(pipeline, plan, { signal, onStep }) {
  let hasBegun = false; // The steps use up the noise, so they are not begun twice.
  const through = (/** @type {Stage} */ stage) =>
    pipeline.within(stage, { signal }, (denoiser) =>
      pipeline.within(plan.size.sampler, { signal }, async (sampler) => {
        const predict = await predictor(denoiser, plan, signal);
        const state = await sampler.allocate(Array(4).fill(plan.start.byteLength));
        hasBegun = true;
        return takeSteps(predict, sampler, state, plan, { signal, onStep });
      }),
    );
  const { pair } = plan.denoiser;
  if (pair && plan.sides.length === 2 && !pipeline.isLowMemory) {
    try {
      return await through(pair);
    } catch (error) {
      if (hasBegun || !hasCode(error, "out-of-memory")) throw error;
    }
  }
  return through(plan.denoiser);
}

/**
 * A function from the latents and the time to each side's prediction.
 * @param {Session} denoiser For one side at a time, or for a pair.
 * @param {Plan} plan
 * @param {AbortSignal} [signal]
 */
async function predictor(denoiser, { sides, start }, signal) {
  const predictions = await denoiser.allocate(sides.map(() => start.byteLength));
  /** @type {Inputs[]} */
  const conditionings = [];
  for (const { tensors, settings } of sides) conditionings.push({ ...settings, ...(await upload(denoiser, tensors)) });
  const [wanted, contrary = {}] = conditionings;
  const both = { ...wanted, ...Object.fromEntries(Object.entries(contrary).map(([name, x]) => [negative(name), x])) };
  const isPair = negative("prediction") in denoiser.program.outputs;
  return async (/** @type {Inputs} */ shared) => {
    for (const [side, conditioning] of (isPair ? [both] : conditionings).entries()) {
      await denoiser.run({ ...conditioning, ...shared }, signal);
      denoiser.keep("prediction", predictions[side]);
    }
    if (isPair) denoiser.keep(negative("prediction"), predictions[1]);
    return predictions;
  };
}

/**
 * @param {(shared: Inputs) => Promise<GPUBuffer[]>} predict
 * @param {Session} sampler
 * @param {GPUBuffer[]} state Four of the latents' size.
 * @param {Plan} plan
 * @param {Pick<GenerateOptions, "signal" | "onStep">} options
 */
async function takeSteps(predict, sampler, state, { size, rows, guidance, start, noise }, { signal, onStep }) {
  const [latents, scaled, previous, silence] = state;
  const { queue } = sampler.gpu.device;
  queue.writeBuffer(latents, 0, start);
  queue.writeBuffer(
    scaled,
    0,
    start.map((value) => value * rows[0].inputScale),
  );
  for (const [step, row] of rows.entries()) {
    const times = { time: row.time, target_time: row.targetTime };
    const [prediction, contrary = prediction] = await predict({ latents: scaled, ...times });
    const fresh = row.ofNoise ? noise.normal(start.length) : silence;
    const inputs = { row: Object.values(row), guidance, latents, prediction, contrary, previous, noise: fresh };
    await sampler.run(inputs, signal);
    for (const [name, buffer] of Object.entries({ latents, scaled, previous })) sampler.keep(name, buffer);
    onStep?.({
      step: step + 1,
      steps: rows.length,
      preview: toImage(await sampler.read("preview"), size.latents[3], size.latents[2]),
    });
  }
  return sampler.read("latents");
}

/**
 * @param {Session} session
 * @param {Tensors} tensors
 */
async function upload(session, tensors) {
  /** @type {Record<string, GPUBuffer>} */
  const buffers = {};
  for (const [name, values] of Object.entries(tensors)) {
    [buffers[name]] = await session.allocate([values.byteLength]);
    session.gpu.device.queue.writeBuffer(buffers[name], 0, values);
  }
  return buffers;
}
