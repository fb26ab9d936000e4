// Attention with a running softmax (Milakov and Gimelshein 2018; Dao et al. 2022), so its matrix is never stored.
//
// It works on blocks of four queries, and every vector here runs over those four: a block of scores has one for each
// of four keys, and a block of sums one for each of four features. `fetch` gives the bias or mask, in rows of keys.
// A head is DEPTH vectors deep, and is summed in PASSES slices of SLICE vectors.

// Strides and starts count vectors of four.
struct Settings {
  heads: u32,
  queries: u32,
  keys: u32,
  scale: f32,
  query_start: u32,
  query_head: u32,
  query_token: u32,
  key_start: u32,
  key_head: u32,
  key_token: u32,
  value_start: u32,
  value_head: u32,
  value_token: u32,
}

const MASKED = -1e30;
const LOWEST_PEAK = -1e29;  // Above MASKED, so that a query that may see no key gives zeros, as in PyTorch.

// Those past the end repeat the last.
fn four_tokens(first: u32, count: u32) -> vec4u {
  return min(first + vec4u(0, 1, 2, 3), vec4u(count - 1));
}

fn query_block(head: u32, first: u32, step: u32) -> mat4x4f {
  let s = job.settings;
  let at = s.query_start + head * s.query_head + step + four_tokens(first, s.queries) * s.query_token;
  return s.scale * transpose(mat4x4f(vec4f(query[at.x]), vec4f(query[at.y]), vec4f(query[at.z]), vec4f(query[at.w])));
}

// `query_block * key_block` is a block of scores.
fn key_block(head: u32, first: u32, step: u32) -> mat4x4f {
  let s = job.settings;
  let at = s.key_start + head * s.key_head + step + four_tokens(first, s.keys) * s.key_token;
  return mat4x4f(vec4f(key[at.x]), vec4f(key[at.y]), vec4f(key[at.z]), vec4f(key[at.w]));
}

// `shares * value_block` is a block of sums.
fn value_block(head: u32, first: u32, step: u32) -> mat4x4f {
  let s = job.settings;
  let at = s.value_start + head * s.value_head + min(step, DEPTH - 1) + four_tokens(first, s.keys) * s.value_token;
  return transpose(mat4x4f(vec4f(value[at.x]), vec4f(value[at.y]), vec4f(value[at.z]), vec4f(value[at.w])));
}

// What the scores start from: the bias, with keys past the end hidden.
fn starting_scores(head: u32, first_query: u32, first_key: u32) -> mat4x4f {
  let s = job.settings;
  let at = (head * s.queries + four_tokens(first_query, s.queries)) * 4 * blocks_of(s.keys, 4) + first_key;
  let is_real = first_key + vec4u(0, 1, 2, 3) < vec4u(s.keys);
  return transpose(mat4x4f(
    select(vec4f(MASKED), fetch(at.x), is_real),
    select(vec4f(MASKED), fetch(at.y), is_real),
    select(vec4f(MASKED), fetch(at.z), is_real),
    select(vec4f(MASKED), fetch(at.w), is_real),
  ));
}

fn peak_of(scores: mat4x4f) -> vec4f {
  return max(max(scores[0], scores[1]), max(scores[2], scores[3]));
}

// The bound keeps the exponent within the range where every GPU computes it.
fn share_of(score: vec4f, peak: vec4f) -> vec4f {
  return exp(max(score - peak, vec4f(-80)));
}

fn shares_of(scores: mat4x4f, peak: vec4f) -> mat4x4f {
  return mat4x4f(share_of(scores[0], peak), share_of(scores[1], peak), share_of(scores[2], peak), share_of(scores[3], peak));
}

fn total_of(shares: mat4x4f) -> vec4f {
  return shares[0] + shares[1] + shares[2] + shares[3];
}

fn scaled(sums: mat4x4f, factors: vec4f) -> mat4x4f {
  return mat4x4f(sums[0] * factors, sums[1] * factors, sums[2] * factors, sums[3] * factors);
}

// A total is at least 1, which is the peak's own share, unless every key was hidden.
fn finish_block(head: u32, first: u32, step: u32, sums: mat4x4f, total: vec4f) {
  if step >= DEPTH { return; }
  var rest = transpose(scaled(sums, 1 / max(total, vec4f(0.5))));
  for (var token = first; token < min(first + 4, job.settings.queries); token++) {
    finish(4 * ((token * job.settings.heads + head) * DEPTH + step), rest[0]);
    rest = mat4x4f(rest[1], rest[2], rest[3], rest[0]);
  }
}
