/** The files that the exporter writes, in format 2. What format 1 lacks is optional. */

import type { Info, Sampler } from "../latentsmith.js";

/** A file of at most 24 MiB among the weights, named by its hash. Longer data is a list of parts. */
export interface Part {
  sha256: string;
  bytes: number;
}

export interface Stage {
  name: string;
  network: string;
  /** The path of its `Program`. */
  program: string;
  /** Floating-point operations in one run. */
  cost: number;
  /** Float32 inputs, and what PyTorch gives for them. */
  check: Record<"inputs" | "outputs", Record<string, Part[]>>;
  /** Of a denoiser, the stage that takes both passes of guidance as one batch. */
  pair?: Stage;
}

export interface Size {
  width: number;
  height: number;
  /** Their shape: 1, channels, height and width. */
  latents: number[];
  /** The denoiser's conditioning besides the text. */
  settings: Record<"prompt" | "negative", Record<string, number[]>>;
  /** The rows of the schedule for 1 step, then for 2, and so on, with how many each has. */
  schedules: Partial<Record<Sampler, { lengths: number[]; rows: Part[] }>>;
  denoiser: Stage;
  /** The denoiser with one reference image of this size, with two, and so on: the inputs `reference_0` and onwards. */
  withReferences?: Stage[];
  sampler: Stage;
  decoder: Stage;
  /** From `pixels` to the `mean` of their latents, and their `std` if the model draws from it. */
  imageEncoder?: Stage;
}

export interface Network {
  /** Each is one GPU buffer. */
  banks: Part[][];
  /** It stays on the CPU, and each of its parts has whole rows of float16. */
  table: Part[];
  /** Whether it is downloaded only when it is first needed. */
  lazy?: boolean;
  quantizedDecibels?: number;
}

export interface Manifest {
  format: number;
  target: "webgpu";
  /** The SHA-256 of each file but the parts, by its path, with any CRLF read as LF. */
  files: Record<string, string>;
  software: { name: string; version: string };
  /** The page's title. */
  name: string;
  triggers?: string[];
  examples?: string[];
  base: string;
  family: string;
  loras: { name: string; strength: number; sha256: string }[];
  bits: number;
  weightsUrl: string;
  defaults: Omit<Info["defaults"], "strength">;
  guided: "against negative" | "as input" | "never";
  /** Whether an empty negative prompt stands for zeros. */
  zeroNegative: boolean;
  /** The names of a schedule's columns. */
  columns: string[];
  /**
   * Whether the share of the steps that a strength leaves is rounded up. For a consistency model, the rows of all the
   * steps that it was distilled on.
   */
  shortening?: { roundsUp: boolean; distilled?: Part[] };
  /** Whether it was trained to work from reference images. */
  isEdit?: boolean;
  /** Some of PyTorch's noise, to check ours by. */
  noise: { seed: number; values: number[] };
  networks: Record<string, Network>;
  encoders: (Stage & { tokenizer: Part[] })[];
  sizes: Size[];
}

export interface Port {
  slot: number;
  shape: number[];
  /** Set where it takes rows of the network's table: the name of the ids that choose them. */
  ids?: string;
}

/** Its source is `code`, the `libraries`, and any one of the `variants`. Shaders of one `kind` are tuned as one. */
export interface Shader {
  kind: string;
  code: string;
  libraries: string[];
  variants: string[];
}

/** shaders.json. Format 1 has each kernel as a file, and each shader in its program. */
export interface Shaders {
  /** By paths such as "kernels/linear.wgsl". */
  kernels: Record<string, string>;
  shaders: Shader[];
}

export interface Dispatch {
  shader: number;
  /** Slots, and after the last slot, banks. */
  bindings: number[];
  /** The words of `Job` in common.wgsl. */
  job: number[];
  /** Workgroups, for each variant. */
  groups: number[];
  cost: number;
}

export interface Program {
  /** The sizes of the scratch buffers, in bytes. */
  slots: number[];
  inputs: Record<string, Port>;
  outputs: Record<string, Port>;
  /** In its file, each is a place in the list of `Shaders`. */
  shaders: Shader[];
  dispatches: Dispatch[];
  /** Set if it can store activations in float16: the sizes of the slots then, and the decibels that PyTorch finds kept. */
  float16?: { slots: number[]; decibels: number };
}

/** The names with underscores are those of tokenizer.json. Patterns are JavaScript's. */
export type Normalizer =
  | { type: "NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase" }
  | { type: "Replace"; pattern: string; content: string }
  | { type: "Strip"; strip_left: boolean; strip_right: boolean }
  | { type: "Precompiled"; precompiled_charsmap: string };

export type PreTokenizer =
  | { type: "WhitespaceSplit" }
  | { type: "Split"; pattern: string; invert: boolean }
  | { type: "ByteLevel"; add_prefix_space: boolean; use_regex: boolean }
  | { type: "Metaspace"; replacement: string; prepend_scheme: "always" | "first" | "never"; split: boolean };

export interface BytePairs {
  type: "BPE";
  vocab: Record<string, number>;
  merges: [string, string][];
  unk_token: string | null;
  end_of_word_suffix: string | null;
  fuse_unk: boolean;
  ignore_merges: boolean;
}

export interface Unigrams {
  type: "Unigram";
  vocab: [string, number][];
  unk_id: number;
}

export interface AddedToken {
  id: number;
  content: string;
  lstrip: boolean;
  rstrip: boolean;
  normalized: boolean;
}

export interface TokenizerFile {
  /** The text before and after the prompt, and text that is taken out of it. */
  template: [string, string];
  removes: string;
  added: AddedToken[];
  normalizers: Normalizer[];
  preTokenizers: PreTokenizer[];
  model: BytePairs | Unigrams;
  /** The ids before and after the text's own. */
  opening: number[];
  closing: number[];
  length: number;
  padId: number;
  padsLeft: boolean;
  /** What Python gives for some awkward prompts. */
  probes: { text: string; ids: number[] }[];
}
