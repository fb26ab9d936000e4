// Where a model's weights live: all on the GPU, or, in the low-memory mode, in cache storage until a stage needs them.

/** @import { LoadOptions } from "../latentsmith.js" */
/** @import { Needs } from "./budget.js" */
/** @import { Parts } from "./download.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Manifest, Stage } from "./types.js" */
/** @import { Weights } from "./weights.js" */

import { budgetOf, usualStages } from "./budget.js";
import { hasCode, noStorage } from "./errors.js";
import { eagerNetworks, surveyStorage } from "./inventory.js";
import { StreamedWeights } from "./streaming.js";
import { destroy, loadWeights, storeWeights } from "./weights.js";

export class Residence {
  isLowMemory = false;
  /** @type {Record<string, Weights>} Those that stay on the GPU. */
  weights = {};
  /** @type {Map<string, Promise<void>>} The downloads of lazy networks. */
  #arrivals = new Map();
  /** How many stages are open. */
  #users = 0;

  /**
   * @param {Gpu} gpu
   * @param {Parts} parts
   * @param {Needs} needs
   * @param {LoadOptions} options
   */
  constructor(gpu, parts, needs, { memory = "auto", onProgress }) {
    this.gpu = gpu;
    this.parts = parts;
    this.needs = needs;
    this.manifest = needs.manifest;
    this.budget = budgetOf(memory);
    this.isAutomatic = memory === "auto";
    this.onProgress = onProgress;
  }

  /**
   * Too little memory or storage is found before the download.
   * @param {AbortSignal} [signal]
   */
  async load(signal) {
    const { shortage } = await surveyStorage(this.manifest, this.parts);
    const networks = eagerNetworks(this.manifest);
    if (this.needs.whole(!shortage) <= this.budget) {
      try {
        return await this.#fetch(networks, signal);
      } catch (error) {
        if (!hasCode(error, "out-of-memory") || !this.isAutomatic || shortage) throw error;
        this.budget = this.needs.whole(true) / 2;
      }
    }
    if (shortage) throw noStorage(shortage);
    this.isLowMemory = true;
    for (const stage of usualStages(this.manifest, this.manifest.sizes[0])) {
      const { slots } = this.needs.programs[stage.name];
      await this.#lend(stage, async () => destroy(await this.gpu.allocate(slots, `the work of ${stage.name}`)));
    }
    await this.#fetch(networks, signal);
  }

  /**
   * Gives `use` a stage's weights for as long as it takes. If it runs out of memory before it has called `commit`, it
   * may be called again with fewer of them on the GPU.
   * @template T
   * @param {Stage} stage
   * @param {AbortSignal | undefined} signal
   * @param {(weights: Weights, commit: () => void) => Promise<T>} use
   */
  lend(stage, signal, use) {
    return this.#lend(stage, use, () => this.#arrive(stage.network, signal));
  }

  /**
   * @template T
   * @param {Stage} stage
   * @param {(weights: Weights, commit: () => void) => Promise<T>} use
   * @param {() => unknown} [prepare]
   */
  async #lend(stage, use, prepare) {
    for (;;) {
      let isCommitted = false;
      /** @type {GPUBuffer[]} */
      let buffers = [];
      try {
        this.#users++;
        await prepare?.();
        let weights = this.weights[stage.network];
        if (this.isLowMemory) {
          const { sizes, homes } = this.needs.streamed(stage, this.budget);
          const [network, program] = [this.manifest.networks[stage.network], this.needs.programs[stage.name]];
          buffers = await this.gpu.allocate(sizes, "the model's weights");
          weights = new StreamedWeights(this.gpu, this.parts, network, program, homes, buffers);
        }
        return await use(weights, () => {
          isCommitted = true;
        });
      } catch (error) {
        if (isCommitted || !hasCode(error, "out-of-memory") || !(await this.#makeRoom(stage))) throw error;
      } finally {
        this.#users--;
        destroy(buffers);
        if (buffers.length) await this.#reclaim();
      }
    }
  }

  /** A destroyed buffer's memory comes back only when the queue next moves, and the next stage must not begin before. */
  async #reclaim() {
    this.gpu.device.queue.submit([this.gpu.device.createCommandEncoder().finish()]);
    await this.gpu.settled().catch(() => {}); // The next use of the device reports its fault.
  }

  /**
   * Halves the budget, if that would leave more room for a stage. A pair has a better way out: two passes.
   * @param {Stage} stage
   */
  async #makeRoom(stage) {
    if (!this.isAutomatic || !this.needs.lean.includes(stage)) return false;
    if (this.isLowMemory) {
      const { peak } = this.needs.streamed(stage, this.budget);
      if (peak <= this.needs.streamed(stage, 0).peak) return false;
      this.budget = this.needs.page + (peak - this.needs.page) / 2;
      return true;
    }
    const { download } = await surveyStorage(this.manifest, this.parts);
    if (download || this.#users > 1) return false;
    for (const { banks } of Object.values(this.weights)) destroy(banks);
    this.weights = {};
    this.#arrivals.clear();
    this.budget = this.needs.whole(true) / 2;
    this.isLowMemory = true;
    await this.#reclaim();
    return true;
  }

  /**
   * @param {string} name
   * @param {AbortSignal} [signal]
   */
  async #arrive(name, signal) {
    const network = this.manifest.networks[name];
    if (!network.lazy) return;
    const arrival = this.#arrivals.get(name) ?? this.#fetch({ [name]: network }, signal);
    this.#arrivals.set(name, arrival);
    await arrival.catch((error) => {
      this.#arrivals.delete(name);
      throw error;
    });
  }

  /**
   * @param {Manifest["networks"]} networks
   * @param {AbortSignal} [signal]
   */
  async #fetch(networks, signal) {
    const options = { signal, onProgress: this.onProgress };
    if (this.isLowMemory) await storeWeights(this.parts, networks, options);
    else Object.assign(this.weights, await loadWeights(this.gpu, this.parts, networks, options));
  }
}
