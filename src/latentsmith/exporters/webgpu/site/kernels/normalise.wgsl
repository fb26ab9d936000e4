// Layer norm and RMS norm. A row is shared among `lanes` threads, so a workgroup takes several short rows at once.

struct Settings {
  rows: u32,
  width: u32,  // In vectors of four.
  lanes: u32,  // A power of two, up to 64.
  centred: u32,
  epsilon: f32,
}

var<workgroup> partials: array<array<f32, 64>, 2>;

// Every thread must call it, once for each `round`.
fn row_mean(round: u32, thread: u32, sum: vec4f) -> f32 {
  partials[round][thread] = dot(sum, vec4f(1));
  workgroupBarrier();
  let first = thread - thread % job.settings.lanes;
  var total = 0.0;
  for (var lane = 0u; lane < job.settings.lanes; lane++) {
    total += partials[round][first + lane];
  }
  return total / f32(4 * job.settings.width);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  var row = thread_number(group, thread);
  let lane = take(&row, s.lanes);
  let first = 4 * (row * s.width + lane);
  let end = select(0, 4 * (row + 1) * s.width, row < s.rows);

  var mean = 0.0;
  if s.centred != 0 {
    var sum = vec4f();
    for (var index = first; index < end; index += 4 * s.lanes) {
      sum += fetch(index);
    }
    mean = row_mean(0, thread, sum);
  }
  var squares = vec4f();
  for (var index = first; index < end; index += 4 * s.lanes) {
    let deviation = fetch(index) - mean;
    squares += deviation * deviation;
  }
  let factor = inverseSqrt(row_mean(1, thread, squares) + s.epsilon);
  for (var index = first; index < end; index += 4 * s.lanes) {
    finish(index, (fetch(index) - mean) * factor);
  }
}
