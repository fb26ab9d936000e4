// The device, with WebGPU's default limits and what features it has. Its faults become errors that can be acted on.

import { LatentsmithError } from "./errors.js";
import { inWords, sum } from "./numbers.js";
import { FEATURES } from "./shaders.js";

/** @typedef {{ pipeline: GPUComputePipeline, bindings: GPUBindGroup, groups: number, cost: number }} Launch */

// The system resets a GPU that is busy for seconds, and a page stutters long before that.
const SUBMISSION_MILLISECONDS = 100;

async function requestAdapter() {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter;
  const advice =
    globalThis.isSecureContext === false
      ? "It is given only to pages on HTTPS or localhost."
      : "Try a current Chrome, Edge, Safari or Firefox, with hardware acceleration turned on.";
  throw new LatentsmithError("no-webgpu", `WebGPU is not available in this browser. ${advice}`);
}

export const describeAdapter = async () => described(await requestAdapter());

/** @param {GPUAdapter} adapter */
function described(adapter) {
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = description || `${vendor} ${architecture}`.trim() || "an unnamed GPU";
  return { name, isEmulated: isFallbackAdapter || /swiftshader|llvmpipe|warp/i.test(name) };
}

export class Gpu {
  /** @type {LatentsmithError | undefined} */
  #fault;
  /** Operations in a submission. It follows the speed that is measured. */
  #budget = 1e9;

  /**
   * @param {GPUDevice} device
   * @param {{ name: string, isEmulated: boolean }} adapter
   */
  constructor(device, adapter) {
    this.device = device;
    this.adapter = adapter;
    device.lost.then(({ message }) => {
      const advice = "It may have been reset, or run out of memory. Close other programs, and load the model again.";
      this.#fault ??= new LatentsmithError("device-lost", `The GPU device was lost (${message.trim()}) ${advice}`);
    });
    device.addEventListener("uncapturederror", ({ error }) => {
      this.#fault ??= explain(error, "to run the model");
    });
  }

  static async open() {
    const adapter = await requestAdapter();
    const requiredFeatures = Object.values(FEATURES).filter((feature) => adapter.features.has(feature));
    const device = await adapter.requestDevice({ requiredFeatures }).catch((cause) => {
      throw new LatentsmithError("no-webgpu", `WebGPU is present, but gave no device: ${cause.message}`, { cause });
    });
    return new Gpu(device, described(adapter));
  }

  dispose() {
    this.#fault ??= new LatentsmithError("input", "This model was disposed of. Load it again.");
    this.device.destroy();
  }

  /** Resolves when all that was submitted is done, unless the device has failed. */
  async settled() {
    await this.device.queue.onSubmittedWorkDone().catch(() => this.#lost());
    if (this.#fault) throw this.#fault;
  }

  /**
   * All of the buffers, or none.
   * @param {number[]} sizes In bytes.
   * @param {string} purpose
   */
  async allocate(sizes, purpose, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
    this.device.pushErrorScope("out-of-memory");
    const buffers = sizes.map((size) => this.device.createBuffer({ size, usage: usage | GPUBufferUsage.COPY_DST }));
    const error = await this.device.popErrorScope().catch(() => this.#lost());
    if (!error) return buffers;
    for (const buffer of buffers) buffer.destroy();
    throw explain(error, `for ${purpose} (${inWords(sum(sizes))})`);
  }

  /**
   * @param {string} code
   * @param {string} label
   */
  async compile(code, label) {
    this.device.pushErrorScope("validation");
    const module = this.device.createShaderModule({ code, label });
    const refusal = this.device.popErrorScope().catch(() => null);
    try {
      return await this.device.createComputePipelineAsync({ layout: "auto", compute: { module }, label });
    } catch (cause) {
      const reason = ((await refusal) ?? /** @type {Error} */ (cause)).message.split("\n")[0];
      throw this.#fault ?? new LatentsmithError("gpu", `The kernel ${label} does not compile: ${reason}`, { cause });
    }
  }

  /**
   * Runs launches in short submissions. Each is queued while the one before it runs, so the GPU is never idle.
   * @param {Launch[]} launches
   * @param {AbortSignal} [signal]
   */
  async run(launches, signal) {
    // A launch of few workgroups leaves most of a real GPU idle, and takes as long as one that fills it.
    const full = this.adapter.isEmulated ? 1 : 256;
    const costs = launches.map(({ cost, groups }) => cost * Math.max(1, full / groups));
    let running = Promise.resolve(performance.now());
    for (let next = 0; next < launches.length; ) {
      signal?.throwIfAborted();
      const first = next;
      let cost = costs[next++];
      while (next < launches.length && cost + costs[next] <= this.#budget) cost += costs[next++];
      this.submit(launches.slice(first, next));
      const before = running;
      running = Promise.all([before, this.settled()]).then(([start]) => this.#measured(cost, start));
      running.catch(() => {}); // If an earlier submission fails, this one is never awaited.
      await before;
    }
    await running;
    signal?.throwIfAborted();
  }

  /** @param {Launch[]} launches */
  submit(launches) {
    const encoder = this.device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const { pipeline, bindings, groups } of launches) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bindings);
      pass.dispatchWorkgroups(groups);
    }
    pass.end();
    this.device.queue.submit([encoder.finish()]);
  }

  /**
   * @param {GPUBuffer} source
   * @param {GPUBuffer} target
   * @param {number} count Of floats.
   */
  copy(source, target, count) {
    const encoder = this.device.createCommandEncoder();
    encoder.copyBufferToBuffer(source, 0, target, 0, 4 * count);
    this.device.queue.submit([encoder.finish()]);
  }

  /**
   * @param {GPUBuffer} source
   * @param {number} count Of floats.
   */
  async read(source, count) {
    const [staging] = await this.allocate([4 * count], "a result", GPUBufferUsage.MAP_READ);
    try {
      this.copy(source, staging, count);
      await staging.mapAsync(GPUMapMode.READ).catch(() => this.#lost());
      if (this.#fault) throw this.#fault;
      return new Float32Array(staging.getMappedRange().slice(0));
    } finally {
      staging.destroy();
    }
  }

  /**
   * @param {number} cost
   * @param {number} start
   */
  #measured(cost, start) {
    const now = performance.now();
    const affordable = (cost * SUBMISSION_MILLISECONDS) / Math.max(now - start, 1);
    this.#budget = Math.min(Math.max(affordable, this.#budget / 2), 2 * this.#budget);
    return now;
  }

  /**
   * A call fails a moment before the device says why.
   * @returns {Promise<never>}
   */
  async #lost() {
    await Promise.race([this.device.lost, new Promise((resolve) => setTimeout(resolve, 500))]);
    throw this.#fault ?? new LatentsmithError("device-lost", "The GPU device was lost. Load the model again.");
  }
}

/**
 * @param {GPUError} error
 * @param {string} purpose
 */
function explain(error, purpose) {
  if (!(error instanceof GPUOutOfMemoryError)) {
    return new LatentsmithError("gpu", `The GPU refused the work: ${error.message.split("\n")[0]}`);
  }
  const advice = "Close other programs, or use a smaller size or an export with fewer bits.";
  return new LatentsmithError("out-of-memory", `There is not enough GPU memory ${purpose}. ${advice}`);
}
