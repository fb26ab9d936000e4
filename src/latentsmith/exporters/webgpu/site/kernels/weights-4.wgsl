// Weights in half bytes, for product.wgsl. Each 32 inputs of an output share a range: a span and a lowest value.

fn block(step: u32, column: u32) -> mat4x4f {
  let start = job.settings.weights_start;
  let number = step * job.settings.columns + column;
  let pair = weights[start + number / 2];
  let codes = select(pair.xy, pair.zw, number % 2 == 1);
  let range = weights[start + job.settings.ranges + step / 8 * job.settings.columns + column];
  let span = 255 / 15 * halves(range.xy);
  let lowest = halves(range.zw);
  return mat4x4f(
    unpack4x8unorm(codes.x & 0x0f0f0f0f) * span + lowest,
    unpack4x8unorm((codes.x >> 4) & 0x0f0f0f0f) * span + lowest,
    unpack4x8unorm(codes.y & 0x0f0f0f0f) * span + lowest,
    unpack4x8unorm((codes.y >> 4) & 0x0f0f0f0f) * span + lowest,
  );
}
