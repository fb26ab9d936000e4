// What an export would need on this device, told before its weights are downloaded.

/** @import * as Api from "../latentsmith.js" */

import { budgetOf, deviceBudget, Needs, usualStages } from "./budget.js";
import { bytesOf, findCache, Parts } from "./download.js";
import { noStorage } from "./errors.js";
import { readCode, surveyStorage } from "./inventory.js";
import { folderUrl, nameOf, partsOf, readManifest } from "./manifest.js";
import { inWords } from "./numbers.js";
import { findSize } from "./pipeline.js";
import { weightParts } from "./weights.js";

const TOLERANCE = 1.25; // A device's budget leaves this much room below the point at which a page is ended.

/** @type {typeof Api.forecast} */
export async function forecast(url = "./", options = {}) {
  const { signal, cache: wantsCache = true } = options;
  const budget = budgetOf(options.memory);
  const folder = folderUrl(url);
  const manifest = await readManifest(folder, signal);
  const size = findSize(manifest, options.size);
  const cache = wantsCache ? await findCache(folder) : undefined;
  const parts = new Parts(folderUrl(options.weightsUrl ?? manifest.weightsUrl, folder), cache);
  const { programs, unkept } = await readCode(folder, manifest, cache, signal);
  const { download, storage, shortage } = await surveyStorage(
    manifest,
    parts,
    await parts.otherBytes(partsOf(manifest)),
  );
  const lazy = Object.fromEntries(Object.entries(manifest.networks).filter(([, network]) => network.lazy));
  const pictureDownload = bytesOf(await parts.missing(weightParts(lazy)));

  const needs = new Needs(manifest, programs);
  const isLowMemory = needs.whole(!shortage) > budget;
  const stages = usualStages(manifest, size);
  const memory = isLowMemory
    ? Math.max(...stages.map((stage) => needs.streamed(stage, budget).peak))
    : needs.whole(!shortage, stages);

  const limit = TOLERANCE * deviceBudget();
  const need = `At ${nameOf(size)} this model needs about ${inWords(memory)} of memory`;
  const faults = [];
  if (memory > limit) {
    const advice = isLowMemory ? "Use a smaller size if there is one, or a larger device." : "Use the low-memory mode.";
    faults.push(`${need}, and this device may close the page at about ${inWords(limit)}. ${advice}`);
  }
  if (isLowMemory && shortage) faults.push(noStorage(shortage).message);
  const excess = memory > budget && budget !== deviceBudget() ? `${need}, which is more than was asked for.` : null;
  const warning = faults.join(" ") || excess;
  return {
    download: download + unkept,
    pictureDownload,
    storage,
    canKeep: !shortage,
    memory,
    isLowMemory,
    fits: !faults.length,
    warning,
  };
}
