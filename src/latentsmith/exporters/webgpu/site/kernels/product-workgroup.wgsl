// product.wgsl through workgroup memory: 128 threads make 64 rows of 64 outputs, taking 32 inputs at a time.
// Each thread fetches one block of inputs and unpacks one of weights, and then sums 8 rows of 4 outputs.

// Blocks of inputs, and from WEIGHTS on of weights. They are float16 where the source is.
// A block's four vectors lie in four planes, so that neighbouring threads read neighbouring banks.
const WEIGHTS = 128u;
var<workgroup> tiles: array<array<Source, WEIGHTS + 128>, 4>;

fn stage(at: u32, values: mat4x4f) {
  tiles[0][at] = Source(values[0]);
  tiles[1][at] = Source(values[1]);
  tiles[2][at] = Source(values[2]);
  tiles[3][at] = Source(values[3]);
}

fn staged(at: u32) -> mat4x4f {
  return mat4x4f(vec4f(tiles[0][at]), vec4f(tiles[1][at]), vec4f(tiles[2][at]), vec4f(tiles[3][at]));
}

fn add_step(upper: ptr<function, mat4x4f>, lower: ptr<function, mat4x4f>, thread: u32, step: u32) {
  let factors = staged(WEIGHTS + 16 * step + thread % 16);
  *upper = add_block(*upper, factors, staged(thread / 16 * 16 + step));
  *lower = add_block(*lower, factors, staged(thread / 16 * 16 + 8 + step));
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let share = share_of(group);
  var tile = share.tile;
  let column = 16 * take(&tile, blocks_of(job.settings.columns, 16)) + thread % 16;
  let band = thread / 16;

  var upper = mat4x4f();
  var lower = mat4x4f();
  var reader = reader_of(64 * tile + thread / 8 * 4);
  for (var first = share.first; first < share.stop; first += 8) {
    // Fetched before the barrier, while slower threads still sum.
    let fetched = tile_inputs(&reader, share, first + thread % 8);
    let unpacked = tile_weights(share, first + band, column);
    workgroupBarrier();
    stage(thread, fetched);
    stage(WEIGHTS + thread, unpacked);
    workgroupBarrier();
    for (var step = 0u; step < min(8, share.stop - first); step += 4) {
      add_step(&upper, &lower, thread, step);
      add_step(&upper, &lower, thread, step + 1);
      add_step(&upper, &lower, thread, step + 2);
      add_step(&upper, &lower, thread, step + 3);
    }
  }
  finish_block(share, 64 * tile + 8 * band, column, upper);
  finish_block(share, 64 * tile + 8 * band + 4, column, lower);
}
