// Chooses a variant for each kind of work: the fastest that gives the plain kernel's results on this device.

/** @import { Tuning } from "../latentsmith.js" */
/** @import { Kernels } from "./kernels.js" */
/** @import { Launch, Assignment } from "./launches.js" */
/** @import { Dispatch, Program, Shader } from "./types.js" */

import { hasCode, LatentsmithError } from "./errors.js";
import { differenceOf, Matcher } from "./matching.js";
import { sum } from "./numbers.js";
import { bindingsOf, named } from "./shaders.js";
import { race } from "./timing.js";

/**
 * @typedef {object} Workplace What a trial needs of a session.
 * @property {GPUBuffer[]} slots
 * @property {(assignments: Assignment[]) => Promise<Launch[]>} bind
 * @property {(dispatch: Dispatch) => Promise<unknown>} bring Puts its weights on the GPU.
 * @property {AbortSignal} [signal]
 *
 * @typedef {{ kind: string, kernel: string, speed: number, passedOver: Record<string, string> }} Verdict
 * @typedef {{ variant: number, pipeline: GPUComputePipeline, speed?: number }} Choice
 */

// A kind with less of its stage's load, or less in all, would not repay the compiling of its variants.
const MIN_SHARE = 0.01;
const MIN_COST = 1e8;
// Of an output's peak. Sums in another order leave about 1e-6, and rounding to float16 about 5e-4.
const TOLERANCE = { float32: 1e-4, float16: 4e-3 };
// A variant may crash a driver, at every visit. One loss of the device may have had another cause.
const LOSSES = "devices lost in tuning";
const MAX_LOSSES = 2;

export class Tuner {
  /** @type {Map<string, Verdict>} Those in use. */
  #verdicts = new Map();
  /** @type {Matcher | undefined} */
  #matcher;
  /** @type {Tuning["passedOver"]} Those that `compiles` found. */
  #refused = [];

  /** @param {Kernels} kernels */
  constructor(kernels) {
    this.kernels = kernels;
  }

