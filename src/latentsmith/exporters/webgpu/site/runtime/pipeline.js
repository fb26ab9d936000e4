// A loaded export: its weights at hand, and its stages ready to be opened.

/** @import { LoadOptions, Tensors } from "../latentsmith.js" */
/** @import { Choice } from "./precision.js" */
/** @import { Inputs } from "./session.js" */
/** @import { Manifest, Stage } from "./types.js" */

import { budgetOf, Needs } from "./budget.js";
import { addressOf, inParallel, Parts, renewCache } from "./download.js";
import { requireInput } from "./errors.js";
import { Gpu } from "./gpu.js";
import { readCode, scheduleParts } from "./inventory.js";
import { Kernels } from "./kernels.js";
import { folderUrl, nameOf, partsOf, readManifest, stagesOf } from "./manifest.js";
import { sizeOf, sum } from "./numbers.js";
import { Precisions, StageSession } from "./precision.js";
import { Residence } from "./residence.js";
import { Tokenizer } from "./tokenizer.js";

export class Pipeline {
  /** @type {Tokenizer[]} One for each text encoder. */
  tokenizers = [];

  /**
   * @param {Kernels} kernels
   * @param {Parts} parts
   * @param {Needs} needs
   * @param {LoadOptions} options
   */
  constructor(kernels, parts, needs, options) {
    this.manifest = needs.manifest;
    this.programs = needs.programs;
    this.gpu = kernels.gpu;
    this.kernels = kernels;
    this.parts = parts;
    this.precisions = new Precisions(this, options.precision);
    this.residence = new Residence(this.gpu, parts, needs, options);
  }

  /**
   * @param {URL} folder
   * @param {LoadOptions} options
   */
  static async load(folder, options) {
    const { signal, variant, cache: wantsCache = true } = options;
    budgetOf(options.memory);
    const gpu = await Gpu.open();
    try {
      const manifest = await readManifest(folder, signal);
      const home = folderUrl(options.weightsUrl ?? manifest.weightsUrl, folder);
      const addresses = partsOf(manifest).map((part) => addressOf(part, home));
      const cache = wantsCache ? await renewCache(folder, manifest, addresses) : undefined;
      const code = await readCode(folder, manifest, cache, signal);
      const kernels = new Kernels(gpu, variant);
      const shaders = Object.values(code.programs).flatMap((program) => program.shaders);
      await kernels.fetch(shaders, (path) => code.kernels[path]);
      const pipeline = new Pipeline(kernels, new Parts(home, cache), new Needs(manifest, code.programs), options);
      await pipeline.residence.load(signal);
      await pipeline.#fetchTables(signal);
      return pipeline;
    } catch (error) {
      gpu.dispose();
      throw error;
    }
  }

  /**
   * The tokenizers, and the schedules too if they can be kept, so that every sampler works offline.
   * @param {AbortSignal} [signal]
   */
  async #fetchTables(signal) {
    const { manifest, parts } = this;
    for (const { tokenizer } of manifest.encoders) {
      this.tokenizers.push(new Tokenizer(JSON.parse(new TextDecoder().decode(await parts.join(tokenizer, signal)))));
    }
    const schedules = parts.cache ? await parts.missing(scheduleParts(manifest)) : [];
    await inParallel(schedules, (part, stop) => parts.read(part, stop), signal);
  }

  get isLowMemory() {
    return this.residence.isLowMemory;
  }

  /** Those that stay on the GPU. */
  get weights() {
    return this.residence.weights;
  }

  /** Those that are in use in this mode. */
  get stages() {
    return this.isLowMemory ? this.residence.needs.lean : stagesOf(this.manifest);
  }

  /** @param {string} [name] */
  size(name) {
    return findSize(this.manifest, name);
  }

  /**
   * Opens a stage for as long as `use` takes.
   * @template T
   * @param {Stage} stage
   * @param {Choice} options
   * @param {(session: StageSession) => Promise<T>} use
   */
  async within(stage, options, use) {
    await this.gpu.settled();
    return this.residence.lend(stage, options.signal, async (weights, commit) => {
      const session = new StageSession(this.precisions, stage, weights);
      try {
        await session.open(options);
        commit();
        return await use(session);
      } finally {
        session.close();
      }
    });
  }

  /**
   * @param {Stage} stage
   * @param {Inputs} inputs
   * @param {AbortSignal} [signal]
   */
  run(stage, inputs, signal) {
    return this.within(stage, { signal }, (session) => session.run(inputs, signal).then(() => session.readAll()));
  }

  /**
   * Each prompt's conditioning. What several encoders give under one name is joined, feature after feature.
   * @param {string[]} prompts
   * @param {AbortSignal} [signal]
   * @returns {Promise<Tensors[]>}
   */
  async encode(prompts, signal) {
    for (const prompt of prompts) requireInput(typeof prompt === "string", `A prompt is a string, not ${prompt}.`);
    /** @type {Record<string, { values: Float32Array, rows: number }[]>[]} */
    const pieces = prompts.map(() => ({}));
    for (const [index, stage] of this.manifest.encoders.entries()) {
      await this.within(stage, { signal }, async (session) => {
        for (const [place, prompt] of prompts.entries()) {
          await session.run(this.tokenizers[index].encode(prompt), signal);
          for (const [name, { shape }] of Object.entries(session.program.outputs)) {
            pieces[place][name] ??= [];
            pieces[place][name].push({ values: await session.read(name), rows: sizeOf(shape.slice(0, -1)) });
          }
        }
      });
    }
    return pieces.map((named) =>
      Object.fromEntries(Object.entries(named).map(([name, each]) => [name, joinRows(each)])),
    );
  }
}

/**
 * @param {Manifest} manifest
 * @param {string} [name]
 */
export function findSize({ sizes }, name) {
  const size = name === undefined ? sizes[0] : sizes.find((each) => nameOf(each) === name);
  requireInput(size, `This export makes ${sizes.map(nameOf).join(", ")}, and not ${name}. Export it with that --size.`);
  return size;
}

/** @param {{ values: Float32Array, rows: number }[]} pieces */
function joinRows(pieces) {
  const joined = new Float32Array(sum(pieces.map(({ values }) => values.length)));
  for (let row = 0, offset = 0; offset < joined.length; row++) {
    for (const { values, rows } of pieces) {
      const width = values.length / rows;
      joined.set(values.subarray(row * width, (row + 1) * width), offset);
      offset += width;
    }
  }
  return joined;
}
