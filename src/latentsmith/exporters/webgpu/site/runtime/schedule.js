// The steps of a sampler, from the tables that the export has.

/** @import { GenerateOptions } from "../latentsmith.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Part, Size } from "./types.js" */

import { requireInput } from "./errors.js";
import { sum } from "./numbers.js";

/** @typedef {Record<string, number>} Row One step's numbers, by the names of the manifest's `columns`, in order. */

/**
 * @param {Pick<Pipeline, "manifest" | "parts">} pipeline
 * @param {Size} size
 * @param {Pick<GenerateOptions, "steps" | "sampler" | "strength" | "signal">} options With a strength, only the steps
 *   that it leaves.
 * @returns {Promise<Row[]>}
 */
export async function readSchedule({ manifest, parts }, size, options) {
  const { defaults, columns, shortening } = manifest;
  const { steps = defaults.steps, sampler = defaults.sampler, strength, signal } = options;
  const known = Object.keys(size.schedules);
  const table = known.includes(sampler) && size.schedules[sampler];
  requireInput(table, `There is no sampler "${sampler}". Use one of ${known.join(", ")}.`);
  const most = table.lengths.length;
  requireInput(
    Number.isInteger(steps) && steps >= 1 && steps <= most,
    `${sampler} takes 1 to ${most} steps, not ${steps}.`,
  );
  const read = async (/** @type {Part[]} */ rows, first = 0, count = Infinity) => {
    const values = new Float32Array(await parts.join(rows, signal));
    return Array.from({ length: Math.min(count, values.length / columns.length) }, (_, step) =>
      Object.fromEntries(columns.map((name, column) => [name, values[(first + step) * columns.length + column]])),
    );
  };
  const rows = await read(table.rows, sum(table.lengths.slice(0, steps - 1)), table.lengths[steps - 1]);
  if (strength === undefined) return rows;
  requireInput(
    typeof strength === "number" && strength > 0 && strength <= 1,
    `The strength must be more than 0 and at most 1, not ${strength}.`,
  );
  if (sampler === "lcm" && shortening?.distilled) return closer(await read(shortening.distilled), steps, strength);
  const skipped = shortening?.roundsUp ? Math.trunc(steps - steps * strength) : steps - Math.trunc(steps * strength);
  const [first, ...rest] = rows.slice(skipped);
  requireInput(first, `A strength of ${strength} leaves none of the ${steps} steps. Raise it, or the steps.`);
  return [{ ...first, ofEstimate: first.ofEstimate + first.ofPrevious, ofPrevious: 0 }, ...rest]; // It has no history.
}

/**
 * A consistency model takes all of its steps at any strength, spread over the least noisy that it was distilled on.
 * @param {Row[]} distilled
 * @param {number} steps
 * @param {number} strength
 */
function closer(distilled, steps, strength) {
  const count = Math.trunc(distilled.length * strength);
  requireInput(steps <= count, `A strength of ${strength} has room for ${count} steps. Raise it, or take fewer.`);
  const places = Array.from({ length: steps }, (_, step) => Math.floor(step * (count / steps)) - count);
  const levels = [...distilled, { alpha: 1, sigma: 0 }];
  return places.map((place, step) => {
    // Each step jumps to the clean latents, and then adds the noise of the level that follows it.
    const [row, replaced, next] = [place, place + 1, places[step + 1] ?? 0].map((at) => levels[distilled.length + at]);
    const scale = next.alpha / replaced.alpha;
    return { ...row, ofLatents: scale * row.ofLatents, ofEstimate: scale * row.ofEstimate, ofNoise: next.sigma };
  });
}
