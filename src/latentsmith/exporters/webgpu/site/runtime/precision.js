// A stage stores its activations in float16 where that is right, and no slower, on this device. Otherwise in float32.

/** @import { Precision, Tensors } from "../latentsmith.js" */
/** @import { Parts } from "./download.js" */
/** @import { Pipeline } from "./pipeline.js" */
/** @import { Inputs, Opening } from "./session.js" */
/** @import { Dispatch, Part, Program, Stage } from "./types.js" */
/** @import { Weights } from "./weights.js" */

import { LatentsmithError, requireInput } from "./errors.js";
import { SHADERS } from "./manifest.js";
import { decibelsOf, sum } from "./numbers.js";
import { Session } from "./session.js";

/**
 * A `precision` is used as it is, with no trial or fallback. If `only` lists some shaders, the rest use the plain kernel.
 * @typedef {Opening & { precision?: Precision, only?: number[] }} Choice
 */

// An error of a thousandth. Float32 sums in another order leave about a hundredth of that.
export const FLOAT32_DECIBELS = 60;
// Three bits, which is what bfloat16 would lose. WGSL lets a GPU round towards zero, and that costs 9 to 13 dB.
const FLOAT16_ALLOWANCE = 18;
const FLOAT16_DECIBELS = 50;
/** @type {Record<Precision, Record<string, string>>} */
const NAMES = {
  float32: { stored: "f32", stored4: "vec4f", to_stored: "vec4f" },
  float16: { stored: "f16", stored4: "vec4h", to_stored: "to_float16" },
};
// A GPU that rounds towards zero gives the greatest number for one that is too large. Doubling that shows the overflow.
const FLOAT16 = `enable f16;
fn to_float16(x: vec4f) -> vec4h { return vec4h(x) * select(vec4h(1), vec4h(2), abs(x) > vec4f(65504)); }`;
const TIE = 1.05; // Within the noise of a timing, float16 wins for its memory.
const TIMED_KINDS = 2;

/** @type {Record<Precision, WeakMap<Program, Program>>} A session plans each program once, and knows it by identity. */
const typed = { float32: new WeakMap(), float16: new WeakMap() };

/**
 * The program with real types in place of those that compiler/wgsl.py leaves open.
 * @param {Program} program
 * @param {Precision} precision
 * @returns {Program}
 */
export function inPrecision(program, precision) {
  const known = typed[precision].get(program);
  if (known) return known;
  const shaders = program.shaders.map((shader) => {
    const code = shader.code.replace(/\b(to_)?stored4?\b/g, (name) => NAMES[precision][name]);
    if (precision === "float32" || code === shader.code) return { ...shader, code };
    const kind = /^alias \w+ = stored/m.test(shader.code) ? `${shader.kind} in float16` : shader.kind;
    return { ...shader, kind, code: `${FLOAT16}\n${code}` };
  });
  const made = { ...program, shaders, slots: (precision === "float16" && program.float16?.slots) || program.slots };
  typed[precision].set(program, made);
  return made;
}

/**
 * The decibels at which a stage passes. In float16 they follow what rounding left of it in PyTorch.
 * @param {Program} program
 * @param {Precision} precision
 */
export function markOf({ float16 }, precision) {
  if (precision === "float32" || !float16) return FLOAT32_DECIBELS;
  return Math.min(Math.round(float16.decibels - FLOAT16_ALLOWANCE), FLOAT16_DECIBELS);
}

/**
 * Runs a stage on the inputs of its check, and gives the decibels of its worst output.
 * @param {Session} session
 * @param {Stage} stage
 * @param {Parts} parts
 * @param {AbortSignal} [signal]
 */
export async function compare(session, stage, parts, signal) {
  const inputs = await fetchTensors(stage.check.inputs, parts, signal);
  const wanted = await fetchTensors(stage.check.outputs, parts, signal);
  const start = performance.now();
  await session.run(inputs, signal);
  const milliseconds = performance.now() - start;
  const found = await session.readAll();
  const decibels = Math.min(...Object.keys(wanted).map((name) => decibelsOf(found[name], wanted[name])));
  return { decibels, milliseconds };
}

