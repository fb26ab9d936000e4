// product-subgroups.wgsl with twice the rows, for GPUs that give a thread 256 registers, such as AMD's.
// A team of 16 threads makes 32 rows of 64 outputs, so each block of weights that it unpacks does twice the work.

enable subgroups;

// Sixteen rows.
struct Sums {
  first: mat4x4f,
  second: mat4x4f,
  third: mat4x4f,
  fourth: mat4x4f,
}

fn from_lane(held: mat4x4f, lane: u32) -> mat4x4f {
  return mat4x4f(
    subgroupShuffle(held[0], lane),
    subgroupShuffle(held[1], lane),
    subgroupShuffle(held[2], lane),
    subgroupShuffle(held[3], lane),
  );
}

fn add_step(sums: Sums, factors: mat4x4f, held: mat4x4f, lane: u32) -> Sums {
  return Sums(
    add_block(sums.first, factors, from_lane(held, lane)),
    add_block(sums.second, factors, from_lane(held, lane + 1)),
    add_block(sums.third, factors, from_lane(held, lane + 2)),
    add_block(sums.fourth, factors, from_lane(held, lane + 3)),
  );
}

@compute @workgroup_size(64)
fn main(
  @builtin(workgroup_id) group: vec3u,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_invocation_id) lane: u32,
  @builtin(subgroup_size) lanes: u32,
) {
  let share = share_of(group);
  var team = 4 * share.tile + thread / 16;
  let row = 32 * take(&team, blocks_of(job.settings.rows, 32));
  let column = 16 * team + thread % 16;
  let read_column = min(column, job.settings.columns - 1);
  let upper_lane = select(0, lane / 16 * 16, lanes > 16);
  let lower_lane = upper_lane + 4 % lanes;

  var upper = Sums();
  var lower = Sums();
  var range = Range();
  let depth = job.settings.depth;
  for (var tap = share.first / depth; tap * depth < share.stop; tap++) {
    let rows = locate(four_rows(row + lane % 8 * 4), tap);
    let start = tap * depth;
    let stop = min(start + depth, share.stop);
    for (var step = max(start, share.first); step < stop; step++) {
      if step % 8 == 0 { range = range_of(step, read_column); }
      let factors = block(step, read_column, range);
      var held = inputs(rows, step - start);
      upper = add_step(upper, factors, held, upper_lane);
      if lanes == 4 { held = inputs(locate(four_rows(row + 16 + lane * 4), tap), step - start); }
      lower = add_step(lower, factors, held, lower_lane);
    }
  }
  for (var first = row; first < row + 32; first += 16) {
    finish_block(share, first, column, upper.first);
    finish_block(share, first + 4, column, upper.second);
    finish_block(share, first + 8, column, upper.third);
    finish_block(share, first + 12, column, upper.fourth);
    upper = lower;
  }
}
