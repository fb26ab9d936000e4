// Generates images with a diffusion model that latentsmith has compiled to WebGPU. See latentsmith.d.ts.

/** @import * as Api from "./latentsmith.js" */

import { checkAll } from "./runtime/checks.js";
import { generate } from "./runtime/generate.js";
import { denoiserOf, folderUrl, imageEncoderOf, infoOf, readManifest } from "./runtime/manifest.js";
import { Pipeline } from "./runtime/pipeline.js";
import { benchmark } from "./runtime/speed.js";
import { countTokens } from "./runtime/tokenizer.js";

export { LatentsmithError } from "./runtime/errors.js";
export { forecast } from "./runtime/forecast.js";
export { describeAdapter } from "./runtime/gpu.js";
export { fitImage } from "./runtime/pictures.js";

/** @type {typeof Api.describe} */
export const describe = async (url = "./") => infoOf(await readManifest(folderUrl(url)));

/** @type {typeof Api.load} */
export const load = async (url = "./", options = {}) => {
  const pipeline = await Pipeline.load(folderUrl(url), options);
  return {
    info: infoOf(pipeline.manifest),
    adapter: pipeline.gpu.adapter,
    get isLowMemory() {
      return pipeline.isLowMemory;
    },
    generate: (request) => generate(pipeline, request),
    countTokens: (prompt) => countTokens(pipeline, prompt),
    textEncoder: async (prompt, { signal } = {}) => (await pipeline.encode([prompt], signal))[0],
    async imageEncoder(pixels, { size, signal } = {}) {
      return pipeline.run(imageEncoderOf(pipeline.size(size)), { pixels }, signal);
    },
    async denoiser(inputs, { size: name, signal } = {}) {
      const size = pipeline.size(name);
      const stage = denoiserOf(size, Object.keys(inputs ?? {}).filter((key) => key.startsWith("reference_")).length);
      return (await pipeline.run(stage, { ...size.settings.prompt, ...inputs }, signal)).prediction;
    },
    async decoder(latents, { size, signal } = {}) {
      return (await pipeline.run(pipeline.size(size).decoder, { latents }, signal)).pixels;
    },
    test: (settings = {}) => checkAll(pipeline, settings),
    tuning: () => pipeline.kernels.report(),
    benchmark: (settings = {}) => benchmark(pipeline, settings),
    dispose: () => pipeline.gpu.dispose(),
  };
};