/**
 * @param {Record<string, Part[]>} named
 * @param {Parts} parts
 * @param {AbortSignal} [signal]
 */
async function fetchTensors(named, parts, signal) {
  /** @type {Tensors} */
  const tensors = {};
  for (const [name, each] of Object.entries(named)) tensors[name] = new Float32Array(await parts.join(each, signal));
  return tensors;
}

/** A model's choice of precision for each of its stages. */
export class Precisions {
  /** @type {Map<Stage, Precision>} */
  chosen = new Map();
  /** @type {Record<string, { precision: Precision, variants: Record<string, string> }>} How each network last ran. */
  used = {};

  /**
   * @param {Pipeline} pipeline
   * @param {Precision} [asked]
   */
  constructor(pipeline, asked) {
    this.pipeline = pipeline;
    /** @type {Precision[]} Those of the device. */
    this.offered = pipeline.gpu.device.features.has("shader-f16") ? ["float32", "float16"] : ["float32"];
    this.asked = asked;
    this.require(asked);
  }

  /** @param {Precision} [precision] */
  require(precision) {
    const fault = `The precision is ${this.offered.join(" or ")} on this device, and not ${precision}.`;
    requireInput(precision === undefined || this.offered.includes(precision), fault);
  }

  /**
   * Those that both the device and the stage have.
   * @param {Stage} stage
   */
  of(stage) {
    return this.offered.filter((each) => each === "float32" || this.pipeline.programs[stage.name].float16);
  }

  /**
   * @param {Stage} stage
   * @param {Weights} weights
   * @param {Opening} opening
   * @returns {Promise<Precision>}
   */
  async choose(stage, weights, opening) {
    if (this.asked === "float32" || !this.of(stage).includes("float16")) return "float32";
    const precision = this.chosen.get(stage) ?? ((await this.#passes(stage, weights, opening)) ? "float16" : "float32");
    this.chosen.set(stage, precision);
    return precision;
  }

  /**
   * Whether float16 passes its trials. Their results are remembered between visits, unless they could not be run.
   * @param {Stage} stage
   * @param {Weights} weights
   * @param {Opening} opening
   */
  async #passes(stage, weights, opening) {
    const { kernels, manifest, parts, programs } = this.pipeline;
    const [program, { signal }] = [programs[stage.name], opening];
    /** @type {(given: Program, use: (session: Session) => Promise<number>) => Promise<number>} */
    const measure = async (given, use) => {
      const session = new Session(stage.name, kernels, given, weights);
      try {
        await session.open(opening);
        return await use(session);
      } finally {
        session.close();
      }
    };
    const time = (/** @type {Precision} */ precision) =>
      measure(inPrecision(heaviest(program), precision), (session) => session.time(signal));
    const match = (/** @type {Session} */ session) => compare(session, stage, parts, signal).then((it) => it.decibels);
    const trials = {
      fast: async () => this.asked === "float16" || (await time("float16")) <= TIE * (await time("float32")),
      right: async () => (await measure(inPrecision(program, "float16"), match)) >= markOf(program, "float16"),
    };
    const code = [manifest.files[stage.program], manifest.files[SHADERS]];
    try {
      for (const [name, trial] of Object.entries(trials)) {
        const key = `float16 is ${name}: ${[code, this.asked, opening.variant ?? kernels.forced]}`;
        if (kernels.store.recall(key) === undefined) kernels.store.remember(key, await trial());
        if (!kernels.store.recall(key)) return false;
      }
      return true;
    } catch (error) {
      // A kernel does not compile in float16, or the check's tensors are not to be had offline.
      if (!(error instanceof LatentsmithError && ["gpu", "network"].includes(error.code))) throw error;
      return false;
    }
  }
}

/**
 * A program of only the costliest dispatch of the kinds that do most of the work, with only the scratch that those use.
 * @param {Program} program
 * @returns {Program}
 */
function heaviest(program) {
  const { shaders, slots } = program;
  /** @type {Map<string, Dispatch[]>} */
  const kinds = new Map(shaders.map(({ kind }) => [kind, []]));
  for (const each of program.dispatches.toSorted((first, second) => second.cost - first.cost))
    kinds.get(shaders[each.shader].kind)?.push(each);
  const total = (/** @type {Dispatch[]} */ list) => sum(list.map((each) => each.cost));
  const lists = [...kinds.values()].sort((first, second) => total(second) - total(first));
  const chosen = lists.slice(0, TIMED_KINDS).map(([costliest]) => costliest);
  const bound = chosen.flatMap((each) => each.bindings);
  const only = (/** @type {number[]} */ sizes) => sizes.map((size, slot) => (bound.includes(slot) ? size : 16));
  return {
    ...program,
    shaders: chosen.map((each) => shaders[each.shader]),
    dispatches: chosen.map((each, shader) => ({ ...each, shader })),
    slots: only(slots),
    float16: program.float16 && { ...program.float16, slots: only(program.float16.slots) },
  };
}

/**
 * @param {Program} program
 * @param {number[]} [only] The shaders that keep their variants.
 * @returns {Program}
 */
function restricted(program, only) {
  if (!only) return program;
  const shaders = program.shaders.map((each, at) =>
    only.includes(at) ? each : { ...each, variants: [each.variants[0]] },
  );
  return { ...program, shaders };
}

/** A session in the precision that suits the device. If a result is not finite in float16, it goes on in float32. */
export class StageSession extends Session {
  /** @type {Session | undefined} While this does the work, the float32 session has no scratch memory. */
  #narrow;
  /** @type {Choice} */
  #choice = {};

