// A program with its scratch memory. It holds that only while it is open, so the stages take turns with the GPU.

/** @import { Tensors, Variant } from "../latentsmith.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Kernels } from "./kernels.js" */
/** @import { Launch } from "./launches.js" */
/** @import { Workplace } from "./tuner.js" */
/** @import { Program } from "./types.js" */
/** @import { Weights } from "./weights.js" */

import { requireInput } from "./errors.js";
import { LaunchPlan } from "./launches.js";
import { sizeOf } from "./numbers.js";
import { timeOf } from "./timing.js";
import { lookUp } from "./weights.js";

/** @typedef {Record<string, ArrayLike<number> | number | GPUBuffer>} Inputs */
/** @typedef {{ signal?: AbortSignal, variant?: Variant }} Opening */

/** @type {WeakMap<Program, Map<Variant | undefined, LaunchPlan>>} A stage is opened for each image, and planned once. */
const plans = new WeakMap();

export class Session {
  /** @type {GPUBuffer[]} */
  #owned = [];
  /** @type {GPUBuffer[]} */
  #slots = [];
  /** @type {Launch[]} */
  #launches = [];
  /** @type {Record<string, string>} The kernel in use, for each kind that has several. */
  variants = {};

  /**
   * @param {string} name
   * @param {Kernels} kernels
   * @param {Program} program
   * @param {Weights} weights
   */
  constructor(name, kernels, program, weights) {
    this.name = name;
    /** @type {Gpu} */
    this.gpu = kernels.gpu;
    this.kernels = kernels;
    this.program = program;
    this.weights = weights;
  }

  /** @param {Opening} options */
  async open({ signal, variant = this.kernels.forced } = {}) {
    const { program } = this;
    this.kernels.require(variant);
    signal?.throwIfAborted();
    if (variant !== this.kernels.forced) this.gpu.pace.restart();
    this.#slots = await this.allocate(program.slots);
    const known = plans.get(program) ?? new Map();
    /** @type {LaunchPlan} */
    const plan = known.get(variant) ?? (await this.#plan(variant, signal));
    plans.set(program, known.set(variant, plan));
    this.#launches = await this.#bind(plan);
    for (const run of plan.runs) {
      const { kind, variants } = program.shaders[run.dispatch.shader];
      if (variants.length > 1) this.variants[kind] = variants[run.variant];
    }
  }

  close() {
    for (const buffer of this.#owned.splice(0)) buffer.destroy();
  }

  /**
   * Buffers that last until the session is closed.
   * @param {number[]} sizes
   * @param {number} [usage]
   */
  async allocate(sizes, usage) {
    const buffers = await this.gpu.allocate(sizes, `the work of ${this.name}`, usage);
    this.#owned.push(...buffers);
    return buffers;
  }

  /**
   * Every input must be given each time, since a run reuses their memory.
   * @param {Inputs} inputs
   * @param {AbortSignal} [signal]
   */
  async run(inputs, signal) {
    for (const [name, { slot, shape, ids }] of Object.entries(this.program.inputs)) {
      const given = inputs[ids ?? name];
      requireInput(given !== undefined, `${this.name} needs the input "${ids ?? name}".`);
      if (given instanceof GPUBuffer) {
        this.gpu.copy(given, this.#slots[slot], sizeOf(shape));
        continue;
      }
      const numbers = typeof given === "number" ? [given] : given;
      const values = ids ? await lookUp(this.weights.table, numbers, shape[shape.length - 1]) : numbers;
      const fault = `${this.name} takes "${name}" as ${shape.join(" × ")} numbers, but was given ${values?.length}.`;
      requireInput(values?.length === sizeOf(shape), fault);
      this.gpu.device.queue.writeBuffer(this.#slots[slot], 0, new Float32Array(values));
    }
    await this.weights.run(this.#launches, signal);
  }

  /**
   * The milliseconds of one run, once it is warm, on whatever the scratch memory holds.
   * @param {AbortSignal} [signal]
   */
  time(signal) {
    return timeOf(this.gpu, (repeats) => this.weights.run(Array(repeats).fill(this.#launches).flat(), signal));
  }

  /**
   * Copies an output, without it leaving the GPU.
   * @param {string} name
   * @param {GPUBuffer} target
   */
  keep(name, target) {
    const { slot, shape } = this.program.outputs[name];
    this.gpu.copy(this.#slots[slot], target, sizeOf(shape));
  }

  /** @param {string} name */
  read(name) {
    const { slot, shape } = this.program.outputs[name];
    return this.gpu.read(this.#slots[slot], sizeOf(shape));
  }

  async readAll() {
    /** @type {Tensors} */
    const outputs = {};
    for (const name of Object.keys(this.program.outputs)) outputs[name] = await this.read(name);
    return outputs;
  }

  /**
   * @param {Variant} [forced]
   * @param {AbortSignal} [signal]
   */
  async #plan(forced, signal) {
    const { kernels, program } = this;
    /** @type {Workplace} */
    const workplace = {
      slots: this.#slots,
      bind: (assignments) => this.#bind(new LaunchPlan(assignments)),
      bring: (dispatch) => this.weights.bring(dispatch, signal),
      signal,
    };
    const choices = await (forced ? kernels.force(program.shaders, forced) : kernels.tuner.choose(program, workplace));
    return new LaunchPlan(program.dispatches.map((dispatch) => ({ dispatch, ...choices[dispatch.shader] })));
  }

  /** @param {LaunchPlan} plan */
  async #bind(plan) {
    const [uniform] = await this.allocate([plan.jobs.byteLength], GPUBufferUsage.UNIFORM);
    return this.gpu.attempt(() => plan.bind(this.gpu.device, uniform, [...this.#slots, ...this.weights.banks]));
  }
}
