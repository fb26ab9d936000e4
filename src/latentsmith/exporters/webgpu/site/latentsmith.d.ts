/** Generates images with a diffusion model that latentsmith has compiled to WebGPU. */

/** What went wrong. The error's message says so in words, with what to try. */
export type ErrorCode =
  "no-webgpu" | "out-of-memory" | "device-lost" | "gpu" | "network" | "storage" | "damaged" | "format" | "input";

export class LatentsmithError extends Error {
  constructor(code: ErrorCode, message: string, options?: ErrorOptions);
  readonly code: ErrorCode;
}

export type Sampler = "euler" | "euler-a" | "dpmpp-2m" | "ddim" | "lcm";
export type Variant = "register" | "workgroup" | (string & {});
export type Precision = "float32" | "float16";
/** The most memory to use, the GPU's and the page's together: "low" is 1.2 GB, "high" is no limit, and a number is bytes. */
export type Memory = "auto" | "low" | "high" | number;
/** Tensors by name, each flat, in row-major order. */
export type Tensors = Record<string, Float32Array>;

/** A Blob or File in a format that the browser reads, an ImageBitmap, an ImageData, a canvas or a loaded image. */
export type Picture = ImageBitmapSource;

export interface LoadOptions {
  /** Called as the weights arrive, in bytes. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  signal?: AbortSignal;
  /** Where the weight parts are, in place of what the export says. */
  weightsUrl?: string;
  /** Whether to keep the weights in the browser's cache storage, where it allows. True by default. */
  cache?: boolean;
  /** The heavy kernels to use: one of `tuning().variants`. By default they are timed once, and the winners remembered. */
  variant?: Variant;
  /**
   * How activations are stored. By default a stage uses float16 where the export and the device allow it, once it has
   * matched float32's results there, and unless it is slower. "float16" uses it even if it is slower, and is refused
   * without `shader-f16`. A stage whose result is not finite goes on in float32.
   */
  precision?: Precision;
  /**
   * A model that needs more runs in the low-memory mode: it holds one stage's weights at a time, or as many of them as
   * fit, and reads the rest from cache storage at each step. "auto", the default, sets a limit on phones, tablets and
   * small computers, and after an allocation has failed. A limit that cannot be kept gives the least that is possible,
   * which `forecast` tells.
   */
  memory?: Memory;
}

export interface ForecastOptions extends Pick<LoadOptions, "signal" | "weightsUrl" | "cache" | "memory"> {
  /** One of the export's sizes. By default the first. */
  size?: string;
}

/** What `load` and `generate` would need on this device. Amounts are in bytes. */
export interface Forecast {
  /** What is still to be downloaded. At 0 the model loads offline. */
  download: number;
  /** What the first starting or reference image would download besides. */
  pictureDownload: number;
  /** What the model takes in cache storage. */
  storage: number;
  /** Whether there is cache storage, with room for the download. */
  canKeep: boolean;
  /** An estimate of the peak, the GPU's and the page's together. */
  memory: number;
  isLowMemory: boolean;
  /** Whether it is likely to run. Browsers do not tell how much memory is free. */
  fits: boolean;
  /** What stands in the way, and what to try, in words for a visitor. */
  warning: string | null;
}

export interface StageOptions {
  /** One of the export's sizes, as "WIDTHxHEIGHT". By default the first. */
  size?: string;
  /** Aborting it rejects with its reason, within about a fifth of a second. */
  signal?: AbortSignal;
}

export interface Step {
  /** How many steps are done, from 1 to `steps`. */
  step: number;
  steps: number;
  /** A rough view of the finished image, with a pixel for each latent cell. */
  preview: ImageData;
}

export interface GenerateOptions extends StageOptions {
  prompt: string;
  /** What to steer away from. Used only where `info.takesNegative`, with guidance above 1. */
  negative?: string;
  /** Gives the noise of PyTorch's CPU generator with this seed. 0 by default. */
  seed?: number | bigint;
  steps?: number;
  guidance?: number;
  sampler?: Sampler;
  /**
   * A picture to start from in place of pure noise, where `info.takesInitImage`. It is fitted as by `fitImage`. With no
   * `size`, it or else the first reference chooses the size that is nearest in shape.
   */
  initImage?: Picture;
  /** How much of `initImage` to replace: over 0, and up to 1. It is also the share of the steps taken. */
  strength?: number;
  /** Pictures to edit or to take content from, at most `info.references`. Each is fitted to the size. */
  references?: Picture[];
  onStep?: (step: Step) => void;
}

export interface Info {
  name: string;
  /** The model that it was made from. */
  base: string;
  family: string;
  /** The words that a prompt needs, for what the model was trained on to appear. */
  triggers: string[];
  /** Prompts to try. */
  examples: string[];
  bits: number;
  /** Of the weights that `load` downloads. */
  bytes: number;
  /** Of those that are downloaded when a picture is first given. */
  imageEncoderBytes: number;
  sizes: string[];
  /** The shape of the latents at each of the sizes: 1, channels, height and width. */
  latents: number[][];
  /** The most steps that each sampler can take. */
  samplers: Partial<Record<Sampler, number>>;
  defaults: { steps: number; guidance: number; sampler: Sampler; strength: number };
  takesGuidance: boolean;
  takesNegative: boolean;
  takesInitImage: boolean;
  /** The most reference images that it takes. */
  references: number;
  /** Whether it was trained to work from reference images, and so should be given some. */
  isEdit: boolean;
}

