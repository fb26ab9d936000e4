// The first half of a group norm: the count, mean and variance of each channel, in each chunk of each image's rows.

struct Settings {
  images: u32,
  rows: u32,
  width: u32,  // In vectors of four.
  chunk: u32,
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  var chunk = thread_number(group, thread);
  let column = take(&chunk, s.width);
  var image = chunk;
  let first = take(&image, blocks_of(s.rows, s.chunk)) * s.chunk;
  if image >= s.images { return; }
  let rows = min(s.chunk, s.rows - first);
  let start = 4 * ((image * s.rows + first) * s.width + column);

  // Sums are taken about the first value, so that a large mean does not swamp the variance.
  let pivot = fetch(start);
  var sum = vec4f();
  var squares = vec4f();
  for (var row = 0u; row < rows; row += 4) {
    // Four reads are under way at once. Past the end they are of the pivot, which adds nothing.
    let four = row + vec4u(0, 1, 2, 3);
    let at = start + select(vec4u(), 4 * s.width * four, four < vec4u(rows));
    let x = mat4x4f(fetch(at.x) - pivot, fetch(at.y) - pivot, fetch(at.z) - pivot, fetch(at.w) - pivot);
    sum += x[0] + x[1] + x[2] + x[3];
    squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
  }
  let count = f32(rows);
  let shift = sum / count;
  let index = 4 * (3 * chunk * s.width + column);
  finish(index, vec4f(count));
  finish(index + 4 * s.width, pivot + shift);
  finish(index + 8 * s.width, max(squares / count - shift * shift, vec4f()));
}
