// The device, with WebGPU's default limits and what features it has. Its faults become errors that can be acted on.

/** @import { MatrixConfig } from "./shaders.js" */

import { LatentsmithError } from "./errors.js";
import { inWords, sum } from "./numbers.js";
import { Pace } from "./pacing.js";
import { FEATURES } from "./shaders.js";

/** @typedef {import("./launches.js").Launch} Launch */

const NUDGE_MILLISECONDS = 2;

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
  #waits = 0;
  #nudging = 0;

  /**
   * @param {GPUDevice} device
   * @param {GPUAdapter} adapter
   */
  constructor(device, adapter) {
    /** @type {GPUAdapterInfo & { subgroupMatrixConfigs?: MatrixConfig[] }} */
    const info = adapter.info;
    this.device = device;
    this.adapter = described(adapter);
    this.matrices = Array.from(info.subgroupMatrixConfigs ?? []);
    // Firefox names no GPU, so there only the limits and features tell one from another.
    const { vendor, architecture, device: model, description } = info;
    const limits = [];
    for (const name in adapter.limits) limits.push(adapter.limits[/** @type {"maxBufferSize"} */ (name)]);
    /** What a kernel's speed and soundness depend on, as far as a browser tells. */
    this.identity = [
      navigator.userAgent,
      vendor,
      architecture,
      model,
      description,
      limits,
      [...device.features].sort(),
    ];
    this.pace = new Pace(this.adapter.isEmulated);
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
    return new Gpu(device, adapter);
  }

  dispose() {
    this.#fault ??= new LatentsmithError("input", "This model was disposed of. Load it again.");
    this.device.destroy();
  }

  /** Resolves when all that was submitted is done, unless the device has failed. */
  async settled() {
    await this.#waitFor(this.device.queue.onSubmittedWorkDone());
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
    this.device.popErrorScope().catch(() => {}); // The pipeline's failure tells of it.
    try {
      return await this.device.createComputePipelineAsync({ layout: "auto", compute: { module }, label });
    } catch (cause) {
      const mistake = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
      const [reason] = (mistake ?? /** @type {Error} */ (cause)).message.trim().split("\n");
      throw this.#fault ?? new LatentsmithError("gpu", `The kernel ${label} does not compile: ${reason}`, { cause });
    }
  }

  /**
   * Does something that the device may refuse, and leaves the device usable if it does.
   * @template T
   * @param {() => T} action
   */
  async attempt(action) {
    this.device.pushErrorScope("validation");
    const result = action();
    const error = await this.device.popErrorScope().catch(() => this.#lost());
    if (error) throw explain(error, "to run the model");
    return result;
  }

  /**
   * Runs launches in short submissions. Each is queued while the one before it runs, so the GPU is never idle.
   * @param {Launch[]} launches
   * @param {AbortSignal} [signal]
   */
  async run(launches, signal) {
    let running = Promise.resolve(performance.now());
    for (const submission of this.pace.submissions(launches)) {
      signal?.throwIfAborted();
      const [{ job, first, skipped }] = submission;
      const startAt = (/** @type {number} */ group) =>
        this.device.queue.writeBuffer(job.buffer, job.offset, Uint32Array.of(group));
      if (skipped) startAt(first + skipped);
      this.submit(submission);
      if (skipped) startAt(first);
      const before = running;
      running = Promise.all([before, this.settled()]).then(([start]) => {
        const end = performance.now();
        this.pace.measured(sum(submission.map((launch) => launch.cost)), end - start);
        return end;
      });
      running.catch(() => {}); // If an earlier submission fails, this one is never awaited.
      await before;
    }
    await running;
    signal?.throwIfAborted();
  }

  /** @param {Pick<Launch, "pipeline" | "bindings" | "groups">[]} launches */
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
      await this.#waitFor(staging.mapAsync(GPUMapMode.READ));
      if (this.#fault) throw this.#fault;
      return new Float32Array(staging.getMappedRange().slice(0));
    } finally {
      staging.destroy();
    }
  }

  /**
   * Firefox looks for finished work every 100 ms, and whenever anything is submitted. So we submit empty lists.
   * @param {Promise<unknown>} answer
   */
  async #waitFor(answer) {
    if (!this.#waits++) this.#nudging = setInterval(() => this.device.queue.submit([]), NUDGE_MILLISECONDS);
    try {
      await answer.catch(() => this.#lost());
    } finally {
      if (!--this.#waits) clearInterval(this.#nudging);
    }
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
