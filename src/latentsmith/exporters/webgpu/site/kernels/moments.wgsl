// The first half of a group norm: the count, mean and variance of each channel, in each chunk of rows.

struct Settings {
  rows: u32,
  width: u32,  // In vectors of four.
  chunk: u32,
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  var chunk = thread_number(group, thread);
  let column = take(&chunk, s.width);
  let first = chunk * s.chunk;
  if first >= s.rows { return; }
  let end = min(first + s.chunk, s.rows);

  // Sums are taken about the first value, so that a large mean does not swamp the variance.
  let pivot = fetch(4 * (first * s.width + column));
  var sum = vec4f();
  var squares = vec4f();
  for (var row = first + 1; row < end; row++) {
    let offset = fetch(4 * (row * s.width + column)) - pivot;
    sum += offset;
    squares += offset * offset;
  }
  let count = f32(end - first);
  let shift = sum / count;
  let index = 4 * (3 * chunk * s.width + column);
  finish(index, vec4f(count));
  finish(index + 4 * s.width, pivot + shift);
  finish(index + 8 * s.width, max(squares / count - shift * shift, vec4f()));
}
