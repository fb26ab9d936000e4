// Attention with a running softmax (Milakov and Gimelshein 2018; Dao et al. 2022), so its matrix is never stored.
//
// It works on blocks of four queries, and every vector here runs over those four: a block of scores has one for each
// of four keys, and a block of sums one for each of four features. `fetch` gives the bias or mask, in rows of keys.
// A head is DEPTH vectors deep, and is summed in PASSES slices of SLICE vectors. Scores are in bits, for `exp2`.

// Strides and starts count vectors of four.
struct Settings {
  heads: u32,  // Of each image. A head's number runs on from one image to the next.
  queries: u32,
  keys: u32,
  scale: f32,
  query_start: u32,
  query_image: u32,
  query_head: u32,
  query_token: u32,
  key_start: u32,
  key_image: u32,
  key_head: u32,
  key_token: u32,
  value_start: u32,
  value_image: u32,
  value_head: u32,
  value_token: u32,
}

const MASKED = -1e30;
const LOWEST_PEAK = -1e29;  // Above MASKED, so that a query that may see no key gives zeros, as in PyTorch.
const BITS = 1.442695041;  // In a nat.
const SLACK = 8.0;  // Bits by which a score may pass the peak before the sums are scaled down.

// Where a head's first query, key and value lie.
struct Head {
  number: u32,
  query: u32,
  key: u32,
  value: u32,
}

fn head_of(number: u32) -> Head {
  let s = job.settings;
  var image = number;
  let head = take(&image, s.heads);
  return Head(
    number,
    s.query_start + image * s.query_image + head * s.query_head,
    s.key_start + image * s.key_image + head * s.key_head,
    s.value_start + image * s.value_image + head * s.value_head,
  );
}

// Those past the end repeat the last.
fn four_tokens(first: u32, count: u32) -> vec4u {
  return min(first + vec4u(0, 1, 2, 3), vec4u(count - 1));
}

// As they are stored. `in_bits` scales them, or their scores.
fn query_block(head: Head, first: u32, step: u32) -> mat4x4f {
  let at = head.query + step + four_tokens(first, job.settings.queries) * job.settings.query_token;
  return transpose(mat4x4f(vec4f(query[at.x]), vec4f(query[at.y]), vec4f(query[at.z]), vec4f(query[at.w])));
}

fn in_bits(block: mat4x4f) -> mat4x4f {
  return job.settings.scale * BITS * block;
}

// `query_block * key_block` is a block of scores.
fn key_block(head: Head, first: u32, step: u32) -> mat4x4f {
  let at = head.key + step + four_tokens(first, job.settings.keys) * job.settings.key_token;
  return mat4x4f(vec4f(key[at.x]), vec4f(key[at.y]), vec4f(key[at.z]), vec4f(key[at.w]));
}

// `shares * value_block` is a block of sums.
fn value_block(head: Head, first: u32, step: u32) -> mat4x4f {
  let at = head.value + min(step, DEPTH - 1) + four_tokens(first, job.settings.keys) * job.settings.value_token;
  return transpose(mat4x4f(vec4f(value[at.x]), vec4f(value[at.y]), vec4f(value[at.z]), vec4f(value[at.w])));
}

fn added_column(sum: vec4f, a: mat4x4f, b: vec4f) -> vec4f {
  return fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sum))));
}

// `sum + a * b`, in nothing but multiply-adds.
fn added(sum: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
  return mat4x4f(
    added_column(sum[0], a, b[0]),
    added_column(sum[1], a, b[1]),
    added_column(sum[2], a, b[2]),
    added_column(sum[3], a, b[3]),
  );
}

// What the scores start from: the bias, with keys past the end hidden.
fn starting_scores(head: Head, first_query: u32, first_key: u32) -> mat4x4f {
  let s = job.settings;
  let at = (head.number * s.queries + four_tokens(first_query, s.queries)) * 4 * blocks_of(s.keys, 4) + first_key;
  let is_real = first_key + vec4u(0, 1, 2, 3) < vec4u(s.keys);
  return transpose(mat4x4f(
    select(vec4f(MASKED), BITS * max(fetch(at.x), vec4f(MASKED)), is_real),
    select(vec4f(MASKED), BITS * max(fetch(at.y), vec4f(MASKED)), is_real),
    select(vec4f(MASKED), BITS * max(fetch(at.z), vec4f(MASKED)), is_real),
    select(vec4f(MASKED), BITS * max(fetch(at.w), vec4f(MASKED)), is_real),
  ));
}

fn peak_of(scores: mat4x4f) -> vec4f {
  return max(max(scores[0], scores[1]), max(scores[2], scores[3]));
}

// The bound keeps the exponent within the range where every GPU computes it.
fn share_of(score: vec4f, peak: vec4f) -> vec4f {
  return exp2(max(score - peak, vec4f(-100)));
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
fn finish_block(head: Head, first: u32, step: u32, sums: mat4x4f, total: vec4f) {
  if step >= DEPTH { return; }
  let s = job.settings;
  var image = head.number;
  let place = take(&image, s.heads);
  var rest = transpose(scaled(sums, 1 / max(total, vec4f(0.5))));
  for (var token = first; token < min(first + 4, s.queries); token++) {
    finish(4 * (((image * s.queries + token) * s.heads + place) * DEPTH + step), rest[0]);
    rest = mat4x4f(rest[1], rest[2], rest[3], rest[0]);
  }
}
