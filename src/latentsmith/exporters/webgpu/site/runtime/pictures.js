// Between the pictures that a browser has and the pixels of a model.

/** @import * as Api from "../latentsmith.js" */

import { LatentsmithError, requireInput } from "./errors.js";
import { filtersFor, rowsToColumns } from "./resampling.js";

const MAX_PIXELS = 200e6; // As for a dataset's images.
const MAX_SIDE = 32_767; // Of a canvas, in the browser that allows least.
const STRIP_PIXELS = 2 ** 20; // A picture is read a strip at a time: a phone has no canvas as large as its photographs.

/** @type {typeof Api.fitImage} */
export const fitImage = async (picture, sizes, { signal } = {}) => {
  const shapes = [sizes].flat().map(shapeOf);
  requireInput(shapes.length, "fitImage needs a size.");
  const bitmap = await decode(picture);
  try {
    const { width, height } = bitmap;
    requireInput(
      width * height <= MAX_PIXELS && Math.max(width, height) <= MAX_SIDE,
      `The picture is ${width}x${height}, and the most is ${MAX_PIXELS / 1e6} megapixels, with sides of ${MAX_SIDE}. ` +
        "Scale it down.",
    );
    const misfit = (/** @type {number[]} */ [across, down]) => Math.abs(Math.log((across * height) / (down * width)));
    const [across, down] = shapes.reduce((best, each) => (misfit(each) < misfit(best) ? each : best));
    return await cover(bitmap, across, down, signal);
  } finally {
    bitmap.close();
  }
};

/** @param {string} size */
function shapeOf(size) {
  requireInput(/^[1-9]\d{0,3}x[1-9]\d{0,3}$/.test(size), `A size is WIDTHxHEIGHT, such as "512x512", and not ${size}.`);
  return size.split("x").map(Number);
}

/**
 * The browser turns a photograph upright by its EXIF orientation, and applies its colour profile.
 * @param {Api.Picture} picture
 */
async function decode(picture) {
  try {
    return await createImageBitmap(picture);
  } catch (cause) {
    const name = picture instanceof File ? picture.name : "the picture";
    const advice =
      picture instanceof Blob
        ? "Give a whole JPEG, PNG or WebP file."
        : "Give a Blob, a File, an ImageBitmap, an ImageData, a canvas or an image that has loaded.";
    throw new LatentsmithError("input", `This browser cannot read ${name} as an image. ${advice}`, { cause });
  }
}

/**
 * On white, scaled to cover the size, and cut about its centre.
 * @param {ImageBitmap} bitmap
 * @param {number} across
 * @param {number} down
 * @param {AbortSignal} [signal]
 */
async function cover(bitmap, across, down, signal) {
  const { width, height } = bitmap;
  const stride = Math.min(width / across, height / down);
  const horizontal = filtersFor(width, stride * across, across);
  const vertical = filtersFor(height, stride * down, down);
  const [top, last] = [vertical[0].first, vertical[down - 1]];
  const turned = new ImageData(last.first + last.weights.length - top, across); // Only the rows that the result sees.
  const rows = Math.min(Math.ceil(STRIP_PIXELS / width), turned.width);
  const canvas = new OffscreenCanvas(width, rows);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (
    canvas.getContext("2d", { willReadFrequently: true })
  );
  context.fillStyle = "white";
  for (let done = 0; done < turned.width; done += rows) {
    if (done) await pause();
    signal?.throwIfAborted();
    context.fillRect(0, 0, width, rows);
    context.drawImage(bitmap, 0, -(top + done));
    rowsToColumns(readBack(context, width, Math.min(rows, turned.width - done)), horizontal, turned, done);
  }
  const result = new ImageData(across, down);
  const shifted = vertical.map(({ first, weights }) => ({ first: first - top, weights }));
  rowsToColumns(turned, shifted, result);
  return result;
}

/** Lets the page answer its user. A timer would wait a second in a tab that is hidden. */
const pause = () =>
  new Promise((resume) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resume(port1.close());
    port2.postMessage(null);
  });

/**
 * @param {OffscreenCanvasRenderingContext2D} context
 * @param {number} width
 * @param {number} height
 */
function readBack(context, width, height) {
  try {
    return context.getImageData(0, 0, width, height);
  } catch (cause) {
    const advice = "If it is from another site, that site must allow it with CORS. Otherwise try a smaller one.";
    throw new LatentsmithError("input", `This page is not given the picture's pixels. ${advice}`, { cause });
  }
}

/**
 * To red, green and blue planes, from -1 to 1.
 * @param {ImageData} image
 */
export function toPixels({ data, width, height }) {
  const area = width * height;
  return new Float32Array(3 * area).map((_, at) => data[4 * (at % area) + Math.floor(at / area)] / 127.5 - 1);
}

/**
 * @param {Float32Array} planes Red, green and blue, from -1 to 1.
 * @param {number} width
 * @param {number} height
 */
export function toImage(planes, width, height) {
  const image = new ImageData(width, height);
  const area = width * height;
  image.data.fill(255);
  for (let colour = 0; colour < 3; colour++) {
    for (let pixel = 0; pixel < area; pixel++) {
      image.data[4 * pixel + colour] = (planes[colour * area + pixel] / 2 + 0.5) * 255; // This clamps and rounds.
    }
  }
  return image;
}
