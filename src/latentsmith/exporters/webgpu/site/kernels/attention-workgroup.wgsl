// attention.wgsl through workgroup memory: 8 × 8 threads take 32 queries through every key, 32 keys at a time.
// A thread's row is its block of queries. Its lane is its block of keys while scoring, and of features while summing.

// An operand that is stored as float16, which has no 2049, is staged as float16. That loses nothing.
const HALF_QUERIES = f32(Query(2049).x) != 2049;
const HALF_KEYS = f32(Key(2049).x) != 2049;
const HALF_VALUES = f32(Value(2049).x) != 2049;

// Summing takes up to four rounds of eight vectors. If the last has only LAST, as with heads 40 or 80 wide, then its
// lanes form teams of that many, and the teams divide the keys.
const ROUNDS = (SLICE + 7) / 8;
const REST = SLICE - 8 * (ROUNDS - 1);
const LAST = 1u << (u32(REST > 1) + u32(REST > 2) + u32(REST > 4));

// A tile is 8 × 8 blocks. A block lies in four planes of 64 vectors, or two in float16, for the sake of the banks.
// The first KEPT tiles of the queries are staged once: all of them, up to a width of 64, or 128 in float16.
const QUERY_TILE = 256u >> u32(HALF_QUERIES);
const KEPT = min((DEPTH + 7) / 8, 512 / QUERY_TILE);
const LEFT = KEPT * QUERY_TILE;  // The shares, or a tile of the queries that is not kept.
const RIGHT = LEFT + 256;  // Keys, values, or one vector from each thread.
const END = RIGHT + (256u >> (u32(HALF_KEYS) * u32(HALF_VALUES)));
var<workgroup> tiles: array<vec4u, END>;

