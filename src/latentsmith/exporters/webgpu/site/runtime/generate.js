// From a prompt, and any pictures, to an image. All that can be refused is, before the GPU is given any work.

/** @import { GenerateOptions, Tensors } from "../latentsmith.js" */
/** @import { Plan } from "./denoise.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Row } from "./schedule.js" */
/** @import { Size } from "./types.js" */

import { denoise } from "./denoise.js";
import { LatentsmithError, requireInput } from "./errors.js";
import { denoiserOf, imageEncoderOf, nameOf, STRENGTH } from "./manifest.js";
import { Noise } from "./noise.js";
import { sizeOf } from "./numbers.js";
import { fitImage, toImage, toPixels } from "./pictures.js";
import { readSchedule } from "./schedule.js";

/**
 * @param {Pipeline} pipeline
 * @param {GenerateOptions} options
 */
export async function generate(pipeline, options) {
  requireInput(typeof options?.prompt === "string", 'generate needs a prompt, as in generate({ prompt: "a fox" }).');
  const { signal, initImage, seed = 0, guidance = pipeline.manifest.defaults.guidance } = options;
  requireInput(Number.isFinite(guidance) && guidance >= 0, `Guidance must be 0 or more, not ${guidance}.`);
  requireInput(initImage || options.strength === undefined, "The strength is of initImage, which is not given.");
  const noise = new Noise(seed);
  const { size, denoiser, images } = await readPictures(pipeline, options);
  const strength = initImage ? (options.strength ?? STRENGTH) : undefined;
  const rows = await readSchedule(pipeline, size, { ...options, strength });

  // The decoder needs the most memory. If there is too little, that is better known before the steps than after.
  await pipeline.within(size.decoder, { signal }, async () => {});
  const posteriors = await encodeImages(pipeline, size, images, signal);
  const start = firstLatents(size, rows[0], noise, initImage ? posteriors.shift() : undefined);
  const references = Object.fromEntries(posteriors.map(({ mean }, index) => [`reference_${index}`, mean]));
  const sides = await condition(pipeline, size, guidance, references, options);
  const latents = await denoise(pipeline, { size, denoiser, sides, rows, guidance, start, noise }, options);
  const { pixels } = await pipeline.run(size.decoder, { latents }, signal);
  if (!pixels.every(Number.isFinite)) {
    throw new LatentsmithError(
      "gpu",
      "The model gave values that are not finite. Try less guidance, or test this device.",
    );
  }
  return toImage(pixels, size.width, size.height);
}

/**
 * The init image and then the references, each fitted to the size. Unless that is given, the first of them chooses it.
 * @param {Pipeline} pipeline
 * @param {GenerateOptions} options
 */
async function readPictures(pipeline, { size: asked, initImage, references = [], signal }) {
  requireInput(Array.isArray(references), "The references are a list, as in generate({ prompt, references: [file] }).");
  const pictures = initImage ? [initImage, ...references] : references;
  let size = pipeline.size(asked);
  denoiserOf(size, references.length);
  const images = [];
  for (const picture of pictures) {
    imageEncoderOf(size);
    const sizes = asked === undefined && !images.length ? pipeline.manifest.sizes : [size];
    const image = await fitImage(picture, sizes.map(nameOf), { signal });
    size = pipeline.size(nameOf(image));
    images.push(image);
  }
  return { size, denoiser: denoiserOf(size, references.length), images };
}

/**
 * @param {Pipeline} pipeline
 * @param {Size} size
 * @param {ImageData[]} images
 * @param {AbortSignal} [signal]
 * @returns {Promise<Tensors[]>}
 */
async function encodeImages(pipeline, size, images, signal) {
  if (!images.length) return [];
  return pipeline.within(imageEncoderOf(size), { signal }, async (session) => {
    const posteriors = [];
    for (const image of images) {
      await session.run({ pixels: toPixels(image) }, signal);
      posteriors.push(await session.readAll());
    }
    return posteriors;
  });
}

/**
 * With an image, the seed draws from its posterior, if the model does, and then the noise.
 * @param {Size} size
 * @param {Row} row The first step's.
 * @param {Noise} noise
 * @param {Tensors} [posterior]
 */
function firstLatents(size, { noiseScale, alpha, sigma }, noise, posterior) {
  const draw = () => noise.normal(sizeOf(size.latents));
  if (!posterior) return draw().map((value) => value * noiseScale);
  const { mean, std } = posterior;
  const clean = std ? draw().map((value, at) => mean[at] + std[at] * value) : mean;
  return draw().map((value, at) => alpha * clean[at] + sigma * value);
}

/**
 * The denoiser's conditioning for the prompt and, if it is guided against one, for the negative prompt.
 * @param {Pipeline} pipeline
 * @param {Size} size
 * @param {number} guidance
 * @param {Tensors} references
 * @param {GenerateOptions} options
 * @returns {Promise<Plan["sides"]>}
 */
async function condition(pipeline, { settings }, guidance, references, { prompt, negative, signal }) {
  const { guided, zeroNegative } = pipeline.manifest;
  const isGuided = guided === "against negative" && guidance > 1;
  const isEncoded = isGuided && (negative || !zeroNegative);
  const [text, contrary] = await pipeline.encode(isEncoded ? [prompt, negative ?? ""] : [prompt], signal);
  const wanted = { tensors: { ...text, ...references }, settings: { ...settings.prompt, guidance } };
  if (!isGuided) return [wanted];
  const zeros = () =>
    Object.fromEntries(Object.entries(text).map(([name, each]) => [name, new Float32Array(each.length)]));
  return [wanted, { tensors: { ...(contrary ?? zeros()), ...references }, settings: settings.negative }];
}
