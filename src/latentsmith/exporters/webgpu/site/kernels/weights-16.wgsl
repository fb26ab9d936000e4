// Weights in float16, for product.wgsl. They are unpacked by hand, so `shader-f16` is not needed.

alias Range = bool;  // They have none.

fn range_of(step: u32, column: u32) -> Range {
  return false;
}

fn block(step: u32, column: u32, range: Range) -> mat4x4f {
  let at = job.settings.weights_start + 2 * (step * job.settings.columns + column);
  let first = weights[at];
  let second = weights[at + 1];
  return mat4x4f(halves(first.xy), halves(first.zw), halves(second.xy), halves(second.zw));
}
