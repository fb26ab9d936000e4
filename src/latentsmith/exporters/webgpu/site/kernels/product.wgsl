// A matrix product: (rows, taps × depth) by (taps × depth, columns). Sums are float32 whatever the weights are.
//
// A row is a token, or a cell of a convolution's output. linear.wgsl or convolution.wgsl finds its input:
//   locate(rows, tap) -> Rows                 where four rows' inputs lie for one tap
//   inputs(rows, step) -> mat4x4f             one vector of each
// and weights-N.wgsl unpacks a block:
//   range_of(step, column) -> Range           what the eight steps of a group share
//   block(step, column, range) -> mat4x4f     four outputs' weights for each of four inputs
// So `block * inputs` holds a vector of outputs for each row.
//
// A small product's depth is cut into parts, each with its own workgroups and output. partial-sums.wgsl adds them.

// Depths, columns, strides and starts count vectors of four.
struct Settings {
  rows: u32,
  columns: u32,
  depth: u32,
  taps: u32,
  parts: u32,
  part_steps: u32,  // Whole groups.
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

// A workgroup's work: the steps from `first` up to `stop`, of the tile that has this number.
struct Share {
  tile: u32,
  part: u32,
  first: u32,
  stop: u32,
}

// Follows four rows from tap to tap.
struct Reader {
  cells: vec4u,
  tap: u32,
  rows: Rows,
}

fn share_of(group: vec3u) -> Share {
  var tile = job.first_group + group.x;
  let part = take(&tile, job.settings.parts);
  let first = part * job.settings.part_steps;
  return Share(tile, part, first, min(first + job.settings.part_steps, job.settings.taps * job.settings.depth));
}

// Those past the end repeat the last, and are not stored.
fn four_rows(first: u32) -> vec4u {
  return min(first + vec4u(0, 1, 2, 3), vec4u(job.settings.rows - 1));
}

fn reader_of(row: u32) -> Reader {
  return Reader(four_rows(row), 0, locate(four_rows(row), 0));
}

// For a tile in workgroup memory. Inputs past the share's end are zero, so the sums need no bound.
fn tile_inputs(reader: ptr<function, Reader>, share: Share, step: u32) -> mat4x4f {
  if step >= share.stop { return mat4x4f(); }
  if step >= ((*reader).tap + 1) * job.settings.depth {
    (*reader).tap = step / job.settings.depth;
    (*reader).rows = locate((*reader).cells, (*reader).tap);
  }
  return inputs((*reader).rows, step - (*reader).tap * job.settings.depth);
}

fn tile_weights(share: Share, step: u32, column: u32) -> mat4x4f {
  let at = min(vec2(step, column), vec2(share.stop, job.settings.columns) - 1);
  return block(at.x, at.y, range_of(at.x, at.y));
}

fn add_row(sums: vec4f, w: mat4x4f, x: vec4f) -> vec4f {
  return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// `s + w * x`, which as it stands takes five instructions for every four.
fn add_block(s: mat4x4f, w: mat4x4f, x: mat4x4f) -> mat4x4f {
  return mat4x4f(add_row(s[0], w, x[0]), add_row(s[1], w, x[1]), add_row(s[2], w, x[2]), add_row(s[3], w, x[3]));
}

fn finish_row(share: Share, row: u32, column: u32, sums: vec4f) {
  if row < job.settings.rows && column < job.settings.columns {
    finish(4 * ((share.part * job.settings.rows + row) * job.settings.columns + column), sums);
  }
}

fn finish_block(share: Share, row: u32, column: u32, sums: mat4x4f) {
  var rest = sums;
  for (var each = 0u; each < 4; each++) {
    finish_row(share, row + each, column, rest[0]);
    rest = mat4x4f(rest[1], rest[2], rest[3], rest[0]);  // Indexing by a variable would move it out of registers.
  }
}
