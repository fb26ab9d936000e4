// product.wgsl on a GPU's matrix units: 128 threads stage 64 rows of 64 outputs, and a subgroup sums each quarter.
// The runtime gives the device's matrices: MATRIX_M rows of MATRIX_N outputs, from MATRIX_K inputs of the type Factor.
// Each is 8 or 16. Apple's are 8×8×8 in float32; NVIDIA's and AMD's 16×16×16, and Intel's 8×16×16, in float16.

enable subgroups;
enable chromium_experimental_subgroup_matrix;

alias Inputs = subgroup_matrix_left<Factor, MATRIX_K, MATRIX_M>;
alias Factors = subgroup_matrix_right<Factor, MATRIX_N, MATRIX_K>;
alias Sums = subgroup_matrix_result<f32, MATRIX_N, MATRIX_M>;

// A quarter, in matrices.
const DOWN = 32 / MATRIX_M;
const ACROSS = 32 / MATRIX_N;

// A tile is two matrices deep. Its lines are two vectors longer than they must be, to spread them over the banks.
const STEPS = MATRIX_K / 2;
const INPUT_LINE = STEPS + 2;
const WEIGHT_LINE = 16u + 2;
var<workgroup> staged_inputs: array<vec4<Factor>, 64 * INPUT_LINE>;
var<workgroup> staged_weights: array<vec4<Factor>, 4 * STEPS * WEIGHT_LINE>;

// Sums can be read only from memory. They pass through it in four rounds, a patch of 64 vectors from each quarter.
const PATCH_LINE = 64 / MATRIX_M;
const PATCH_MATRICES = DOWN * ACROSS / 4;
var<workgroup> patches: array<vec4f, 4 * 64>;

fn stage_inputs(at: u32, values: mat4x4f) {
  staged_inputs[at] = vec4<Factor>(values[0]);
  staged_inputs[at + INPUT_LINE] = vec4<Factor>(values[1]);
  staged_inputs[at + 2 * INPUT_LINE] = vec4<Factor>(values[2]);
  staged_inputs[at + 3 * INPUT_LINE] = vec4<Factor>(values[3]);
}

fn stage_weights(at: u32, values: mat4x4f) {
  staged_weights[at] = vec4<Factor>(values[0]);
  staged_weights[at + WEIGHT_LINE] = vec4<Factor>(values[1]);
  staged_weights[at + 2 * WEIGHT_LINE] = vec4<Factor>(values[2]);
  staged_weights[at + 3 * WEIGHT_LINE] = vec4<Factor>(values[3]);
}

fn add_tile(sums: ptr<function, array<Sums, DOWN * ACROSS>>, quarter: u32) {
  for (var step = 0u; step < STEPS; step += MATRIX_K / 4) {
    var factors: array<Factors, ACROSS>;
    for (var across = 0u; across < ACROSS; across++) {
      let at = 4 * step * WEIGHT_LINE + quarter % 2 * 8 + across * MATRIX_N / 4;
      factors[across] = subgroupMatrixLoad<Factors, row_major>(&staged_weights, at, WEIGHT_LINE);
    }
    for (var down = 0u; down < DOWN; down++) {
      let at = (quarter / 2 * 32 + down * MATRIX_M) * INPUT_LINE + step;
      let rows = subgroupMatrixLoad<Inputs, row_major>(&staged_inputs, at, INPUT_LINE);
      for (var across = 0u; across < ACROSS; across++) {
        let each = down * ACROSS + across;
        (*sums)[each] = subgroupMatrixMultiplyAccumulate(rows, factors[across], (*sums)[each]);
      }
    }
  }
}

fn store_patch(sums: ptr<function, array<Sums, DOWN * ACROSS>>, quarter: u32, turn: u32) {
  for (var each = 0u; each < DOWN * ACROSS; each++) {  // Indexing by `turn` would move them out of registers.
    if each / PATCH_MATRICES == turn {
      let at = 64 * quarter + each % PATCH_MATRICES * MATRIX_N / 4;
      subgroupMatrixStore<row_major>(&patches, at, (*sums)[each], PATCH_LINE);
    }
  }
}

@compute @workgroup_size(128)
fn main(
  @builtin(workgroup_id) group: vec3u,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_size) lanes: u32,
) {
  let share = share_of(group);
  var tile = share.tile;
  let first_column = 16 * take(&tile, blocks_of(job.settings.columns, 16));
  // A shallow tile has 64 blocks of each, so half of the threads fetch inputs, and the others unpack weights.
  let block_number = thread % (16 * STEPS);
  let fetches = thread < 16 * STEPS;
  let unpacks = thread >= 128 - 16 * STEPS;

  // Subgroups of over 32 lanes are fewer than four, and go through the depth again for the other quarters.
  let subgroups = min(128 / lanes, 4);
  for (var first_quarter = 0u; first_quarter < 4; first_quarter += subgroups) {
    let quarter = first_quarter + subgroup;
    var sums = array<Sums, DOWN * ACROSS>();  // With no value, Dawn on lavapipe clears it only once.
    var reader = reader_of(64 * tile + block_number / STEPS * 4);
    // The last turn only sums, and the first only fetches, so that the matrix units work while memory is read.
    for (var first = share.first; first < share.stop + STEPS; first += STEPS) {
      var fetched = mat4x4f();
      var unpacked = mat4x4f();
      if fetches { fetched = tile_inputs(&reader, share, first + block_number % STEPS); }
      if unpacks { unpacked = tile_weights(share, first + block_number / 16, first_column + thread % 16); }
      if first > share.first && quarter < 4 { add_tile(&sums, quarter); }
      workgroupBarrier();
      if fetches { stage_inputs(block_number / STEPS * 4 * INPUT_LINE + block_number % STEPS, fetched); }
      if unpacks { stage_weights(block_number / 16 * 4 * WEIGHT_LINE + thread % 16, unpacked); }
      workgroupBarrier();
    }
    for (var turn = 0u; turn < 4; turn++) {
      if quarter < 4 { store_patch(&sums, quarter, turn); }
      workgroupBarrier();
      let first = turn * PATCH_MATRICES;
      for (var at = 64 * first_quarter + thread; at < 64 * (first_quarter + subgroups); at += 128) {
        let row = at / 128 * 32 + first / ACROSS * MATRIX_M + at % 64 / PATCH_LINE;
        let column = at / 64 % 2 * 8 + first % ACROSS * MATRIX_N / 4 + at % PATCH_LINE;
        finish_row(share, 64 * tile + row, first_column + column, patches[at]);
      }
      workgroupBarrier();
    }
  }
}
