// Joins WGSL files into pipelines, and finds which variant of a heavy kernel is the faster on this device.

/** @import { Variant } from "../latentsmith.js" */
/** @import { Gpu, Launch } from "./gpu.js" */
/** @import { Shader } from "./types.js" */

import { fetchText } from "./download.js";
import { requireInput } from "./errors.js";
import { join, lacking } from "./shaders.js";

// A trial grows until it outlasts the timer's noise, or until a GPU has repeated it this often in no time.
const TRIAL_MILLISECONDS = 20;
const MAX_REPEATS = 256;
const FIRST_GROUPS = 32;
const ROUNDS = 3; // The best counts, since other work can only slow a trial, and the winner is kept.

/** @param {Variant} [variant] */
export const requireVariant = (variant) =>
  requireInput(variant === undefined || typeof variant === "string", 'The variant is a name, such as "register".');

/** @param {string} file "product-register" is the variant "register". */
const variantOf = (file) => file.slice(file.indexOf("-") + 1);

export class Kernels {
  /** @type {Map<string, string>} */
  #sources = new Map();
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** @type {Map<string, string>} */
  #winners = new Map();
  /** The variants that this export has, and this device can run. */
  variants = new Set(["register", "workgroup"]);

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
    await Promise.all(
      Array.from(names)
        .filter((name) => !this.#sources.has(name))
        .map(fetchOne),
    );
    for (const shader of shaders.filter(({ variants }) => variants.length > 1)) {
      for (const variant of this.offered(shader)) this.variants.add(variantOf(shader.variants[variant]));
    }
    this.require(this.forced);
  }

  /** @param {string} [variant] */
  require(variant) {
    const fault = `The variant is one of ${[...this.variants].join(", ")} on this device, and not ${variant}.`;
    requireInput(variant === undefined || this.variants.has(variant), fault);
  }

  /**
   * The places of the variants whose features the device has. The plain one is first.
   * @param {Shader} shader
   */
  offered(shader) {
    const canRun = (/** @type {number} */ variant) => !lacking(this.#texts(shader, variant), this.gpu.device).length;
    return [...shader.variants.keys()].filter((variant) => variant === 0 || canRun(variant));
  }

  /**
   * @param {Shader} shader
   * @param {number} variant
   */
  #texts({ code, libraries, variants }, variant) {
    return [code, ...[...libraries, variants[variant]].map((name) => this.#sources.get(name) ?? "")];
  }

  /**
   * @param {Shader} shader
   * @param {number} variant
   */
  pipeline(shader, variant) {
    const files = [...shader.libraries, shader.variants[variant]];
    const key = `${files}\n${shader.code}`;
    const pipeline =
      this.#pipelines.get(key) ?? this.gpu.compile(join(this.#texts(shader, variant)), shader.variants[variant]);
    this.#pipelines.set(key, pipeline);
    return pipeline;
  }

  /**
   * The variant to use.
   * @param {Shader} shader
   * @param {(variants: number[]) => Promise<Launch[]>} trials Gives the same work in each variant, if they must be timed.
   * @param {Variant} [forced]
   */
  async choose(shader, trials, forced = this.forced) {
    if (shader.variants.length === 1) return 0;
    const offered = this.offered(shader);
    if (forced || offered.length === 1) return offered.find((each) => variantOf(shader.variants[each]) === forced) ?? 0;
    const key = `latentsmith: fastest ${shader.kind} on ${this.gpu.adapter.name}`;
    const known = shader.variants.indexOf(this.#winners.get(key) ?? recall(key));
    if (offered.includes(known)) return known;
    const launches = await trials(offered);
    const share = Math.min(1, FIRST_GROUPS / Math.min(...launches.map((launch) => launch.groups)));
    const speeds = launches.map(() => 0);
    for (let round = 0; round < ROUNDS; round++) {
      for (const [variant, launch] of launches.entries()) {
        speeds[variant] = Math.max(speeds[variant], await this.#speed(launch, share));
      }
    }
    const winner = offered[speeds.indexOf(Math.max(...speeds))];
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
