// Weights go part by part from the network to the GPU, so the page never holds more than a few parts.

/** @import { LoadOptions } from "../latentsmith.js" */
/** @import { Parts } from "./download.js" */
/** @import { Gpu } from "./gpu.js" */
/** @import { Manifest, Part } from "./types.js" */

import { requireInput } from "./errors.js";
import { fromHalf, sum } from "./numbers.js";

/** @typedef {{ data: Blob | Uint8Array<ArrayBuffer>, bytes: number }} Piece */
/** @typedef {{ banks: GPUBuffer[], table: Piece[] }} Weights */

const PARALLEL_DOWNLOADS = 4;

/**
 * All of the GPU memory is claimed first, so that a device that is too small says so before any download.
 * @param {Gpu} gpu
 * @param {Parts} parts
 * @param {Manifest["networks"]} networks
 * @param {LoadOptions} options
 */
export async function loadWeights(gpu, parts, networks, { signal, onProgress }) {
  const sizes = Object.values(networks).flatMap(({ banks }) => banks.map((bank) => sum(bank.map((p) => p.bytes))));
  const buffers = await gpu.allocate(sizes, "the model's weights");
  /** @type {Record<string, Weights>} */
  const loaded = {};
  /** @type {{ part: Part, arrived: number, keep: (bytes: Uint8Array<ArrayBuffer>) => unknown }[]} */
  const jobs = [];
  for (const [name, network] of Object.entries(networks)) {
    /** @type {Weights} */
    const weights = { banks: buffers.splice(0, network.banks.length), table: [] };
    loaded[name] = weights;
    for (const [index, part] of network.table.entries()) {
      jobs.push({
        part,
        arrived: 0,
        async keep(bytes) {
          weights.table[index] = { data: (await parts.stored(part)) ?? bytes, bytes: part.bytes };
        },
      });
    }
    for (const [index, bank] of network.banks.entries()) {
      for (const [place, part] of bank.entries()) {
        const offset = sum(bank.slice(0, place).map((earlier) => earlier.bytes));
        jobs.push({
          part,
          arrived: 0,
          keep: (bytes) => gpu.device.queue.writeBuffer(weights.banks[index], offset, bytes),
        });
      }
    }
  }

  const total = sum(jobs.map((job) => job.part.bytes));
  const failed = new AbortController();
  const either = AbortSignal.any(signal ? [signal, failed.signal] : [failed.signal]);
  const waiting = jobs.values();
  async function work() {
    for (const job of waiting) {
      const bytes = await parts.read(job.part, either, (count) => {
        job.arrived = Math.max(job.arrived, count); // A retry does not move the bar back.
        onProgress?.({ loaded: sum(jobs.map((each) => each.arrived)), total });
      });
      await job.keep(bytes);
      await gpu.settled();
    }
  }
  await Promise.all(Array.from({ length: PARALLEL_DOWNLOADS }, work)).finally(() => failed.abort());
  return loaded;
}

/**
 * @param {Piece[]} pieces Rows of float16.
 * @param {ArrayLike<number>} ids
 * @param {number} width
 */
export async function lookUp(pieces, ids, width) {
  const rows = new Float32Array(ids.length * width);
  const read = async (/** @type {number} */ id) => {
    let start = 2 * id * width;
    let at = 0;
    for (; at < pieces.length && start >= pieces[at].bytes; at++) start -= pieces[at].bytes;
    requireInput(at < pieces.length, `The token ${id} is not in the model's vocabulary.`);
    const halves = new Uint16Array(await new Response(pieces[at].data.slice(start, start + 2 * width)).arrayBuffer());
    return /** @type {const} */ ([id, Float32Array.from(halves, fromHalf)]);
  };
  const found = new Map(await Promise.all(Array.from(new Set(Array.from(ids)), read)));
  for (let place = 0; place < ids.length; place++) rows.set(found.get(ids[place]) ?? [], place * width);
  return rows;
}
