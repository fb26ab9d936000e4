// Weights in float16, for product.wgsl. They are unpacked by hand, so `shader-f16` is not needed.

fn block(step: u32, column: u32) -> mat4x4f {
  let at = job.settings.weights_start + 2 * (step * job.settings.columns + column);
  let first = weights[at];
  let second = weights[at + 1];
  return mat4x4f(halves(first.xy), halves(first.zw), halves(second.xy), halves(second.zw));
}
