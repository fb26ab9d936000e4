// Layer norm and RMS norm. A row is shared among `lanes` threads, so a workgroup takes several short rows at once.
// Each thread reads its part of the row once, and holds it in HELD vectors.

struct Settings {
  rows: u32,
  width: u32,  // In vectors of four.
  lanes: u32,  // A power of two, up to 64.
  centred: u32,
  epsilon: f32,
}

// Of each thread's part: the mean, and the sum of squares about it.
var<workgroup> parts: array<vec2f, 64>;

fn values_in(lane: u32) -> f32 {
  let s = job.settings;
  return f32(4 * ((s.width - lane + s.lanes - 1) >> firstTrailingBit(s.lanes)));
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  let row = thread_number(group, thread) >> firstTrailingBit(s.lanes);
  let lane = thread & (s.lanes - 1);
  let first = min(row, s.rows - 1) * s.width;

  var held: array<vec4f, HELD>;
  var sum = vec4f();
  for (var step = 0u; step < HELD; step++) {
    let column = lane + step * s.lanes;
    held[step] = select(vec4f(), fetch(4 * (first + min(column, s.width - 1))), column < s.width);
    sum += held[step];
  }
  var mean = select(0.0, dot(sum, vec4f(1)) / values_in(lane), s.centred != 0);
  var squares = vec4f();
  for (var step = 0u; step < HELD; step++) {
    let deviation = select(vec4f(), held[step] - mean, lane + step * s.lanes < s.width);
    squares += deviation * deviation;
  }
  parts[thread] = vec2f(mean, dot(squares, vec4f(1)));
  workgroupBarrier();

  // Chan, Golub and LeVeque 1979.
  var count = 0.0;
  var spread = 0.0;
  mean = 0;
  for (var other = 0u; other < s.lanes; other++) {
    let part = parts[thread - lane + other];
    let gap = part.x - mean;
    let moved = gap * values_in(other) / (count + values_in(other));
    mean += moved;
    spread += part.y + gap * moved * count;
    count += values_in(other);
  }
  let factor = inverseSqrt(spread / count + s.epsilon);
  for (var step = 0u; step < HELD; step++) {
    let column = lane + step * s.lanes;
    if row < s.rows && column < s.width { finish(4 * (first + column), (held[step] - mean) * factor); }
  }
}
