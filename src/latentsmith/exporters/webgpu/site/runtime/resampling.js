// Lanczos resampling, as `sample` has it from Pillow. A browser's own scaling differs from one browser to the next.

const LOBES = 3;

/** @typedef {{ first: number, weights: Float32Array }} Filter The source pixels that make one pixel of the result. */

/** @param {number} x */
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/**
 * For scaling the middle `span` of a line of `length` pixels to `count` pixels.
 * @param {number} length
 * @param {number} span It need not be whole.
 * @param {number} count
 * @returns {Filter[]}
 */
export function filtersFor(length, span, count) {
  const stride = span / count;
  const spread = Math.max(stride, 1);
  return Array.from({ length: count }, (_, place) => {
    const centre = (length - span) / 2 + (place + 0.5) * stride;
    const first = Math.max(Math.round(centre - LOBES * spread), 0);
    const end = Math.min(Math.round(centre + LOBES * spread), length);
    const weights = Float32Array.from({ length: end - first }, (_, tap) => {
      const distance = (first + tap + 0.5 - centre) / spread;
      return sinc(distance) * sinc(distance / LOBES);
    });
    const total = weights.reduce((sum, weight) => sum + weight);
    return { first, weights: weights.map((weight) => weight / total) };
  });
}

/**
 * Filters each row of an opaque image, and writes it as a column of `target`. Twice over, that scales both ways.
 * @param {ImageData} source
 * @param {Filter[]} filters One for each row of the target.
 * @param {ImageData} target
 * @param {number} [left] The target's column for the source's first row.
 */
export function rowsToColumns({ data, width, height }, filters, target, left = 0) {
  const { data: result, width: across } = target;
  for (let row = 0; row < height; row++) {
    for (let place = 0; place < filters.length; place++) {
      const { first, weights } = filters[place];
      let red = 0;
      let green = 0;
      let blue = 0;
      for (let tap = 0, at = 4 * (row * width + first); tap < weights.length; tap++, at += 4) {
        red += weights[tap] * data[at];
        green += weights[tap] * data[at + 1];
        blue += weights[tap] * data[at + 2];
      }
      const to = 4 * (place * across + left + row);
      result[to] = red; // This clamps and rounds.
      result[to + 1] = green;
      result[to + 2] = blue;
      result[to + 3] = 255;
    }
  }
}
