// product.wgsl with no workgroup memory: each thread keeps 8 rows of 8 outputs in registers.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let share = share_of(group);
  // Threads go down strips of up to 8 tiles, so that neighbours share their inputs and their weights in the cache.
  let strip = min(blocks_of(job.settings.columns, 2), 8);
  var number = 64 * share.tile + thread;
  let place = take(&number, strip);
  let row = 8 * take(&number, blocks_of(job.settings.rows, 8));
  let column = 2 * (number * strip + place);
  if column >= job.settings.columns { return; }
  let next_column = min(column + 1, job.settings.columns - 1);

  var upper_left = mat4x4f();
  var upper_right = mat4x4f();
  var lower_left = mat4x4f();
  var lower_right = mat4x4f();
  var left_range = Range();
  var right_range = Range();
  let depth = job.settings.depth;
  for (var tap = share.first / depth; tap * depth < share.stop; tap++) {
    let upper_rows = locate(four_rows(row), tap);
    let lower_rows = locate(four_rows(row + 4), tap);
    let start = tap * depth;
    let stop = min(start + depth, share.stop);
    for (var step = max(start, share.first); step < stop; step++) {
      if step % 8 == 0 {
        left_range = range_of(step, column);
        right_range = range_of(step, next_column);
      }
      let left = block(step, column, left_range);
      let right = block(step, next_column, right_range);
      let upper = inputs(upper_rows, step - start);
      upper_left = add_block(upper_left, left, upper);
      upper_right = add_block(upper_right, right, upper);
      let lower = inputs(lower_rows, step - start);
      lower_left = add_block(lower_left, left, lower);
      lower_right = add_block(lower_right, right, lower);
    }
  }
  finish_block(share, row, column, upper_left);
  finish_block(share, row, column + 1, upper_right);
  finish_block(share, row + 4, column, lower_left);
  finish_block(share, row + 4, column + 1, lower_right);
}