  /**
   * A choice for each of the program's shaders. Only one shader of a kind is compiled in every variant.
   * @param {Program} program
   * @param {Workplace} workplace
   * @returns {Promise<Choice[]>}
   */
  async choose({ shaders, dispatches }, workplace) {
    const { kernels } = this;
    const keys = shaders.map((shader) => `${shader.kind}: ${kernels.offered(shader).map((at) => shader.variants[at])}`);
    const loadOf = (/** @type {Dispatch[]} */ some) =>
      sum(some.map(({ cost, groups }) => kernels.gpu.pace.loadOf(cost, groups[0])));
    const least = Math.max(MIN_COST, MIN_SHARE * loadOf(dispatches));
    const untried = [];
    for (const key of new Set(keys)) {
      const own = dispatches.filter((each) => keys[each.shader] === key).sort((a, b) => b.cost - a.cost);
      const known = /** @type {Verdict | undefined} */ (kernels.store.recall(key));
      if (known) this.#verdicts.set(key, known);
      if (known || loadOf(own) < least) continue;
      const shader = shaders[own[0].shader];
      if (kernels.offered(shader).length > 1) untried.push({ key, shader, dispatch: own[0] });
    }
    const losses = Number(kernels.store.recall(LOSSES) ?? 0);
    const offered = (/** @type {Shader} */ shader) => (losses < MAX_LOSSES ? kernels.offered(shader) : [0]);
    try {
      // All at once, and before any trial, which compiling would disturb.
      await Promise.allSettled(
        untried.flatMap(({ shader }) => offered(shader).map((at) => kernels.pipeline(shader, at))),
      );
      for (const { key, shader, dispatch } of untried) {
        this.#verdicts.set(key, await this.#tune(shader, offered(shader), dispatch, workplace));
        kernels.store.remember(key, this.#verdicts.get(key));
      }
    } catch (error) {
      if (hasCode(error, "device-lost")) kernels.store.remember(LOSSES, losses + 1);
      throw error;
    }
    return Promise.all(shaders.map((shader, place) => this.#apply(shader, this.#verdicts.get(keys[place]))));
  }

  /**
   * @param {Shader} shader
   * @param {number} variant
   */
  async compiles(shader, variant) {
    try {
      return Boolean(await this.kernels.pipeline(shader, variant));
    } catch (error) {
      const reason = await this.#reasonOf(error);
      this.#refused.push({ kind: shader.kind, kernel: shader.variants[variant], reason });
      return false;
    }
  }

  /** @returns {Pick<Tuning, "chosen" | "passedOver">} */
  report() {
    const verdicts = [...this.#verdicts.values()];
    return {
      chosen: verdicts.map(({ kind, kernel, speed }) => ({
        kind,
        kernel,
        gflops: Number((speed / 1e6).toPrecision(3)),
      })),
      passedOver: verdicts
        .flatMap(({ kind, passedOver }) =>
          Object.entries(passedOver).map(([kernel, reason]) => ({ kind, kernel, reason })),
        )
        .concat(this.#refused),
    };
  }

  /**
   * @param {Shader} shader
   * @param {Verdict} [verdict]
   * @returns {Promise<Choice>}
   */
  async #apply(shader, verdict) {
    const variant = verdict ? shader.variants.indexOf(verdict.kernel) : 0;
    try {
      return { variant, pipeline: await this.kernels.pipeline(shader, variant), speed: verdict?.speed };
    } catch (error) {
      if (!verdict || variant === 0) throw error;
      verdict.passedOver[verdict.kernel] = `With some fused work. ${await this.#reasonOf(error)}`;
      return this.#apply(shader);
    }
  }

  /**
   * @param {Shader} shader
   * @param {number[]} variants Those to try.
   * @param {Dispatch} dispatch The costliest of its kind.
   * @param {Workplace} workplace
   * @returns {Promise<Verdict>}
   */
  async #tune(shader, variants, dispatch, { slots, bind, bring, signal }) {
    const { kernels } = this;
    const { gpu } = kernels;
    /** @type {Verdict["passedOver"]} */
    const passedOver = {};
    /** @type {Launch[][]} */
    const entrants = [];
    for (const variant of kernels.offered(shader)) {
      if (!variants.includes(variant)) {
        passedOver[shader.variants[variant]] = "The device was lost twice while variants were tried.";
        continue;
      }
      try {
        entrants.push(await bind([{ dispatch, variant, pipeline: await kernels.pipeline(shader, variant) }]));
      } catch (error) {
        if (variant === 0) throw error;
        passedOver[shader.variants[variant]] = await this.#reasonOf(error);
      }
    }

    this.#matcher ??= new Matcher(gpu);
    const matcher = this.#matcher;
    const bindings = bindingsOf(shader.code).map((each, place) => ({ ...each, slot: slots[dispatch.bindings[place]] }));
    const [output] = bindings.splice(-1);
    await bring(dispatch);
    // A slot may be bound twice, and then it keeps the noise of an operand, which comes first.
    for (const binding of bindings.toReversed()) if (binding.slot) await matcher.fill(binding.slot, binding);

    const firsts = entrants.map(([first]) => first);
    const speeds = await race(gpu, firsts, signal);
    const results = entrants.map((launches, place) => {
      const [{ variant }, speed] = [launches[0], speeds[place]];
      const paced = launches.map((launch) => ({ ...launch, speed }));
      const sketch = () => matcher.sketch(paced, output.slot, output.isHalf, signal);
      return { variant, kernel: shader.variants[variant], speed, sketch };
    });
    const [plain] = results;
    const faster = results.filter(({ speed }) => speed > plain.speed).sort((a, b) => b.speed - a.speed);
    let wanted;
    for (const { variant, kernel, speed, sketch } of faster) {
      wanted ??= await plain.sketch();
      const isHalf = named(kernels.text(shader, variant), "enable").includes("f16");
      const fault = faultOf(wanted, await sketch(), isHalf ? TOLERANCE.float16 : TOLERANCE.float32);
      if (!fault) return { kind: shader.kind, kernel, speed, passedOver };
      passedOver[kernel] = fault;
    }
    return { kind: shader.kind, kernel: plain.kernel, speed: plain.speed, passedOver };
  }

  /** @param {unknown} error It is thrown again unless it is the kernel's fault, and the device is still sound. */
  async #reasonOf(error) {
    if (!(error instanceof LatentsmithError && error.code === "gpu")) throw error;
    await this.kernels.gpu.settled();
    return error.message;
  }
}

/**
 * @param {Float32Array} wanted
 * @param {Float32Array} found
 * @param {number} tolerance
 */
function faultOf(wanted, found, tolerance) {
  if (differenceOf(wanted, wanted) !== 0) return "The plain kernel gave nothing to compare it with.";
  const difference = differenceOf(wanted, found);
  if (!Number.isFinite(difference)) return "Its results are not finite.";
  const fault = `Its results differ from the plain kernel's by ${difference.toPrecision(2)}, where ${tolerance} passes.`;
  return difference <= tolerance ? null : fault;
}
