// The numbers of `torch.randn` with a CPU generator: a Mersenne Twister (Matsumoto and Nishimura 1998), and Box-Muller.

import { requireInput } from "./errors.js";

const WORDS = 624;
const SHIFT = 397;
const BLOCK = 16; // PyTorch pairs each uniform number with the one half a block on.

export class Noise {
  #state = new Uint32Array(WORDS);
  #next = 0;

  /** @param {number | bigint} seed As in PyTorch, only its low 32 bits matter. */
  constructor(seed) {
    const isWhole = typeof seed === "bigint" || Number.isSafeInteger(seed);
    requireInput(isWhole && seed >= 0 && seed < 2 ** 64, `A seed is a whole number from 0 to 2^64 - 1, not ${seed}.`);
    const state = this.#state;
    state[0] = Number(BigInt.asUintN(32, BigInt(seed)));
    for (let at = 1; at < WORDS; at++) state[at] = Math.imul(1812433253, state[at - 1] ^ (state[at - 1] >>> 30)) + at;
  }

  /** @param {number} count At least 16. */
  normal(count) {
    const values = new Float32Array(count).map(() => this.#uniform());
    for (let start = 0; start + BLOCK <= count; start += BLOCK) toNormal(values.subarray(start, start + BLOCK));
    if (count % BLOCK) {
      const last = values.subarray(count - BLOCK);
      last.set(last.map(() => this.#uniform()));
      toNormal(last);
    }
    return values;
  }

  #uniform() {
    const state = this.#state;
    const at = this.#next;
    this.#next = (at + 1) % WORDS;
    const joined = (state[at] & 0x80000000) | (state[this.#next] & 0x7fffffff);
    state[at] = state[(at + SHIFT) % WORDS] ^ (joined >>> 1) ^ (joined & 1 ? 0x9908b0df : 0);
    let word = state[at];
    word ^= word >>> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    word ^= word >>> 18;
    return (word & 0xffffff) / 2 ** 24;
  }
}

/** @param {Float32Array} block */
function toNormal(block) {
  for (let at = 0; at < BLOCK / 2; at++) {
    const radius = Math.sqrt(-2 * Math.log(1 - block[at]));
    const angle = 2 * Math.PI * block[at + BLOCK / 2];
    block[at] = radius * Math.cos(angle);
    block[at + BLOCK / 2] = radius * Math.sin(angle);
  }
}
