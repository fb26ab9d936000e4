// An export's WGSL files: which variants of them this device can run, and their pipelines.

/** @import { Tuning, Variant } from "../latentsmith.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Shader } from "./types.js" */

import { requireInput } from "./errors.js";
import { bindingsOf, FEATURES, hasMatrices, join, matrixConstants, named, supports } from "./shaders.js";
import { Store } from "./store.js";
import { Tuner } from "./tuner.js";

/** @param {string} file "product-register" is the variant "register". */
export const variantOf = (file) => file.slice(file.indexOf("-") + 1);

export class Kernels {
  /** @type {Map<string, string>} */
  #sources = new Map();
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** The variants that this export has, and this device can run. */
  variants = new Set(["register", "workgroup"]);
  /** What has been found out about these kernels on this device. */
  store = new Store();
  tuner = new Tuner(this);

  /**
   * @param {Gpu} gpu
   * @param {Variant} [forced]
   */
  constructor(gpu, forced) {
    this.gpu = gpu;
    this.forced = forced;
  }

  /**
   * @param {Shader[]} shaders
   * @param {(path: string) => string | Promise<string>} read
   */
  async fetch(shaders, read) {
    const names = new Set(shaders.flatMap((shader) => [...shader.libraries, ...shader.variants]));
    const missing = [...names].filter((name) => !this.#sources.has(name));
    await Promise.all(missing.map(async (name) => this.#sources.set(name, await read(`kernels/${name}.wgsl`))));
    for (const { variants, libraries } of shaders.filter(({ variants }) => variants.length > 1)) {
      // In whichever precision: a stage that cannot use a variant has the plain one.
      const usable = variants.filter((file) => this.#text({ code: "", libraries }, file, true));
      for (const file of usable) this.variants.add(variantOf(file));
    }
    this.require(this.forced);
    await this.store.open(JSON.stringify([this.gpu.identity, [...this.#sources].sort()]));
  }

  /** @param {Variant} [variant] */
  require(variant) {
    const fault = `The variant is one of ${[...this.variants].join(", ")} on this device, and not ${variant}.`;
    requireInput(variant === undefined || this.variants.has(variant), fault);
  }

  /**
   * Whether a kernel may round its operands to float16. Those that are stored wider may be beyond its range.
   * @param {string} code
   */
  takesHalves(code) {
    return bindingsOf(code).every(({ isOperand, isHalf }) => isHalf || !isOperand);
  }

  /**
   * The places of the variants that this device can run. The plain one is first.
   * @param {Shader} shader
   */
  offered(shader) {
    return [...shader.variants.keys()].filter((variant) => variant === 0 || this.text(shader, variant));
  }

  /**
   * Each shader in one variant, or in the plain one if it has no such variant here.
   * @param {Shader[]} shaders
   * @param {Variant} name
   */
  force(shaders, name) {
    return Promise.all(
      shaders.map(async (shader) => {
        const variant = this.offered(shader).find((place) => variantOf(shader.variants[place]) === name) ?? 0;
        return { variant, pipeline: await this.pipeline(shader, variant) };
      }),
    );
  }

  /**
   * The whole of a shader, or nothing if the device cannot run that variant.
   * @param {Shader} shader
   * @param {number} variant
   */
  text(shader, variant) {
    return this.#text(shader, shader.variants[variant], this.takesHalves(shader.code));
  }

  /**
   * @param {Pick<Shader, "code" | "libraries">} shader
   * @param {string} file
   * @param {boolean} takesHalves
   */
  #text({ code, libraries }, file, takesHalves) {
    const own = this.#sources.get(file) ?? "";
    const files = [...libraries.map((name) => this.#sources.get(name)), own].join("\n");
    const constants = hasMatrices(files) ? matrixConstants(this.gpu.matrices, takesHalves) : "";
    if (constants === undefined || (!takesHalves && named(own, "enable").includes("f16"))) return "";
    return supports(this.gpu.device, `${constants}\n${files}`) ? join([constants, code, files]) : "";
  }

  /**
   * @param {Shader} shader
   * @param {number} variant
   */
  pipeline(shader, variant) {
    const file = shader.variants[variant];
    const key = `${shader.libraries},${file}\n${shader.code}`;
    const pipeline = this.#pipelines.get(key) ?? this.gpu.compile(this.text(shader, variant), file);
    this.#pipelines.set(key, pipeline);
    return pipeline;
  }

  /** @returns {Tuning} */
  report() {
    const features = Object.values(FEATURES).filter((feature) => this.gpu.device.features.has(feature));
    return { features, variants: [...this.variants], ...this.tuner.report() };
  }
}
