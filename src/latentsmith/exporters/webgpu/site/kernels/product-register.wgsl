// product.wgsl with no workgroup memory: each thread keeps 8 rows of 8 outputs in registers.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  // Threads go down strips of up to 8 tiles, so that neighbours share their inputs and their weights in the cache.
  let strip = min(blocks_of(job.settings.columns, 2), 8);
  var number = thread_number(group, thread);
  let place = take(&number, strip);
  let row = 8 * take(&number, blocks_of(job.settings.rows, 8));
  let column = 2 * (number * strip + place);
  if column >= job.settings.columns { return; }
  let next_column = min(column + 1, job.settings.columns - 1);

  var upper_left = mat4x4f();
  var upper_right = mat4x4f();
  var lower_left = mat4x4f();
  var lower_right = mat4x4f();
  let depth = job.settings.depth;
  for (var tap = 0u; tap < job.settings.taps; tap++) {
    let upper_rows = locate(four_rows(row), tap);
    let lower_rows = locate(four_rows(row + 4), tap);
    for (var step = 0u; step < depth; step++) {
      let left = block(tap * depth + step, column);
      let right = block(tap * depth + step, next_column);
      let upper = inputs(upper_rows, step);
      upper_left += left * upper;
      upper_right += right * upper;
      let lower = inputs(lower_rows, step);
      lower_left += left * lower;
      lower_right += right * lower;
    }
  }
  finish_block(row, column, upper_left);
  finish_block(row, column + 1, upper_right);
  finish_block(row + 4, column, lower_left);
  finish_block(row + 4, column + 1, lower_right);
}
