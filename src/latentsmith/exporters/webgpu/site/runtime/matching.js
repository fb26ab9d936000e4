// Compares what two kernels make of the same numbers, without a second copy of an output, which may be 128 MiB.

/** @import { Gpu } from "./gpu.js" */
/** @import { Launch } from "./launches.js" */

import { fromHalf, toHalf } from "./numbers.js";

// These are primes, so that no row of a tensor is in step with them.
const PATTERN_WORDS = 65_521;
const BUCKETS = 4093;

// A count sketch (Charikar et al. 2002): each value is added to one bucket, times a factor that its place decides.
// It is linear, so the sketches of two outputs differ as the outputs do, and one wrong value shows.
export const sketcher = (/** @type {boolean} */ isHalf) => `
@group(0) @binding(0) var<storage, read> words: array<u32>;
@group(0) @binding(1) var<storage, read_write> sums: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) thread: vec3u) {
  if thread.x >= ${BUCKETS} { return; }
  var sum = 0.0;
  for (var at = thread.x; at < arrayLength(&words); at += ${BUCKETS}) {
    let mixed = at * 0x9e3779b1u;
    let random = unpack2x16snorm((mixed ^ (mixed >> 15)) * 0x85ebca6bu);
    let values = ${isHalf ? "unpack2x16float(words[at])" : "vec2f(bitcast<f32>(words[at]), 0)"};
    sum += dot(values, random + sign(random));
  }
  sums[thread.x] = sum;
}`;

/**
 * Words of ones, or of noise that float16 holds exactly: of either sign, from 1/8 to 2.
 * @param {boolean} isNoise
 * @param {boolean} isHalf
 */
function patternOf(isNoise, isHalf) {
  let state = 1;
  const noise = () => {
    state = Math.imul(state, 1_664_525) + 1_013_904_223; // Numerical Recipes' generator. Its high bits are the best.
    return ((state >>> 16) & 0x8fff) | 0x3000;
  };
  const halves = Uint16Array.from({ length: (isHalf ? 2 : 1) * PATTERN_WORDS }, isNoise ? noise : () => toHalf(1));
  return isHalf ? halves : Float32Array.from(halves, fromHalf);
}

/**
 * The largest difference between two sketches, over the largest of the first. It is NaN if either is not finite.
 * @param {Float32Array} wanted
 * @param {Float32Array} found
 */
export const differenceOf = (wanted, found) =>
  Math.max(...wanted.map((value, at) => Math.abs(value - found[at]))) / Math.max(...wanted.map(Math.abs));

export class Matcher {
  /** @type {Map<boolean, GPUComputePipeline>} */
  #sketchers = new Map();

  /** @param {Gpu} gpu */
  constructor(gpu) {
    this.gpu = gpu;
  }

  /**
   * Fills an operand with noise, and any other input with ones, which suit a mask and a gate too.
   * @param {GPUBuffer} buffer
   * @param {{ isOperand: boolean, isHalf: boolean }} binding
   */
  async fill(buffer, { isOperand, isHalf }) {
    const { device } = this.gpu;
    const [pattern] = await this.gpu.allocate([4 * PATTERN_WORDS], "a trial of the kernels");
    device.queue.writeBuffer(pattern, 0, patternOf(isOperand, isHalf));
    const encoder = device.createCommandEncoder();
    for (let at = 0; at < buffer.size; at += pattern.size)
      encoder.copyBufferToBuffer(pattern, 0, buffer, at, Math.min(pattern.size, buffer.size - at));
    device.queue.submit([encoder.finish()]);
    pattern.destroy();
  }

  /**
   * Runs launches on an empty output, and gives the sketch of it.
   * @param {Launch[]} launches
   * @param {GPUBuffer} output
   * @param {boolean} isHalf
   * @param {AbortSignal} [signal]
   */
  async sketch(launches, output, isHalf, signal) {
    const { gpu } = this;
    const pipeline = this.#sketchers.get(isHalf) ?? (await gpu.compile(sketcher(isHalf), "sketch"));
    this.#sketchers.set(isHalf, pipeline);
    const encoder = gpu.device.createCommandEncoder();
    encoder.clearBuffer(output);
    gpu.device.queue.submit([encoder.finish()]);
    await gpu.run(launches, signal);
    const [sums] = await gpu.allocate([4 * BUCKETS], "a trial of the kernels");
    const entries = [output, sums].map((buffer, binding) => ({ binding, resource: { buffer } }));
    const bindings = gpu.device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
    gpu.submit([{ pipeline, bindings, groups: Math.ceil(BUCKETS / 64) }]);
    return gpu.read(sums, BUCKETS).finally(() => sums.destroy());
  }
}
