// product.wgsl with inputs passed from lane to lane, for GPUs whose workgroup memory is slow, such as Intel's.
// A team of 16 threads makes 16 rows of 64 outputs. Each thread unpacks the weights of 4 outputs, and fetches the
// inputs of only 4 rows, at every other step. A team may be part of one subgroup, or several whole ones.

enable subgroups;

// Of four rows each.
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

// The inputs are those that `lane` and the next three hold.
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
  let row = 16 * take(&team, blocks_of(job.settings.rows, 16));
  let column = 16 * team + thread % 16;
  let read_column = min(column, job.settings.columns - 1);  // Those past the end still fetch for their team.
  // Constants, where a subgroup has one team. Reading a constant lane costs next to nothing.
  let even_lane = select(0, lane / 16 * 16, lanes > 16);
  let odd_lane = even_lane + 4 % lanes;

  var sums = Sums();
  var range = Range();
  let depth = job.settings.depth;
  for (var tap = share.first / depth; tap * depth < share.stop; tap++) {
    let rows = locate(four_rows(row + lane % 4 * 4), tap);
    let start = tap * depth;
    let stop = min(start + depth, share.stop);
    for (var step = max(start, share.first); step < stop; step += 2) {
      var held = inputs(rows, min(step + lane / 4 % 2, stop - 1) - start);
      if step % 8 == 0 { range = range_of(step, read_column); }
      sums = add_step(sums, block(step, read_column, range), held, even_lane);
      if step + 1 < stop {
        if lanes == 4 { held = inputs(rows, step + 1 - start); }
        if step % 8 == 7 { range = range_of(step + 1, read_column); }
        sums = add_step(sums, block(step + 1, read_column, range), held, odd_lane);
      }
    }
  }
  finish_block(share, row, column, sums.first);
  finish_block(share, row + 4, column, sums.second);
  finish_block(share, row + 8, column, sums.third);
  finish_block(share, row + 12, column, sums.fourth);
}
