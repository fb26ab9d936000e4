// product-register.wgsl with half of the sums, for phones: a thread of a Mali GPU has 64 registers in all.
// Each thread keeps 8 rows of 4 outputs, and a workgroup makes 64 rows of 32 outputs.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let share = share_of(group);
  var number = 8 * share.tile + thread / 8;
  let row = 8 * take(&number, blocks_of(job.settings.rows, 8));
  let column = 8 * number + thread % 8;
  if column >= job.settings.columns { return; }

  var upper = mat4x4f();
  var lower = mat4x4f();
  var range = Range();
  let depth = job.settings.depth;
  for (var tap = share.first / depth; tap * depth < share.stop; tap++) {
    let upper_rows = locate(four_rows(row), tap);
    let lower_rows = locate(four_rows(row + 4), tap);
    let start = tap * depth;
    let stop = min(start + depth, share.stop);
    for (var step = max(start, share.first); step < stop; step++) {
      if step % 8 == 0 { range = range_of(step, column); }
      let factors = block(step, column, range);
      upper = add_block(upper, factors, inputs(upper_rows, step - start));
      lower = add_block(lower, factors, inputs(lower_rows, step - start));
    }
  }
  finish_block(share, row, column, upper);
  finish_block(share, row + 4, column, lower);
}
