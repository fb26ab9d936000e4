// What `load` fetches of an export, and how much of that this browser has kept or has room for.

/** @import { Parts } from "./download.js" */
/** @import { Manifest, Program, Shaders } from "./types.js" */

import { bytesOf, inParallel, readText } from "./download.js";
import { SHADERS, stagesOf } from "./manifest.js";
import { inWords } from "./numbers.js";
import { weightParts } from "./weights.js";

/**
 * The programs by their stages' names, the kernels by their paths, and the bytes of both that are not in the cache.
 * @param {URL} folder
 * @param {Manifest} manifest
 * @param {Cache | null} [cache]
 * @param {AbortSignal} [signal]
 */
export async function readCode(folder, manifest, cache, signal) {
  const stages = stagesOf(manifest);
  const wgsl = Object.keys(manifest.files).filter((path) => path === SHADERS || path.startsWith("kernels/"));
  /** @type {Record<string, string>} */
  const texts = {};
  let unkept = 0;
  const read = async (/** @type {string} */ path, /** @type {AbortSignal} */ stop) => {
    const { text, isKept } = await readText(new URL(path, folder), manifest.files[path], cache, stop);
    texts[path] = text;
    if (!isKept) unkept += text.length;
  };
  await inParallel([...stages.map((stage) => stage.program), ...wgsl], read, signal);
  /** @type {Record<string, Program>} */
  const programs = Object.fromEntries(stages.map(({ name, program }) => [name, JSON.parse(texts[program])]));
  if (manifest.format === 1) return { programs, kernels: texts, unkept };
  /** @type {Shaders} */
  const { kernels, shaders } = JSON.parse(texts[SHADERS]);
  for (const program of Object.values(programs)) program.shaders = program.shaders.map((place) => shaders[+place]);
  return { programs, kernels, unkept };
}

/**
 * The networks that do not wait until they are needed.
 * @param {Manifest} manifest
 */
export const eagerNetworks = ({ networks }) =>
  Object.fromEntries(Object.entries(networks).filter(([, network]) => !network.lazy));

/** @param {Manifest} manifest */
export const scheduleParts = ({ sizes, shortening }) => [
  ...sizes.flatMap((size) => Object.values(size.schedules).flatMap((table) => table.rows)),
  ...(shortening?.distilled ?? []),
];

/**
 * How much `load` keeps, how much of that is still to come, and, as a sentence, why it could not be kept.
 * @param {Manifest} manifest
 * @param {Parts} parts
 * @param {number} [outdated] The bytes of an earlier upload, which `load` would drop first.
 */
export async function surveyStorage(manifest, parts, outdated = 0) {
  const tokenizers = manifest.encoders.flatMap((encoder) => encoder.tokenizer);
  const listed = [...weightParts(eagerNetworks(manifest)), ...tokenizers, ...scheduleParts(manifest)];
  const all = Array.from(new Map(listed.map((part) => [part.sha256, part])).values());
  const amounts = { download: bytesOf(await parts.missing(all)), storage: bytesOf(all) };
  if (parts.cache === undefined) return { ...amounts, shortage: "This page cannot use the browser's storage." };
  const estimate = await globalThis.navigator?.storage?.estimate?.().catch(() => undefined);
  const free = Math.max(0, (estimate?.quota ?? Infinity) - (estimate?.usage ?? 0) + outdated);
  const shortage = `This browser's storage has ${inWords(free)} free, and ${inWords(amounts.download)} is needed.`;
  return { ...amounts, shortage: free < amounts.download ? shortage : null };
}
