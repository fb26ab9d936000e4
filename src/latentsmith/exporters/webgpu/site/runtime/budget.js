// How much memory a device can spare, and how much a model needs. Amounts are bytes, the GPU's and the page's together.

/** @import { Memory } from "../latentsmith.js" */
/** @import { Manifest, Program, Size, Stage } from "./types.js" */

import { bytesOf } from "./download.js";
import { requireInput } from "./errors.js";
import { stagesOf } from "./manifest.js";
import { sum } from "./numbers.js";
import { placeBanks } from "./streaming.js";

const LOW_BYTES = 1.2e9; // WebKit ends a page on an iPhone at about 1.5 GB, with no error.
const SHARE_OF_DEVICE = 0.3;
const SMALL_GIBIBYTES = 4; // Of a computer's memory.
const PAGE_BYTES = 450e6; // The browser's share and the parts in flight, 0.4 GB in Chromium, and some for shaders.
const MARGIN_BYTES = 200e6; // For a driver that takes more than that. Filling it with weights would save only time.
const TOKENIZER_GROWTH = 10; // From its JSON to its maps.
const PIXEL_BYTES = 48; // An image's floats as they are read back, and its bytes on a canvas.

/** What this device can probably spare. Browsers tell little, and Safari and Firefox tell nothing. */
export function deviceBudget() {
  /** @type {{ userAgent?: string, maxTouchPoints?: number, deviceMemory?: number }} */
  const { userAgent = "", maxTouchPoints = 0, deviceMemory } = globalThis.navigator ?? {};
  // Tablets claim to be computers: an iPad a Mac, and an Android one Linux.
  const isHandheld =
    /Android|iPhone|iPad|Mobile/.test(userAgent) ||
    (/Macintosh/.test(userAgent) && maxTouchPoints > 1) ||
    (/Linux/.test(userAgent) && globalThis.matchMedia?.("(pointer: coarse)").matches);
  if (!deviceMemory) return isHandheld ? LOW_BYTES : Infinity;
  return isHandheld || deviceMemory <= SMALL_GIBIBYTES ? SHARE_OF_DEVICE * deviceMemory * 2 ** 30 : Infinity;
}

/** @param {Memory} memory */
export function budgetOf(memory = "auto") {
  if (memory === "auto") return deviceBudget();
  const bytes = memory === "low" ? LOW_BYTES : memory === "high" ? Infinity : memory;
  const fault = `The memory is "auto", "low", "high" or a number of bytes, not ${memory}.`;
  requireInput(typeof bytes === "number" && bytes >= 0, fault);
  return bytes;
}

/**
 * The stages that an image of one size goes through, unless it is given more than the model asks for.
 * @param {Manifest} manifest
 * @param {Size} size
 */
export const usualStages = ({ encoders, isEdit }, { denoiser, withReferences, imageEncoder, decoder }) => [
  ...encoders,
  ...(isEdit && withReferences?.length && imageEncoder ? [imageEncoder, withReferences[0]] : [denoiser]),
  decoder,
];

/** What an export needs. */
export class Needs {
  /**
   * @param {Manifest} manifest
   * @param {Record<string, Program>} programs
   */
  constructor(manifest, programs) {
    this.manifest = manifest;
    this.programs = programs;
    const all = stagesOf(manifest);
    /** The stages of the low-memory mode: none that takes both passes of guidance at once. */
    this.lean = all.filter((stage) => !all.some(({ pair }) => pair === stage));
    const tokenizers = bytesOf(manifest.encoders.flatMap((encoder) => encoder.tokenizer));
    const pixels = Math.max(...manifest.sizes.map(({ width, height }) => width * height));
    this.page = PAGE_BYTES + TOKENIZER_GROWTH * tokenizers + PIXEL_BYTES * pixels;
  }

  /**
   * With all of the weights on the GPU.
   * @param {boolean} canKeep Token tables that are not in cache storage are in the page.
   */
  whole(canKeep, stages = stagesOf(this.manifest)) {
    const held = Object.values(this.manifest.networks).flatMap(({ banks, table }) => [...banks, canKeep ? [] : table]);
    return this.page + bytesOf(held.flat()) + Math.max(...stages.map((stage) => this.#scratch(stage)));
  }

  /**
   * With one stage's weights, or as many of them as the budget allows. It is over the budget if that is too small.
   * @param {Stage} stage
   * @param {number} budget
   */
  streamed(stage, budget) {
    const fixed = this.page + this.#scratch(stage);
    const room = budget - fixed - MARGIN_BYTES;
    const placement = placeBanks(this.manifest.networks[stage.network], this.programs[stage.name], room);
    return { ...placement, peak: fixed + sum(placement.sizes) };
  }

  /** @param {Stage} stage */
  #scratch(stage) {
    return sum(this.programs[stage.name].slots);
  }
}
