// Weights in bytes, for product.wgsl. Each 32 inputs of an output share a range: a span and a lowest value.

fn block(step: u32, column: u32) -> mat4x4f {
  let start = job.settings.weights_start;
  let codes = weights[start + step * job.settings.columns + column];
  let range = weights[start + job.settings.ranges + step / 8 * job.settings.columns + column];
  let span = halves(range.xy);
  let lowest = halves(range.zw);
  return mat4x4f(
    unpack4x8unorm(codes.x) * span + lowest,
    unpack4x8unorm(codes.y) * span + lowest,
    unpack4x8unorm(codes.z) * span + lowest,
    unpack4x8unorm(codes.w) * span + lowest,
  );
}
