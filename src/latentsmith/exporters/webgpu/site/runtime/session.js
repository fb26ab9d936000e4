// A program with its scratch memory. It holds that only while it is open, so the stages take turns with the GPU.

/** @import { Tensors, Variant } from "../latentsmith.js" */
/** @import { Gpu, Launch } from "./gpu.js" */
/** @import { Kernels } from "./kernels.js" */
/** @import { Dispatch, Program } from "./types.js" */
/** @import { Weights } from "./weights.js" */

import { requireInput } from "./errors.js";
import { sizeOf } from "./numbers.js";
import { lookUp } from "./weights.js";

/** @typedef {Record<string, ArrayLike<number> | number | GPUBuffer>} Inputs */
/** @typedef {{ signal?: AbortSignal, variant?: Variant }} Opening */

const MAX_GROUPS = 65_535; // WebGPU's default limit.
const MAX_COST = 2 ** 34; // Operations in one dispatch: a sixth of a second on a phone.
const JOB_WORDS = 128; // Holds the largest `Job`, and is a multiple of the alignment that uniforms need.

export class Session {
  /** @type {GPUBuffer[]} */
  #owned = [];
  /** @type {GPUBuffer[]} */
  #slots = [];
  /** @type {Launch[]} */
  #launches = [];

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
  async open({ signal, variant: forced } = {}) {
    const { slots, shaders, dispatches } = this.program;
    this.kernels.require(forced);
    this.#slots = await this.allocate(slots);
    /** @type {Map<number, number>} */
    const variants = new Map();
    // So each kind of kernel is timed on its costliest dispatch.
    for (const dispatch of dispatches.toSorted((first, second) => second.cost - first.cost)) {
      if (variants.has(dispatch.shader)) continue;
      signal?.throwIfAborted();
      const shader = shaders[dispatch.shader];
      const trials = (/** @type {number[]} */ offered) =>
        this.#prepare(offered.map((variant) => runsOf(dispatch, variant)[0]));
      variants.set(dispatch.shader, await this.kernels.choose(shader, trials, forced));
    }
    this.#launches = await this.#prepare(dispatches.flatMap((each) => runsOf(each, variants.get(each.shader) ?? 0)));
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
    await this.gpu.run(this.#launches, signal);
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
   * @param {ReturnType<typeof runsOf>} runs
   * @returns {Promise<Launch[]>}
   */
  async #prepare(runs) {
    const { device } = this.gpu;
    const words = new Uint32Array(runs.length * JOB_WORDS);
    for (const [index, { dispatch, first }] of runs.entries())
      words.set(dispatch.job.with(0, first), index * JOB_WORDS);
    const [jobs] = await this.allocate([words.byteLength], GPUBufferUsage.UNIFORM);
    device.queue.writeBuffer(jobs, 0, words);
    const buffers = [...this.#slots, ...this.weights.banks];
    return Promise.all(
      runs.map(async ({ dispatch, variant, groups, cost }, index) => {
        const pipeline = await this.kernels.pipeline(this.program.shaders[dispatch.shader], variant);
        const job = { buffer: jobs, offset: 4 * index * JOB_WORDS, size: 4 * JOB_WORDS };
        const resources = [job, ...dispatch.bindings.map((number) => ({ buffer: buffers[number] }))];
        const entries = resources.map((resource, binding) => ({ binding, resource }));
        const bindings = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
        return { pipeline, bindings, groups, cost };
      }),
    );
  }
}

/**
 * A dispatch that is too wide or too long, as several runs of its workgroups.
 * @param {Dispatch} dispatch
 * @param {number} variant
 */
function runsOf(dispatch, variant) {
  const total = dispatch.groups[variant];
  const length = Math.ceil(total / Math.ceil(Math.max(total / MAX_GROUPS, dispatch.cost / MAX_COST)));
  return Array.from({ length: Math.ceil(total / length) }, (_, index) => {
    const groups = Math.min(length, total - index * length);
    return { dispatch, variant, first: index * length, groups, cost: (dispatch.cost * groups) / total };
  });
}