export interface Check {
  name: string;
  /** Signal to error against PyTorch, or null where the match must be exact. */
  decibels: number | null;
  milliseconds: number;
  /** What is wrong, or null if it passed. */
  fault: string | null;
  /** How the stage stored its activations. Absent for tokenizers and noise. */
  precision?: Precision;
  /** The variant that was asked for. */
  variant?: Variant;
  /** The kernel that ran, for each kind that has several. */
  variants?: Record<string, string>;
}

export interface TestOptions {
  signal?: AbortSignal;
  onCheck?: (check: Check) => void;
  /** The heavy kernels to test, in place of those that the model uses. */
  variant?: Variant;
  /** The precision to test, in place of that which the model uses. A stage that has only float32 is tested in that. */
  precision?: Precision;
  /** Test every precision and kernel that this device offers, as `latentsmith verify` does. A stage then has several checks. */
  exhaustive?: boolean;
}

export interface Speed {
  adapter: string;
  /** The optional features that the device was opened with. */
  features: string[];
  size: string;
  precision: Precision;
  /** The denoiser's kernel for each kind that has several. */
  variants: Record<string, string>;
  /** Of the denoiser in a step, at the export's own guidance: 1 or 2. */
  passes: number;
  secondsPerStep: number;
  gflops: number;
  /** All of this, as lines to paste. */
  text: string;
}

export interface Tuning {
  /** The optional WebGPU features in use. */
  features: string[];
  /** The variants of the heavy kernels that this export has, and this device can run. */
  variants: Variant[];
  /** The fastest kernel that matched the plain one, for each kind of work that has been tuned so far. */
  chosen: { kind: string; kernel: string; gflops: number }[];
  /** Kernels that did not compile on this device, or gave other results than the plain one. */
  passedOver: { kind: string; kernel: string; reason: string }[];
}

export interface Adapter {
  name: string;
  /** Whether the CPU stands in for a GPU, which is too slow for all but tiny models. */
  isEmulated: boolean;
}

export interface Model {
  readonly info: Info;
  readonly adapter: Adapter;
  /** Whether it is in the low-memory mode. It may enter it when an allocation fails. */
  readonly isLowMemory: boolean;
  generate(options: GenerateOptions): Promise<ImageData>;
  /** The model reads only the first `limit` of a prompt's tokens. */
  countTokens(prompt: string): { tokens: number; limit: number };
  /** A prompt to its conditioning: `hidden`, and `pooled` or `text_mask` where the model has one. */
  textEncoder(prompt: string, options?: Pick<StageOptions, "signal">): Promise<Tensors>;
  /** Pixels, as `decoder` gives them, to the `mean` of their latents, and their `std` if the model draws from it. */
  imageEncoder(pixels: Float32Array, options?: StageOptions): Promise<Tensors>;
  /**
   * `latents` (channels first), `time` and the conditioning, to one prediction with no guidance against another. The
   * latents of any references are `reference_0` and onwards. A flow map also takes the `target_time` of its step.
   */
  denoiser(inputs: Record<string, Float32Array | number>, options?: StageOptions): Promise<Float32Array>;
  /** Normalised latents to pixels: three planes, in about [-1, 1]. */
  decoder(latents: Float32Array, options?: StageOptions): Promise<Float32Array>;
  /** Runs and times each stage, and compares it with the results that PyTorch gave. */
  test(options?: TestOptions): Promise<Check[]>;
  /** Which kernels this device uses. */
  tuning(): Tuning;
  /** Times the steps of an image, once they are compiled and tuned: two steps, or about a second of them. */
  benchmark(options?: StageOptions): Promise<Speed>;
  /** Gives the GPU's memory back. The model cannot be used afterwards. */
  dispose(): void;
}

/** What the export in the folder at `url` can do. It needs no GPU, and downloads no weights. */
export function describe(url?: string | URL): Promise<Info>;

/** Whether the export in the folder at `url` is likely to fit. It needs no GPU, and downloads no weights. */
export function forecast(url?: string | URL, options?: ForecastOptions): Promise<Forecast>;

/** The GPU that `load` would use. It rejects with the code "no-webgpu" if there is none. */
export function describeAdapter(): Promise<Adapter>;

/**
 * A picture as the model sees it: upright, in sRGB, on white, scaled to cover a size and cut about its centre. Of
 * several sizes, such as `info.sizes`, it takes the first that is nearest in shape. It needs no GPU.
 */
export function fitImage(
  picture: Picture,
  sizes: string | string[],
  options?: Pick<StageOptions, "signal">,
): Promise<ImageData>;

/** Downloads the export in the folder at `url` to the GPU. */
export function load(url?: string | URL, options?: LoadOptions): Promise<Model>;
