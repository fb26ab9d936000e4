// attention.wgsl through workgroup memory: 8 × 8 threads take 32 queries through every key, 32 keys at a time.
// A thread's row is its block of queries. Its lane is its block of keys while scoring, and of features while summing.

const ROUNDS = (SLICE + 7) / 8;

// Two tiles of 8 × 8 blocks, to be multiplied. A block's vectors lie in four planes, for the sake of the banks.
var<workgroup> lefts: array<array<vec4f, 64>, 4>;
var<workgroup> rights: array<array<vec4f, 64>, 4>;
var<workgroup> partials: array<vec4f, 64>;

fn stage_left(at: u32, block: mat4x4f) {
  lefts[0][at] = block[0];
  lefts[1][at] = block[1];
  lefts[2][at] = block[2];
  lefts[3][at] = block[3];
}

fn stage_right(at: u32, block: mat4x4f) {
  rights[0][at] = block[0];
  rights[1][at] = block[1];
  rights[2][at] = block[2];
  rights[3][at] = block[3];
}

// One block of the product of the staged tiles, over their first `count` steps. Every thread must call it.
fn multiply(row: u32, lane: u32, count: u32) -> mat4x4f {
  workgroupBarrier();
  var sum = mat4x4f();
  for (var step = 0u; step < count; step++) {
    let a = 8 * row + step;
    let b = 8 * step + lane;
    sum += mat4x4f(lefts[0][a], lefts[1][a], lefts[2][a], lefts[3][a])
      * mat4x4f(rights[0][b], rights[1][b], rights[2][b], rights[3][b]);
  }
  workgroupBarrier();
  return sum;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = thread / 8;
  let lane = thread % 8;
  var head = job.first_group + group.x;
  let first = 32 * take(&head, blocks_of(job.settings.queries, 32)) + 4 * row;
  let slice = SLICE * take(&head, PASSES);

  var sums: array<mat4x4f, ROUNDS>;
  var peak = vec4f(LOWEST_PEAK);
  var total = vec4f();  // Of this lane's keys only.
  for (var token = 0u; token < job.settings.keys; token += 32) {
    var scores = starting_scores(head, first, token + 4 * lane);
    for (var start = 0u; start < DEPTH; start += 8) {
      if start + lane < DEPTH {
        stage_left(thread, query_block(head, first, start + lane));
        stage_right(8 * lane + row, key_block(head, token + 4 * row, start + lane));
      }
      scores += multiply(row, lane, min(8, DEPTH - start));
    }
    partials[thread] = peak_of(scores);
    workgroupBarrier();
    var new_peak = peak;
    for (var each = 0u; each < 8; each++) {
      new_peak = max(new_peak, partials[8 * row + each]);
    }
    let kept = share_of(peak, new_peak);
    peak = new_peak;
    let shares = shares_of(scores, peak);
    total = total * kept + total_of(shares);
    stage_left(thread, shares);
    for (var round = 0u; round < ROUNDS; round++) {
      stage_right(thread, value_block(head, token + 4 * row, slice + 8 * round + lane));
      sums[round] = scaled(sums[round], kept) + multiply(row, lane, 8);
    }
  }
  partials[thread] = total;
  workgroupBarrier();
  total = vec4f();
  for (var each = 0u; each < 8; each++) {
    total += partials[8 * row + each];
  }
  for (var round = 0u; 8 * round + lane < SLICE; round++) {
    finish_block(head, first, slice + 8 * round + lane, sums[round], total);
  }
}
