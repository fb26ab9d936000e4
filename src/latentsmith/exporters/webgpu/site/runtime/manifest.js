/** @import { Info } from "../latentsmith.js" */
/** @import { Manifest, Size } from "./types.js" */

import { fetchJson } from "./download.js";
import { LatentsmithError } from "./errors.js";
import { sum } from "./numbers.js";

const FORMAT = 1;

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
  if (manifest?.format === FORMAT) return manifest;
  const found = manifest?.format > FORMAT ? `has the newer format ${manifest.format}` : "is not a latentsmith export";
  throw new LatentsmithError("format", `${folder} ${found}. Load an export with its own latentsmith.js.`);
}

/** @param {Size} size */
export const nameOf = (size) => `${size.width}x${size.height}`;

/**
 * @param {Manifest} manifest
 * @returns {Info}
 */
export function infoOf(manifest) {
  const parts = Object.values(manifest.networks).flatMap((network) => [...network.banks.flat(), ...network.table]);
  const schedules = Object.entries(manifest.sizes[0].schedules);
  return {
    name: manifest.base,
    family: manifest.family,
    bits: manifest.bits,
    bytes: sum(parts.map((part) => part.bytes)),
    sizes: manifest.sizes.map(nameOf),
    samplers: Object.fromEntries(schedules.map(([name, table]) => [name, table.lengths.length])),
    defaults: manifest.defaults,
    takesGuidance: manifest.guided !== "never",
    takesNegative: manifest.guided === "against negative",
  };
}
