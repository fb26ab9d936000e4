// A matrix product: (rows, taps × depth) by (taps × depth, columns). Sums are float32 whatever the weights are.
//
// A row is a token, or a cell of a convolution's output. linear.wgsl or convolution.wgsl finds its input:
//   locate(rows, tap) -> Rows         where four rows' inputs lie for one tap
//   inputs(rows, step) -> mat4x4f     one vector of each
// and weights-N.wgsl unpacks a block:
//   block(step, column) -> mat4x4f    four outputs' weights for each of four inputs
// So `block * inputs` holds a vector of outputs for each row.

// Depths, columns, strides and starts count vectors of four.
struct Settings {
  rows: u32,
  columns: u32,
  depth: u32,
  taps: u32,
  source_start: u32,
  row_stride: u32,
  weights_start: u32,
  ranges: u32,
  // The rest are a convolution's.
  taps_across: u32,
  cell_stride: u32,
  output_width: u32,
  output_height: u32,
  image_stride: u32,  // From the first image of a pair to the second.
  stride: i32,
  top: i32,
  left: i32,
  height: u32,
  width: u32,
  zoom: u32,
}

struct Rows {
  starts: vec4u,
  present: vec4<bool>,  // False in a convolution's padding.
}

// Those past the end repeat the last, and are not stored.
fn four_rows(first: u32) -> vec4u {
  return min(first + vec4u(0, 1, 2, 3), vec4u(job.settings.rows - 1));
}

fn finish_block(row: u32, column: u32, sums: mat4x4f) {
  if column >= job.settings.columns { return; }
  var rest = sums;
  for (var each = row; each < min(row + 4, job.settings.rows); each++) {
    finish(4 * (each * job.settings.columns + column), rest[0]);
    rest = mat4x4f(rest[1], rest[2], rest[3], rest[0]);  // Indexing by a variable would move it out of registers.
  }
}
