// The normalisers of tokenizer.json that CLIP, T5 and language models use.

/** @import { Normalizer } from "./types.js" */

/**
 * @param {Normalizer} step
 * @returns {(text: string) => string}
 */
export function normalizerOf(step) {
  switch (step.type) {
    case "Lowercase": // Letter by letter, so that a sigma at the end of a word is not given its final form.
      return (text) => Array.from(text, (letter) => letter.toLowerCase()).join("");
    case "Replace": {
      const pattern = new RegExp(step.pattern, "gu");
      return (text) => text.replace(pattern, () => step.content);
    }
    case "Strip":
      return (text) => {
        const rest = step.strip_left ? text.replace(/^\p{White_Space}+/u, "") : text;
        return step.strip_right ? rest.replace(/\p{White_Space}+$/u, "") : rest;
      };
    case "Precompiled":
      return precompiled(step.precompiled_charsmap);
    default:
      return (text) => text.normalize(step.type);
  }
}

/**
 * SentencePiece's table of replacements: its length, a double-array trie over UTF-8, and then the strings.
 * @param {string} base64
 */
function precompiled(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const trieBytes = new DataView(bytes.buffer).getUint32(0, true);
  const units = new Uint32Array(bytes.buffer, 4, trieBytes / 4);
  const strings = bytes.subarray(4 + trieBytes);
  const children = (/** @type {number} */ at) => at ^ ((units[at] >>> 10) << ((units[at] & 0x200) >>> 6));

  /**
   * The replacement for the shortest start of `key` that has one.
   * @param {Uint8Array} key
   */
  function replacement(key) {
    let at = children(0);
    for (const byte of key) {
      const unit = units[at ^ byte];
      if (!byte || (unit & 0x800000ff) !== byte) return undefined;
      at = children(at ^ byte);
      if (unit & 0x100) {
        const start = units[at] & 0x7fffffff;
        return new TextDecoder("utf-8", { ignoreBOM: true }).decode(strings.subarray(start, strings.indexOf(0, start)));
      }
    }
    return undefined;
  }

  // As the tokenizers library has it: a grapheme of under six bytes is tried whole, and otherwise letter by letter.
  const encoder = new TextEncoder();
  const segmenter = new Intl.Segmenter();
  const replace = (/** @type {string} */ grapheme) => {
    const key = encoder.encode(grapheme);
    const whole = key.length < 6 ? replacement(key) : undefined;
    return whole ?? Array.from(grapheme, (letter) => replacement(encoder.encode(letter)) ?? letter).join("");
  };
  return (/** @type {string} */ text) =>
    Array.from(segmenter.segment(text), ({ segment }) => replace(segment)).join("");
}
