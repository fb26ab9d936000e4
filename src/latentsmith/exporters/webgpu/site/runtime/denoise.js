// Takes a schedule's steps. The latents stay on the GPU from the first to the last.

/** @import { GenerateOptions, Tensors } from "../latentsmith.js" */
/** @import { Noise } from "./noise.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Row } from "./schedule.js" */
/** @import { Inputs, Session } from "./session.js" */
/** @import { Size, Stage } from "./types.js" */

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

/**
 * @param {Pipeline} pipeline
 * @param {Plan} plan
 * @param {GenerateOptions} options
 */
export const denoise = (pipeline, plan, { signal, onStep }) =>
  pipeline.within(plan.denoiser, { signal }, (denoiser) =>
    pipeline.within(plan.size.sampler, { signal }, (sampler) => takeSteps(denoiser, sampler, plan, { signal, onStep })),
  );

/**
 * @param {Session} denoiser
 * @param {Session} sampler
 * @param {Plan} plan
 * @param {Pick<GenerateOptions, "signal" | "onStep">} options
 */
async function takeSteps(denoiser, sampler, { size, sides, rows, guidance, start, noise }, { signal, onStep }) {
  const [latents, scaled, previous, silence, ...predictions] = await sampler.allocate(
    Array(4 + sides.length).fill(start.byteLength),
  );
  const { queue } = sampler.gpu.device;
  queue.writeBuffer(latents, 0, start);
  queue.writeBuffer(
    scaled,
    0,
    start.map((value) => value * rows[0].inputScale),
  );
  const conditionings = [];
  for (const { tensors, settings } of sides) conditionings.push({ ...settings, ...(await upload(denoiser, tensors)) });

  for (const [step, row] of rows.entries()) {
    for (const [side, conditioning] of conditionings.entries()) {
      await denoiser.run({ ...conditioning, latents: scaled, time: row.time }, signal);
      denoiser.keep("prediction", predictions[side]);
    }
    const [prediction, contrary = prediction] = predictions;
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
