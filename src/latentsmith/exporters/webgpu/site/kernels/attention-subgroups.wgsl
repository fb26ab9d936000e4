enable subgroups;

// attention.wgsl for heads of up to 20 vectors, with no workgroup memory and no barrier. LANES neighbouring threads
// share four queries. Each keeps up to five vectors of them and of their sums in registers, so the loops are unrolled.

const HELD = (DEPTH + LANES - 1) / LANES;
const_assert HELD <= 5 && LANES <= 4;  // A subgroup has at least four threads.

var<private> held: array<mat4x4f, 5>;
var<private> sums: array<mat4x4f, 5>;

fn hold(head: Head, first: u32, lane: u32, place: u32) {
  let step = LANES * place + lane;
  if place < HELD && step < DEPTH { held[place] = in_bits(query_block(head, first, step)); }
}

fn scored(scores: mat4x4f, head: Head, token: u32, lane: u32, place: u32) -> mat4x4f {
  if place >= HELD { return scores; }
  return added(scores, held[place], key_block(head, token, min(LANES * place + lane, DEPTH - 1)));
}

fn weigh(shares: mat4x4f, head: Head, token: u32, lane: u32, place: u32) {
  if place < HELD { sums[place] = added(sums[place], shares, value_block(head, token, LANES * place + lane)); }
}

fn over_lanes(part: vec4f) -> vec4f {
  let two = part + subgroupShuffleXor(part, 1u);
  if LANES == 2 { return two; }
  return two + subgroupShuffleXor(two, 2u);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  var number = job.first_group + group.x;
  let first = 256 / LANES * take(&number, blocks_of(job.settings.queries, 256 / LANES)) + thread / LANES * 4;
  let head = head_of(number);
  let lane = thread % LANES;

  hold(head, first, lane, 0);
  hold(head, first, lane, 1);
  hold(head, first, lane, 2);
  hold(head, first, lane, 3);
  hold(head, first, lane, 4);
  var peak = vec4f(LOWEST_PEAK);
  var total = vec4f();
  for (var token = 0u; token < job.settings.keys; token += 4) {
    var part = scored(mat4x4f(), head, token, lane, 0);
    part = scored(part, head, token, lane, 1);
    part = scored(part, head, token, lane, 2);
    part = scored(part, head, token, lane, 3);
    part = scored(part, head, token, lane, 4);
    let scores = starting_scores(head, first, token)
      + mat4x4f(over_lanes(part[0]), over_lanes(part[1]), over_lanes(part[2]), over_lanes(part[3]));
    if any(peak_of(scores) > peak + SLACK) {
      let new_peak = max(peak, peak_of(scores));
      let kept = share_of(peak, new_peak);
      peak = new_peak;
      total *= kept;
      sums = array(scaled(sums[0], kept), scaled(sums[1], kept), scaled(sums[2], kept), scaled(sums[3], kept), scaled(sums[4], kept));
    }
    let shares = shares_of(scores, peak);
    total += total_of(shares);
    weigh(shares, head, token, lane, 0);
    weigh(shares, head, token, lane, 1);
    weigh(shares, head, token, lane, 2);
    weigh(shares, head, token, lane, 3);
    weigh(shares, head, token, lane, 4);
  }
  for (var place = 0u; place < HELD; place++) {
    finish_block(head, first, LANES * place + lane, sums[0], total);
    sums = array(sums[1], sums[2], sums[3], sums[4], sums[0]);  // Indexing by a variable would move them out of registers.
  }
}
