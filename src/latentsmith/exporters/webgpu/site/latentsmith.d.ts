/** Generates images with a diffusion model that latentsmith has compiled to WebGPU. */

/** What went wrong. The error's message says so in words, with what to try. */
export type ErrorCode =
  "no-webgpu" | "out-of-memory" | "device-lost" | "gpu" | "network" | "damaged" | "format" | "input";

export class LatentsmithError extends Error {
  constructor(code: ErrorCode, message: string, options?: ErrorOptions);
  readonly code: ErrorCode;
}

export type Sampler = "euler" | "euler-a" | "dpmpp-2m" | "ddim" | "lcm";
export type Variant = "register" | "workgroup";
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
  /** The heavy kernels to use. By default both are timed once on this device, and the winners remembered. */
  variant?: Variant;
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
  /** How much of `initImage` to replace: over 0, and up to 1. It is also the share of the steps taken. 0.75 by default. */
  strength?: number;
  /** Pictures to edit or to take content from, at most `info.references`. Each is fitted to the size. */
  references?: Picture[];
  onStep?: (step: Step) => void;
}

export interface Info {
  name: string;
  family: string;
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
  defaults: { steps: number; guidance: number; sampler: Sampler };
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
}

export interface TestOptions {
  signal?: AbortSignal;
  onCheck?: (check: Check) => void;
  /** The heavy kernels to test, in place of those that the model uses. */
  variant?: Variant;
}

export interface Adapter {
  name: string;
  /** Whether the CPU stands in for a GPU, which is too slow for all but tiny models. */
  isEmulated: boolean;
}

export interface Model {
  readonly info: Info;
  readonly adapter: Adapter;
  generate(options: GenerateOptions): Promise<ImageData>;
  /** A prompt to its conditioning: `hidden`, and `pooled` where the model has one. */
  textEncoder(prompt: string, options?: Pick<StageOptions, "signal">): Promise<Tensors>;
  /** Pixels, as `decoder` gives them, to the `mean` of their latents, and their `std` if the model draws from it. */
  imageEncoder(pixels: Float32Array, options?: StageOptions): Promise<Tensors>;
  /**
   * `latents` (channels first), `time` and the conditioning, to one prediction with no guidance against another. The
   * latents of any references are `reference_0` and onwards.
   */
  denoiser(inputs: Record<string, Float32Array | number>, options?: StageOptions): Promise<Float32Array>;
  /** Normalised latents to pixels: three planes, in about [-1, 1]. */
  decoder(latents: Float32Array, options?: StageOptions): Promise<Float32Array>;
  /** Runs and times each stage, and compares it with the results that PyTorch gave. */
  test(options?: TestOptions): Promise<Check[]>;
  /** Gives the GPU's memory back. The model cannot be used afterwards. */
  dispose(): void;
}

/** What the export in the folder at `url` can do. It needs no GPU, and downloads no weights. */
export function describe(url?: string | URL): Promise<Info>;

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