  /**
   * @param {Precisions} precisions
   * @param {Stage} stage
   * @param {Weights} weights
   */
  constructor(precisions, stage, weights) {
    const { kernels, programs } = precisions.pipeline;
    super(stage.name, kernels, programs[stage.name], weights);
    this.precisions = precisions;
    this.stage = stage;
  }

  /** @returns {Precisions["used"][string]} */
  get used() {
    return { precision: this.#narrow ? "float16" : "float32", variants: (this.#narrow ?? this).variants };
  }

  /** @param {Choice} choice */
  async open(choice = {}) {
    const { precisions, stage } = this;
    this.#choice = choice;
    const precision = choice.precision ?? (await precisions.choose(stage, this.weights, choice));
    const isNarrow = precision === "float16" && precisions.of(stage).includes(precision);
    const program = restricted(precisions.pipeline.programs[stage.name], choice.only);
    this.program = inPrecision(program, "float32");
    if (!isNarrow) return super.open(choice);
    this.#narrow = new Session(this.name, this.kernels, inPrecision(program, precision), this.weights);
    await this.#narrow.open(choice);
  }

  close() {
    this.precisions.used[this.stage.network] = this.used;
    this.#narrow?.close();
    super.close();
  }

  /**
   * @param {Inputs} inputs
   * @param {AbortSignal} [signal]
   */
  async run(inputs, signal) {
    if (this.#narrow) {
      await this.#narrow.run(inputs, signal);
      if (this.#choice.precision || Object.values(await this.#narrow.readAll()).every(allFinite)) return;
      this.#narrow.close();
      this.#narrow = undefined;
      this.precisions.chosen.set(this.stage, "float32");
      await super.open(this.#choice);
    }
    await super.run(inputs, signal);
  }

  /**
   * @param {string} name
   * @param {GPUBuffer} target
   */
  keep(name, target) {
    return this.#narrow ? this.#narrow.keep(name, target) : super.keep(name, target);
  }

  /** @param {string} name */
  read(name) {
    return this.#narrow ? this.#narrow.read(name) : super.read(name);
  }
}

/** @param {Float32Array} values */
const allFinite = (values) => values.every(Number.isFinite);
