// The two ways of cutting a word into tokens.

/** @import { BytePairs, Unigrams } from "./types.js" */

const UNKNOWN_PENALTY = 10; // SentencePiece's: how much less likely than its rarest token an unknown letter is.

/**
 * Byte-pair encoding (Sennrich et al. 2016): join the best-ranked pair of neighbours until none is ranked.
 * @param {BytePairs} model
 * @returns {(word: string) => number[]}
 */
export function bytePairModel(model) {
  const ids = new Map(Object.entries(model.vocab));
  const ranks = new Map(model.merges.map(([left, right], rank) => [`${left.length} ${left}${right}`, rank]));
  const unknown = model.unk_token === null ? undefined : ids.get(model.unk_token);
  return (word) => {
    const whole = model.ignore_merges ? ids.get(word) : undefined;
    if (whole !== undefined) return [whole];
    const letters = Array.from(word);
    letters[letters.length - 1] += model.end_of_word_suffix ?? "";
    const symbols = letters.filter((letter) => ids.has(letter) || unknown !== undefined);
    const rankAt = (/** @type {number} */ at) =>
      (at + 1 < symbols.length ? ranks.get(`${symbols[at].length} ${symbols[at]}${symbols[at + 1]}`) : undefined) ??
      Infinity;
    const pairs = symbols.map((_, at) => rankAt(at));
    for (;;) {
      const best = pairs.reduce((least, rank, at) => (rank < pairs[least] ? at : least), 0);
      if (!Number.isFinite(pairs[best])) break;
      symbols.splice(best, 2, symbols[best] + symbols[best + 1]);
      pairs.splice(best, 2, rankAt(best));
      if (best > 0) pairs[best - 1] = rankAt(best - 1);
    }
    const isFused = (/** @type {number} */ at) => model.fuse_unk && at > 0 && !ids.has(symbols[at - 1]);
    return symbols.flatMap((symbol, at) => ids.get(symbol) ?? (isFused(at) ? undefined : unknown) ?? []);
  };
}

/**
 * The unigram model (Kudo 2018): the likeliest cutting, by Viterbi's algorithm. A run of unknown letters is one token.
 * @param {Unigrams} model
 * @returns {(word: string) => number[]}
 */
export function unigramModel({ vocab, unk_id: unknown }) {
  const ids = new Map(vocab.map(([token], id) => [token, id]));
  const longest = vocab.reduce((most, [token]) => Math.max(most, token.length), 1);
  const unknownScore = vocab.reduce((least, [, score]) => Math.min(least, score), 0) - UNKNOWN_PENALTY;
  return (word) => {
    const letters = Array.from(word);
    // The best way to reach each place: its score, and its last token.
    const best = [{ score: 0, start: 0, id: unknown }];
    for (let start = 0; start < letters.length; start++) {
      let token = "";
      for (let end = start + 1; end <= Math.min(start + longest, letters.length); end++) {
        token += letters[end - 1];
        const id = ids.get(token);
        if (id === undefined && end > start + 1) continue;
        const score = best[start].score + (id === undefined ? unknownScore : vocab[id][1]);
        if (!best[end] || score > best[end].score) best[end] = { score, start, id: id ?? unknown };
      }
    }
    const tokens = [];
    for (let end = letters.length; end > 0; end = best[end].start) {
      if (best[end].id !== unknown || tokens.at(-1) !== unknown) tokens.push(best[end].id);
    }
    return tokens.reverse();
  };
}
