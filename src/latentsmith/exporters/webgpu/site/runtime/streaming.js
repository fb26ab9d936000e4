// One stage's weights, read from cache storage as they are needed. Banks that do not all fit take turns in a few buffers.

/** @import { Parts } from "./download.js" */
/** @import { Gpu, Launch } from "./gpu.js" */
/** @import { Dispatch, Network, Program } from "./types.js" */

import { bytesOf } from "./download.js";
import { sum } from "./numbers.js";
import { write } from "./weights.js";

/** @typedef {{ bank: number, bytes: number, first: number, last: number, cost: number }} Life In dispatches. */
/** @typedef {{ sizes: number[], homes: number[] }} Placement The buffers in bytes, and the buffer of each bank. */

const STAGED_PARTS = 2; // A part that is written takes memory until the GPU reaches it in its queue.

/**
 * @param {Program} program
 * @param {Dispatch} dispatch
 */
const banksOf = ({ slots }, { bindings }) => bindings.map((each) => each - slots.length).filter((bank) => bank >= 0);

/**
 * As many banks as fit keep a buffer to themselves, and are read once and not at every run. They are those with the
 * least work to hide their reading behind. If nothing fits, this gives the smallest placement.
 * @param {Network} network
 * @param {Program} program
 * @param {number} room In bytes.
 */
export function placeBanks(network, program, room) {
  /** @type {Map<number, Life>} */
  const found = new Map();
  for (const [index, dispatch] of program.dispatches.entries()) {
    for (const bank of banksOf(program, dispatch)) {
      const life = found.get(bank) ?? { bank, bytes: bytesOf(network.banks[bank]), first: index, cost: 0 };
      found.set(bank, { ...life, last: index, cost: life.cost + dispatch.cost });
    }
  }
  const lives = Array.from(found.values());
  const idlest = lives.toSorted((one, other) => one.cost / one.bytes - other.cost / other.bytes);
  for (let count = lives.length; ; count--) {
    const placement = share(lives, new Set(idlest.slice(0, count)));
    if (!count || sum(placement.sizes) <= room) return placement;
  }
}

/**
 * Each bank that is not pinned goes into the buffer that has been free the longest. It never follows the bank before
 * it into one buffer, so that it can be read while that one is in use.
 * @param {Life[]} lives In the order of their first use.
 * @param {Set<Life>} pinned
 * @returns {Placement}
 */
function share(lives, pinned) {
  /** @type {Placement} */
  const { sizes, homes } = { sizes: [], homes: [] };
  /** @type {Life[]} The latest bank of each shared buffer, oldest first. */
  let tenants = [];
  for (const life of lives) {
    const gone = pinned.has(life) ? undefined : tenants.slice(0, -1).find((tenant) => tenant.last < life.first);
    const home = gone ? homes[gone.bank] : sizes.length;
    homes[life.bank] = home;
    sizes[home] = Math.max(sizes[home] ?? 0, life.bytes);
    if (!pinned.has(life)) tenants = [...tenants.filter((tenant) => tenant !== gone), life];
  }
  return { sizes, homes };
}

/** `Weights` for one opening of one stage. */
export class StreamedWeights {
  /** @type {(number | undefined)[]} The bank that each buffer holds. */
  #held = [];
  /** @type {Promise<void>[]} */
  #staged = [];

  /**
   * @param {Gpu} gpu
   * @param {Parts} parts
   * @param {Network} network
   * @param {Program} program
   * @param {number[]} homes
   * @param {GPUBuffer[]} buffers
   */
  constructor(gpu, parts, network, program, homes, buffers) {
    this.gpu = gpu;
    this.parts = parts;
    this.network = network;
    this.program = program;
    this.homes = homes;
    this.banks = Array.from(homes, (home) => buffers[home]);
    this.table = network.table.map((part) => ({ data: () => parts.read(part), bytes: part.bytes }));
  }

  /**
   * @param {Dispatch} dispatch
   * @param {AbortSignal} [signal]
   */
  async bring(dispatch, signal) {
    for (const bank of banksOf(this.program, dispatch)) {
      if (this.#held[this.homes[bank]] !== bank) await this.#fill(bank, signal);
    }
  }

  /**
   * Each bank is read as soon as its buffer is free, while the GPU works with the others.
   * @param {(Launch & { dispatch: Dispatch })[]} launches
   * @param {AbortSignal} [signal]
   */
  async run(launches, signal) {
    const turns = this.#turns(launches);
    const stops = new Set([...turns.flatMap(({ free, needed }) => [free, needed]), launches.length]);
    const ended = new AbortController();
    const either = AbortSignal.any(signal ? [signal, ended.signal] : [ended.signal]);
    /** @type {Promise<void>[]} One for each turn that has begun. Each waits for the one before it. */
    const filled = [];
    let start = 0;
    try {
      for (const stop of Array.from(stops).sort((one, other) => one - other)) {
        while (turns[filled.length]?.free <= start) {
          const { bank } = turns[filled.length];
          const filling = Promise.resolve(filled.at(-1)).then(() => this.#fill(bank, either));
          filling.catch(() => {}); // It is awaited only when the bank is needed.
          filled.push(filling);
        }
        await filled[turns.findLastIndex(({ needed }) => needed < stop)];
        await this.gpu.run(launches.slice(start, stop), signal);
        start = stop;
      }
    } finally {
      ended.abort();
      await Promise.allSettled(filled); // The buffers may be destroyed next.
    }
  }

  /**
   * The banks to read, each with the launch at which its buffer is free, and that at which it is needed.
   * @param {{ dispatch: Dispatch }[]} launches
   */
  #turns(launches) {
    const held = [...this.#held];
    /** @type {number[]} */
    const free = [];
    const turns = [];
    for (const [index, { dispatch }] of launches.entries()) {
      for (const bank of banksOf(this.program, dispatch)) {
        const home = this.homes[bank];
        if (held[home] !== bank) turns.push({ bank, free: free[home] ?? 0, needed: index });
        held[home] = bank;
        free[home] = index + 1;
      }
    }
    return turns;
  }

  /**
   * @param {number} bank
   * @param {AbortSignal} [signal]
   */
  async #fill(bank, signal) {
    this.#held[this.homes[bank]] = undefined;
    let offset = 0;
    for (const part of this.network.banks[bank]) {
      const bytes = await this.parts.read(part, signal, { mustKeep: true });
      if (this.#staged.length === STAGED_PARTS) await this.#staged.shift();
      write(this.gpu, this.banks[bank], offset, bytes);
      this.#staged.push(this.gpu.settled().catch(() => {})); // The launches report a fault of the device.
      offset += part.bytes;
    }
    this.#held[this.homes[bank]] = bank;
  }
}
