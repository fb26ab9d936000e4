// product.wgsl in a larger tile, for GPUs with many registers: 128 threads make 128 rows of 64 outputs, taking 16
// inputs at a time. Each sums 8 rows of 8 outputs, and so reads a third less workgroup memory for each sum.

// Laid out as in product-workgroup.wgsl.
const WEIGHTS = 128u;
var<workgroup> tiles: array<array<Source, WEIGHTS + 64>, 4>;

fn stage(at: u32, values: mat4x4f) {
  tiles[0][at] = Source(values[0]);
  tiles[1][at] = Source(values[1]);
  tiles[2][at] = Source(values[2]);
  tiles[3][at] = Source(values[3]);
}

fn staged(at: u32) -> mat4x4f {
  return mat4x4f(vec4f(tiles[0][at]), vec4f(tiles[1][at]), vec4f(tiles[2][at]), vec4f(tiles[3][at]));
}

// A thread has one block in each quarter of the tile, next to its neighbours' blocks.
struct Sums {
  upper_left: mat4x4f,
  upper_right: mat4x4f,
  lower_left: mat4x4f,
  lower_right: mat4x4f,
}

fn add_step(sums: ptr<function, Sums>, thread: u32, step: u32) {
  let left = staged(WEIGHTS + 16 * step + thread % 8);
  let right = staged(WEIGHTS + 16 * step + 8 + thread % 8);
  let upper = staged(thread / 8 * 4 + step);
  let lower = staged(64 + thread / 8 * 4 + step);
  *sums = Sums(
    add_block((*sums).upper_left, left, upper),
    add_block((*sums).upper_right, right, upper),
    add_block((*sums).lower_left, left, lower),
    add_block((*sums).lower_right, right, lower),
  );
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let share = share_of(group);
  var tile = share.tile;
  let first_column = 16 * take(&tile, blocks_of(job.settings.columns, 16));

  var sums = Sums();
  var reader = reader_of(128 * tile + thread / 4 * 4);
  for (var first = share.first; first < share.stop; first += 4) {
    let fetched = tile_inputs(&reader, share, first + thread % 4);
    var unpacked = mat4x4f();
    if thread < 64 { unpacked = tile_weights(share, first + thread / 16, first_column + thread % 16); }
    workgroupBarrier();
    stage(thread, fetched);
    if thread < 64 { stage(WEIGHTS + thread, unpacked); }
    workgroupBarrier();
    add_step(&sums, thread, 0);
    add_step(&sums, thread, 1);
    add_step(&sums, thread, 2);
    add_step(&sums, thread, 3);
  }
  let row = 128 * tile + thread / 8 * 4;
  let column = first_column + thread % 8;
  finish_block(share, row, column, sums.upper_left);
  finish_block(share, row, column + 8, sums.upper_right);
  finish_block(share, row + 64, column, sums.lower_left);
  finish_block(share, row + 64, column + 8, sums.lower_right);
}
