/** @import { Info } from "../latentsmith.js" */
/** @import { Manifest, Part, Size } from "./types.js" */

import { fetchJson } from "./download.js";
import { LatentsmithError, requireInput } from "./errors.js";
import { sum } from "./numbers.js";

const FORMAT = 2;
export const SHADERS = "shaders.json";
export const STRENGTH = 0.75; // The default, as in `sample`.
const PART_BYTES = 24 * 2 ** 20;
const BINDING_BYTES = 128 * 2 ** 20;

/**
 * @param {string | URL} url A folder, with or without its last slash.
 * @param {string | URL} [base]
 */
export function folderUrl(url, base = globalThis.document?.baseURI ?? globalThis.location?.href) {
  const folder = new URL(url, base);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  return new URL("./", folder);
}

/**
 * @param {URL} folder
 * @param {AbortSignal} [signal]
 */
export async function readManifest(folder, signal) {
  const manifest = /** @type {Manifest} */ (await fetchJson(new URL("manifest.json", folder), signal));
  if (manifest?.format > FORMAT) {
    const found = `${folder} has format ${manifest.format}, and this latentsmith.js reads up to ${FORMAT}.`;
    throw new LatentsmithError("format", `${found} Load it with the latentsmith.js that is in its folder.`);
  }
  if (!(manifest?.format >= 1) || manifest.target !== "webgpu") {
    throw new LatentsmithError("format", `${folder} is not a folder that "latentsmith export --to webgpu" wrote.`);
  }
  if (isSound(manifest)) return manifest;
  throw new LatentsmithError("damaged", `${folder}manifest.json is damaged. Upload the export again.`);
}

/**
 * Memory is set aside for the sizes that a manifest states, before any of the data is seen.
 * @param {Manifest} manifest
 */
function isSound(manifest) {
  try {
    return (
      manifest.sizes.length > 0 &&
      partsOf(manifest).every(({ bytes }) => Number.isInteger(bytes) && bytes > 0 && bytes <= PART_BYTES) &&
      joinedOf(manifest).every((parts) => sum(parts.map((part) => part.bytes)) <= BINDING_BYTES)
    );
  } catch {
    return false; // A field is missing, or is of another type.
  }
}

/** @param {Manifest} manifest */
export const stagesOf = ({ encoders, sizes }) => [
  ...encoders,
  ...sizes.flatMap((size) => [
    ...[size.denoiser, ...(size.withReferences ?? [])].flatMap((each) => (each.pair ? [each, each.pair] : [each])),
    size.sampler,
    size.decoder,
    ...(size.imageEncoder ? [size.imageEncoder] : []),
  ]),
];

/**
 * @param {Size} size
 * @param {number} references How many it is to be given.
 */
export function denoiserOf({ denoiser, withReferences = [] }, references) {
  const most = withReferences.length;
  const takes = most ? `at most ${most} reference image${most > 1 ? "s" : ""}` : "no reference images";
  const advice = `A model that reads them takes ${references} if it is exported with --references ${references}.`;
  requireInput(references <= most, `This export takes ${takes}. ${advice}`);
  return [denoiser, ...withReferences][references];
}

/** @param {Size} size */
export function imageEncoderOf({ imageEncoder }) {
  requireInput(imageEncoder, "This export is from before latentsmith could start from an image. Export it again.");
  return imageEncoder;
}

/**
 * The lists of parts that each become one buffer.
 * @param {Manifest} manifest
 * @returns {Part[][]}
 */
const joinedOf = (manifest) => [
  ...Object.values(manifest.networks).flatMap((network) => network.banks),
  ...manifest.encoders.map((encoder) => encoder.tokenizer),
  ...manifest.sizes.flatMap((size) => Object.values(size.schedules).map((table) => table.rows)),
  manifest.shortening?.distilled ?? [],
  ...stagesOf(manifest).flatMap(({ check }) => [...Object.values(check.inputs), ...Object.values(check.outputs)]),
];

/** @param {Manifest} manifest */
export const partsOf = (manifest) =>
  [...joinedOf(manifest), ...Object.values(manifest.networks).map((network) => network.table)].flat();

/** @param {{ width: number, height: number }} size */
export const nameOf = (size) => `${size.width}x${size.height}`;

/**
 * @param {Manifest} manifest
 * @returns {Info}
 */
export function infoOf(manifest) {
  const bytesOf = (/** @type {boolean} */ isLazy) =>
    sum(
      Object.values(manifest.networks)
        .filter(({ lazy = false }) => lazy === isLazy)
        .flatMap(({ banks, table }) => [...banks.flat(), ...table].map((part) => part.bytes)),
    );
  const [{ schedules, imageEncoder, withReferences = [] }] = manifest.sizes;
  return {
    name: manifest.name,
    base: manifest.base,
    family: manifest.family,
    triggers: manifest.triggers ?? [],
    examples: manifest.examples ?? [],
    bits: manifest.bits,
    bytes: bytesOf(false),
    imageEncoderBytes: bytesOf(true),
    sizes: manifest.sizes.map(nameOf),
    latents: manifest.sizes.map((size) => size.latents),
    samplers: Object.fromEntries(Object.entries(schedules).map(([name, table]) => [name, table.lengths.length])),
    defaults: { ...manifest.defaults, strength: STRENGTH },
    takesGuidance: manifest.guided !== "never",
    takesNegative: manifest.guided === "against negative",
    takesInitImage: Boolean(imageEncoder),
    references: withReferences.length,
    isEdit: manifest.isEdit ?? false,
  };
}
