/** @param {number} bytes */
export const inWords = (bytes) => (bytes < 1e9 ? `${Math.ceil(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/** @param {number[]} shape */
export const sizeOf = (shape) => shape.reduce((product, side) => product * side, 1);

/** @param {number} bits Of a finite float16. */
export function fromHalf(bits) {
  const exponent = (bits >> 10) & 31;
  const magnitude = exponent ? (1024 + (bits & 1023)) * 2 ** (exponent - 25) : (bits & 1023) * 2 ** -24;
  return bits >> 15 ? -magnitude : magnitude;
}

/** @param {number} value Within the range of float16. Gives the bits of the nearest. */
export function toHalf(value) {
  const exponent = Math.max(Math.floor(Math.log2(Math.abs(value))), -14);
  return (value < 0 ? 0x8000 : 0) | (1024 * (exponent + 14) + Math.round(Math.abs(value) * 2 ** (10 - exponent)));
}

const MAX_DECIBELS = 200;

/**
 * The signal over the error. A result that is not a number gets the lowest mark.
 * @param {ArrayLike<number>} found
 * @param {ArrayLike<number>} wanted
 */
export function decibelsOf(found, wanted) {
  let signal = 0;
  let error = 0;
  for (let at = 0; at < wanted.length; at++) {
    signal += wanted[at] ** 2;
    error += (found[at] - wanted[at]) ** 2;
  }
  if (error === 0) return MAX_DECIBELS;
  const decibels = 10 * Math.log10(signal / error);
  return Number.isFinite(decibels) ? Math.round(10 * decibels) / 10 : -MAX_DECIBELS;
}
