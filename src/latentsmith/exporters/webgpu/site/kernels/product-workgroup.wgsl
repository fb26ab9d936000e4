// product.wgsl through workgroup memory: 128 threads make 64 rows of 64 outputs, taking 32 inputs at a time.
// Each thread fetches one block of inputs and unpacks one of weights, and then sums 8 rows of 4 outputs.

// A block's four vectors lie in four planes, so that neighbouring threads read neighbouring banks.
var<workgroup> staged_inputs: array<array<vec4f, 128>, 4>;
var<workgroup> staged_weights: array<array<vec4f, 128>, 4>;

fn stage(at: u32, x: mat4x4f, w: mat4x4f) {
  staged_inputs[0][at] = x[0];
  staged_inputs[1][at] = x[1];
  staged_inputs[2][at] = x[2];
  staged_inputs[3][at] = x[3];
  staged_weights[0][at] = w[0];
  staged_weights[1][at] = w[1];
  staged_weights[2][at] = w[2];
  staged_weights[3][at] = w[3];
}

fn inputs_at(at: u32) -> mat4x4f {
  return mat4x4f(staged_inputs[0][at], staged_inputs[1][at], staged_inputs[2][at], staged_inputs[3][at]);
}

fn weights_at(at: u32) -> mat4x4f {
  return mat4x4f(staged_weights[0][at], staged_weights[1][at], staged_weights[2][at], staged_weights[3][at]);
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  var tile = job.first_group + group.x;
  let column = 16 * take(&tile, blocks_of(job.settings.columns, 16)) + thread % 16;
  let fetched_rows = four_rows(64 * tile + thread / 8 * 4);
  let band = thread / 16;
  let depth = job.settings.depth;
  let steps = job.settings.taps * depth;

  var upper = mat4x4f();
  var lower = mat4x4f();
  var tap = 0u;
  var rows = locate(fetched_rows, tap);
  for (var first = 0u; first < steps; first += 8) {
    let step = min(first + thread % 8, steps - 1);
    if step >= (tap + 1) * depth {
      tap = step / depth;
      rows = locate(fetched_rows, tap);
    }
    let unpacked = block(min(first + band, steps - 1), min(column, job.settings.columns - 1));
    stage(thread, inputs(rows, step - tap * depth), unpacked);
    workgroupBarrier();
    for (var each = 0u; each < min(8, steps - first); each++) {
      let factors = weights_at(16 * each + thread % 16);
      upper += factors * inputs_at(16 * band + each);
      lower += factors * inputs_at(16 * band + 8 + each);
    }
    workgroupBarrier();
  }
  finish_block(64 * tile + 8 * band, column, upper);
  finish_block(64 * tile + 8 * band + 4, column, lower);
}
