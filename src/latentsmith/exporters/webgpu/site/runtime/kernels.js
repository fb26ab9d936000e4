// Joins WGSL files into pipelines, and finds which variant of a heavy kernel is the faster on this device.

/** @import { Variant } from "../latentsmith.js" */
/** @import { Gpu, Launch } from "./gpu.js" */
/** @import { Shader } from "./types.js" */

import { fetchText } from "./download.js";
import { requireInput } from "./errors.js";

// A trial grows until it outlasts the timer's noise, or until a GPU has repeated it this often in no time.
const TRIAL_MILLISECONDS = 20;
const MAX_REPEATS = 256;
const FIRST_GROUPS = 32;
const ROUNDS = 3; // The best counts, since other work can only slow a trial, and the winner is kept.

/** @param {Variant} [variant] */
export const requireVariant = (variant) =>
  requireInput([undefined, "register", "workgroup"].includes(variant), 'The variant is "register" or "workgroup".');

export class Kernels {
  /** @type {Map<string, string>} */
  #sources = new Map();
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** @type {Map<string, string>} */
  #winners = new Map();

  /**
   * @param {Gpu} gpu
   * @param {Variant} [forced]
   */
  constructor(gpu, forced) {
    this.gpu = gpu;
    this.forced = forced;
  }

  /**
   * @param {URL} folder
   * @param {Shader[]} shaders
   * @param {AbortSignal} [signal]
   */
  async fetch(folder, shaders, signal) {
    const names = new Set(shaders.flatMap((shader) => [...shader.libraries, ...shader.variants]));
    const fetchOne = async (/** @type {string} */ name) =>
      this.#sources.set(name, await fetchText(new URL(`kernels/${name}.wgsl`, folder), signal));
    await Promise.all(Array.from(names, fetchOne));
  }

  /**
   * @param {Shader} shader
   * @param {number} variant
   */
  pipeline(shader, variant) {
    const files = [...shader.libraries, shader.variants[variant]];
    const key = `${files}\n${shader.code}`;
    const pipeline =
      this.#pipelines.get(key) ??
      this.gpu.compile(
        [shader.code, ...files.map((name) => this.#sources.get(name))].join("\n"),
        files[files.length - 1],
      );
    this.#pipelines.set(key, pipeline);
    return pipeline;
  }

  /**
   * The variant to use.
   * @param {Shader} shader
   * @param {() => Promise<Launch[]>} trials Gives the same work in each variant, if they must be timed.
   * @param {Variant} [forced]
   */
  async choose(shader, trials, forced = this.forced) {
    if (shader.variants.length === 1) return 0;
    if (forced) return shader.variants.findIndex((name) => name.endsWith(`-${forced}`));
    const key = `latentsmith: fastest ${shader.kind} on ${this.gpu.adapter.name}`;
    const known = shader.variants.indexOf(this.#winners.get(key) ?? recall(key));
    if (known >= 0) return known;
    const launches = await trials();
    const share = Math.min(1, FIRST_GROUPS / Math.min(...launches.map((launch) => launch.groups)));
    const speeds = launches.map(() => 0);
    for (let round = 0; round < ROUNDS; round++) {
      for (const [variant, launch] of launches.entries()) {
        speeds[variant] = Math.max(speeds[variant], await this.#speed(launch, share));
      }
    }
    const winner = speeds.indexOf(Math.max(...speeds));
    this.#winners.set(key, shader.variants[winner]);
    remember(key, shader.variants[winner]);
    return winner;
  }

  /**
   * Operations in a millisecond.
   * @param {Launch} launch
   * @param {number} firstShare How much of it to try first.
   */
  async #speed(launch, firstShare) {
    this.gpu.submit([{ ...launch, groups: 1 }]); // Some drivers finish compiling only now.
    await this.gpu.settled();
    const asked = performance.now();
    await this.gpu.settled(); // Firefox answers on a timer, even with nothing to do, so trials must outlast that.
    const enough = Math.max(TRIAL_MILLISECONDS, 4 * (performance.now() - asked));
    for (let share = firstShare; ; share *= 4) {
      const groups = Math.ceil(launch.groups * Math.min(share, 1));
      const repeats = Math.ceil(share);
      const start = performance.now();
      this.gpu.submit(Array(repeats).fill({ ...launch, groups }));
      await this.gpu.settled();
      const elapsed = performance.now() - start;
      if (elapsed >= enough || repeats >= MAX_REPEATS) {
        return (launch.cost * repeats * groups) / launch.groups / elapsed;
      }
    }
  }
}

/** @param {string} key */
function recall(key) {
  try {
    return localStorage.getItem(key) ?? "";
  } catch {
    return ""; // Workers have no storage, and some windows forbid it.
  }
}

/**
 * @param {string} key
 * @param {string} value
 */
function remember(key, value) {
  try {
    localStorage.setItem(key, value);
  } catch {
    // The kernels will be timed again at the next visit.
  }
}
