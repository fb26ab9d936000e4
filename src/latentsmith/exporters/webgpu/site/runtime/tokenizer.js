// A prompt to the ids that Python's tokenizer gives: added tokens, normalisers, pre-tokenizers, and then the model.

/** @import { Pipeline } from "./pipeline.js" */
/** @import { AddedToken, PreTokenizer, TokenizerFile } from "./types.js" */

import { normalizerOf } from "./normalizers.js";
import { bytePairModel, unigramModel } from "./subwords.js";

// GPT-2's words (Radford et al. 2019).
const WORDS =
  /'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

export class Tokenizer {
  /** @param {TokenizerFile} file */
  constructor(file) {
    this.file = file;
    const normalizers = file.normalizers.map(normalizerOf);
    this.normalize = (/** @type {string} */ text) => normalizers.reduce((result, step) => step(result), text);
    this.preTokenizers = file.preTokenizers.map(preTokenizerOf);
    this.subwords = file.model.type === "BPE" ? bytePairModel(file.model) : unigramModel(file.model);
    this.findRaw = finderOf(file.added.filter((token) => !token.normalized));
    this.findNormalized = finderOf(
      file.added
        .filter((token) => token.normalized)
        .map((token) => ({ ...token, content: this.normalize(token.content) })),
    );
  }

  /**
   * Cut or padded to the encoder's length.
   * @param {string} prompt
   */
  encode(prompt) {
    const { opening, closing, length, padId, padsLeft } = this.file;
    const room = length - opening.length - closing.length;
    const own = [];
    for (const id of this.#ids(prompt)) {
      if (own.push(id) === room) break;
    }
    const real = [...opening, ...own, ...closing];
    const start = padsLeft ? length - real.length : 0;
    const ids = new Float32Array(length).fill(padId);
    ids.set(real, start);
    return { ids, mask: new Float32Array(length).fill(1, start, start + real.length) };
  }

  /**
   * The prompt's own tokens, and how many of them fit, without those of the template.
   * @param {string} prompt
   */
  count(prompt) {
    const { opening, closing, length } = this.file;
    const [around, all] = ["", prompt].map((text) => Array.from(this.#ids(text)).length);
    return { tokens: all - around, limit: length - opening.length - closing.length - around };
  }

  /** @param {string} prompt */
  *#ids(prompt) {
    const text = this.file.template.join(prompt.toWellFormed().replaceAll(this.file.removes, ""));
    let isFirst = true;
    for (const raw of this.findRaw(text)) {
      for (const piece of typeof raw === "number" ? [raw] : this.findNormalized(this.normalize(raw))) {
        if (typeof piece === "number") yield piece;
        else for (const word of this.#words(piece, isFirst)) yield* this.subwords(word);
        isFirst = false;
      }
    }
  }

  /**
   * @param {string} piece
   * @param {boolean} isFirst
   */
  #words(piece, isFirst) {
    return this.preTokenizers.reduce(
      (words, step) => words.flatMap((word, place) => step(word, isFirst && place === 0)).filter(Boolean),
      [piece],
    );
  }
}

/**
 * For the encoder that has the least room to spare. One that gives only a pooled vector is not counted.
 * @param {Pipeline} pipeline
 * @param {string} prompt
 */
export const countTokens = ({ manifest, programs, tokenizers }, prompt) =>
  tokenizers
    .filter((_, index) => "hidden" in programs[manifest.encoders[index].name].outputs)
    .map((tokenizer) => tokenizer.count(prompt))
    .reduce((worst, each) => (each.tokens - each.limit > worst.tokens - worst.limit ? each : worst));

/**
 * A function that splits a text into the ids of these tokens, and the text between them.
 * @param {AddedToken[]} tokens
 * @returns {(text: string) => (string | number)[]}
 */
function finderOf(tokens) {
  const longestFirst = tokens.toSorted((first, second) => second.content.length - first.content.length);
  const byContent = new Map(tokens.map((token) => [token.content, token]));
  const literals = longestFirst.map(({ content }) => content.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  const pattern = new RegExp(`(${literals.join("|") || "(?!)"})`, "u");
  return (text) =>
    text.split(pattern).flatMap((piece, place, pieces) => {
      if (place % 2) return byContent.get(piece)?.id ?? [];
      const start = byContent.get(pieces[place - 1])?.rstrip ? piece.replace(/^\p{White_Space}+/u, "") : piece;
      const rest = byContent.get(pieces[place + 1])?.lstrip ? start.replace(/\p{White_Space}+$/u, "") : start;
      return /** @type {(string | number)[]} */ (rest ? [rest] : []);
    });
}

/**
 * @param {PreTokenizer} step
 * @returns {(word: string, isFirst: boolean) => string[]}
 */
function preTokenizerOf(step) {
  switch (step.type) {
    case "WhitespaceSplit":
      return (word) => word.split(/\p{White_Space}+/u);
    case "Split": {
      const pattern = new RegExp(step.pattern, "gu");
      return (word) => (step.invert ? (word.match(pattern) ?? []) : isolate(word, pattern));
    }
    case "Metaspace":
      return (word, isFirst) => {
        const { replacement, prepend_scheme: scheme } = step;
        const marked = word.replaceAll(" ", replacement);
        const isPrefixed = (scheme === "always" || (scheme === "first" && isFirst)) && !marked.startsWith(replacement);
        const whole = isPrefixed ? replacement + marked : marked;
        return step.split
          ? whole.split(replacement).map((each, place) => (place ? replacement + each : each))
          : [whole];
      };
    case "ByteLevel": {
      const letters = byteLetters();
      const spell = (/** @type {string} */ word) =>
        Array.from(new TextEncoder().encode(word), (b) => letters[b]).join("");
      return (word) => {
        const whole = step.add_prefix_space && !word.startsWith(" ") ? ` ${word}` : word;
        return (step.use_regex ? isolate(whole, WORDS) : [whole]).map(spell);
      };
    }
  }
}

/**
 * The matches, and the text between them.
 * @param {string} text
 * @param {RegExp} pattern
 */
function isolate(text, pattern) {
  const pieces = [];
  let end = 0;
  for (const match of text.matchAll(pattern)) {
    pieces.push(text.slice(end, match.index), match[0]);
    end = match.index + match[0].length;
  }
  return [...pieces, text.slice(end)];
}

/** A visible character for each byte: its own in Latin-1 if it has one, or else the next from U+0100. */
function byteLetters() {
  let spare = 256;
  return Array.from({ length: 256 }, (_, byte) => {
    const isVisible = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
    return String.fromCharCode(isVisible ? byte : spare++);
  });
}
