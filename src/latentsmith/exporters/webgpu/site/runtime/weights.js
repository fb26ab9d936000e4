// Weights go part by part from the network to the GPU, so the page never holds more than a few parts.

/** @import { LoadOptions } from "../latentsmith.js" */
/** @import { Parts } from "./download.js" */
/** @import { Gpu, Launch } from "./gpu.js" */
/** @import { Dispatch, Manifest, Part } from "./types.js" */

import { bytesOf, discard, inParallel } from "./download.js";
import { requireInput } from "./errors.js";
import { fromHalf, sum } from "./numbers.js";

const FRUGAL_DOWNLOADS = 2; // A browser makes several copies of each part on its way to storage.

/** @typedef {Blob | Uint8Array<ArrayBuffer>} Bytes */
/** @typedef {{ data: Bytes | (() => Promise<Bytes>), bytes: number }} Piece */

/**
 * A network's weights, as a session uses them.
 * @typedef {object} Weights
 * @property {GPUBuffer[]} banks What to bind. Banks that are streamed share their buffers.
 * @property {Piece[]} table
 * @property {(dispatch: Dispatch, signal?: AbortSignal) => Promise<void>} bring Puts a dispatch's banks in place.
 * @property {(launches: (Launch & { dispatch: Dispatch })[], signal?: AbortSignal) => Promise<void>} run
 */

/**
 * Puts all of the weights on the GPU. Its memory is claimed first, so that a device that is too small says so before
 * any download.
 * @param {Gpu} gpu
 * @param {Parts} parts
 * @param {Manifest["networks"]} networks
 * @param {LoadOptions} options
 */
export async function loadWeights(gpu, parts, networks, { signal, onProgress }) {
  const sizes = Object.values(networks).flatMap(({ banks }) => banks.map(bytesOf));
  const buffers = await gpu.allocate(sizes, "the model's weights");
  const unused = [...buffers];
  /** @type {Record<string, Weights>} */
  const loaded = {};
  /** @type {{ part: Part, keep: (bytes: Uint8Array<ArrayBuffer>) => unknown }[]} */
  const jobs = [];
  for (const [name, network] of Object.entries(networks)) {
    const banks = unused.splice(0, network.banks.length);
    /** @type {Piece[]} */
    const table = [];
    loaded[name] = { banks, table, bring: async () => {}, run: (launches, stop) => gpu.run(launches, stop) };
    for (const [index, part] of network.table.entries()) {
      jobs.push({
        part,
        async keep(bytes) {
          table[index] = { data: (await parts.stored(part)) ?? bytes, bytes: part.bytes };
        },
      });
    }
    for (const [index, bank] of network.banks.entries()) {
      for (const [place, part] of bank.entries()) {
        jobs.push({ part, keep: (bytes) => write(gpu, banks[index], bytesOf(bank.slice(0, place)), bytes) });
      }
    }
  }
  const counter = progressOf(bytesOf(jobs.map((job) => job.part)), 0, onProgress);
  const work = async (/** @type {(typeof jobs)[0]} */ job, /** @type {AbortSignal} */ stop) => {
    await job.keep(await parts.read(job.part, stop, { onBytes: counter() }));
    await gpu.settled();
  };
  await inParallel(jobs, work, signal).catch((error) => {
    destroy(buffers);
    throw error;
  });
  return loaded;
}

/**
 * Puts all of the weights in cache storage, and none on the GPU.
 * @param {Parts} parts
 * @param {Manifest["networks"]} networks
 * @param {LoadOptions} options
 */
export async function storeWeights(parts, networks, { signal, onProgress }) {
  const all = weightParts(networks);
  const missing = await parts.missing(all);
  const counter = progressOf(bytesOf(all), bytesOf(all) - bytesOf(missing), onProgress);
  const work = async (/** @type {Part} */ part, /** @type {AbortSignal} */ stop) =>
    discard(await parts.read(part, stop, { onBytes: counter(), mustKeep: true }));
  await inParallel(missing, work, signal, FRUGAL_DOWNLOADS);
}

/** @param {Manifest["networks"]} networks */
export const weightParts = (networks) =>
  Object.values(networks).flatMap(({ banks, table }) => [...banks.flat(), ...table]);

/**
 * Gives a function that makes one part's counter.
 * @param {number} total
 * @param {number} loaded
 * @param {LoadOptions["onProgress"]} onProgress
 */
function progressOf(total, loaded, onProgress) {
  if (loaded) onProgress?.({ loaded, total });
  return () => {
    let arrived = 0;
    return (/** @type {number} */ count) => {
      loaded += Math.max(count - arrived, 0); // A retry does not move the bar back.
      arrived = Math.max(arrived, count);
      onProgress?.({ loaded, total });
    };
  };
}

/**
 * Moves a part to the GPU. `bytes` is empty afterwards.
 * @param {Gpu} gpu
 * @param {GPUBuffer} buffer
 * @param {number} offset
 * @param {Uint8Array<ArrayBuffer>} bytes
 */
export function write(gpu, buffer, offset, bytes) {
  gpu.device.queue.writeBuffer(buffer, offset, bytes);
  discard(bytes);
}

/** @param {GPUBuffer[]} buffers */
export function destroy(buffers) {
  for (const buffer of buffers) buffer.destroy();
}

/**
 * One piece is open at a time.
 * @param {Piece[]} pieces Rows of float16.
 * @param {ArrayLike<number>} ids
 * @param {number} width
 */
export async function lookUp(pieces, ids, width) {
  const wanted = Array.from(new Set(Array.from(ids)));
  const count = sum(pieces.map((piece) => piece.bytes)) / (2 * width);
  for (const id of wanted) requireInput(id < count, `The token ${id} is not in the model's vocabulary.`);
  /** @type {Map<number, Float32Array>} */
  const found = new Map();
  let first = 0;
  for (const { data, bytes } of pieces) {
    const end = first + bytes / (2 * width);
    const own = wanted.filter((id) => first <= id && id < end);
    if (own.length) {
      const opened = typeof data === "function" ? await data() : data;
      const read = async (/** @type {number} */ id) => {
        const row = new Response(opened.slice(2 * width * (id - first), 2 * width * (id - first + 1)));
        found.set(id, Float32Array.from(new Uint16Array(await row.arrayBuffer()), fromHalf));
      };
      await Promise.all(own.map(read));
      if (opened !== data && opened instanceof Uint8Array) discard(opened);
    }
    first = end;
  }
  const rows = new Float32Array(ids.length * width);
  for (let place = 0; place < ids.length; place++) rows.set(found.get(ids[place]) ?? [], place * width);
  return rows;
}