fn packed(a: vec4f, b: vec4f) -> vec4u {
  return vec4u(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

fn stage(at: u32, is_half: bool, block: mat4x4f) {
  if is_half {
    tiles[at] = packed(block[0], block[1]);
    tiles[at + 64] = packed(block[2], block[3]);
  } else {
    tiles[at] = bitcast<vec4u>(block[0]);
    tiles[at + 64] = bitcast<vec4u>(block[1]);
    tiles[at + 128] = bitcast<vec4u>(block[2]);
    tiles[at + 192] = bitcast<vec4u>(block[3]);
  }
}

fn vector_at(at: u32) -> vec4f {
  return bitcast<vec4f>(tiles[at]);
}

fn staged(at: u32, is_half: bool) -> mat4x4f {
  if is_half {
    let a = tiles[at];
    let b = tiles[at + 64];
    return mat4x4f(halves(a.xy), halves(a.zw), halves(b.xy), halves(b.zw));
  }
  return mat4x4f(vector_at(at), vector_at(at + 64), vector_at(at + 128), vector_at(at + 192));
}

// Where a row of blocks starts in one tile, and a column in another, and whether each is float16.
struct Factors {
  left: u32,
  is_left_half: bool,
  right: u32,
  is_right_half: bool,
}

fn term(sum: mat4x4f, factors: Factors, step: u32, count: u32) -> mat4x4f {
  if step >= count { return sum; }
  return added(sum, staged(factors.left + step, factors.is_left_half), staged(factors.right + 8 * step, factors.is_right_half));
}

// Adds the first `count` terms of a product. That is a constant at each call, and every thread must call it.
fn multiply(start: mat4x4f, factors: Factors, count: u32) -> mat4x4f {
  workgroupBarrier();
  var sum = term(start, factors, 0, count);
  sum = term(sum, factors, 1, count);
  sum = term(sum, factors, 2, count);
  sum = term(sum, factors, 3, count);
  sum = term(sum, factors, 4, count);
  sum = term(sum, factors, 5, count);
  sum = term(sum, factors, 6, count);
  sum = term(sum, factors, 7, count);
  workgroupBarrier();
  return sum;
}

// Adds what `count` vectors of the head give, from the start of the given tile.
fn scored(scores: mat4x4f, head: Head, first: u32, token: u32, thread: u32, tile: u32, count: u32) -> mat4x4f {
  let row = thread / 8;
  let lane = thread % 8;
  if lane < count {
    if tile >= KEPT { stage(LEFT + thread, HALF_QUERIES, query_block(head, first, 8 * tile + lane)); }
    stage(RIGHT + 8 * lane + row, HALF_KEYS, key_block(head, token + 4 * row, 8 * tile + lane));
  }
  return multiply(scores, Factors(min(tile, KEPT) * QUERY_TILE + 8 * row, HALF_QUERIES, RIGHT + lane, HALF_KEYS), count);
}

// Adds the values from the vector `step` on, by their shares, in teams of `team` lanes.
fn weighed(sums: mat4x4f, head: Head, token: u32, thread: u32, step: u32, team: u32) -> mat4x4f {
  let row = thread / 8;
  let lane = thread % 8;
  if lane < team { stage(RIGHT + thread, HALF_VALUES, value_block(head, token + 4 * row, step + lane)); }
  let keys = lane / team * team;
  return multiply(sums, Factors(LEFT + 8 * row + keys, false, RIGHT + 8 * keys + lane % team, HALF_VALUES), team);
}

// What the eight threads of this one's row give. Every thread must call it.
fn of_row(thread: u32, own: vec4f) -> array<mat4x4f, 2> {
  tiles[RIGHT + thread] = bitcast<vec4u>(own);
  workgroupBarrier();
  let at = RIGHT + thread / 8 * 8;
  let early = mat4x4f(vector_at(at), vector_at(at + 1), vector_at(at + 2), vector_at(at + 3));
  let late = mat4x4f(vector_at(at + 4), vector_at(at + 5), vector_at(at + 6), vector_at(at + 7));
  workgroupBarrier();
  return array(early, late);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let lane = thread % 8;
  var number = job.first_group + group.x;
  let first = 32 * take(&number, blocks_of(job.settings.queries, 32)) + thread / 8 * 4;
  let slice = SLICE * take(&number, PASSES);
  let head = head_of(number);
  for (var tile = 0u; tile < KEPT; tile++) {
    stage(tile * QUERY_TILE + thread, HALF_QUERIES, query_block(head, first, min(8 * tile + lane, DEPTH - 1)));
  }

  var sums: array<mat4x4f, 3>;
  var last = mat4x4f();  // Of this team's keys only.
  var peak = vec4f(LOWEST_PEAK);
  var total = vec4f();  // Of this lane's keys only.
  for (var token = 0u; token < job.settings.keys; token += 32) {
    var scores = mat4x4f();
    for (var tile = 0u; tile < DEPTH / 8; tile++) {
      scores = scored(scores, head, first, token, thread, tile, 8);
    }
    if DEPTH % 8 != 0 { scores = scored(scores, head, first, token, thread, DEPTH / 8, DEPTH % 8); }
    scores = in_bits(scores) + starting_scores(head, first, token + 4 * lane);
    let peaks = of_row(thread, peak_of(scores));
    let new_peak = max(peak, max(peak_of(peaks[0]), peak_of(peaks[1])));
    let kept = share_of(peak, new_peak);
    peak = new_peak;
    let shares = shares_of(scores, peak);
    total = total * kept + total_of(shares);
    stage(LEFT + thread, false, shares);
    if ROUNDS > 1 { sums[0] = weighed(scaled(sums[0], kept), head, token, thread, slice, 8); }
    if ROUNDS > 2 { sums[1] = weighed(scaled(sums[1], kept), head, token, thread, slice + 8, 8); }
    if ROUNDS > 3 { sums[2] = weighed(scaled(sums[2], kept), head, token, thread, slice + 16, 8); }
    last = weighed(scaled(last, kept), head, token, thread, slice + SLICE - REST, LAST);
  }

  stage(LEFT + thread, false, last);
  let totals = of_row(thread, total);
  for (var other = lane + LAST; other < 8; other += LAST) {
    last += staged(LEFT + thread - lane + other, false);
  }
  for (var round = 0u; 8 * round + lane < SLICE; round++) {
    if round == ROUNDS - 1 { sums[0] = last; }
    finish_block(head, first, slice + 8 * round + lane, sums[0], total_of(totals[0] + totals[1]));
    sums = array(sums[1], sums[2], sums[0]);  // Indexing by a variable would move them out of registers.
  }
}
