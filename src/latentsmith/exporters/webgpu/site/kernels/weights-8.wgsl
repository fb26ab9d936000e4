// Weights in bytes, for product.wgsl. Each 32 inputs of an output share a range: a span and a lowest value.

struct Range {
  span: vec4f,
  lowest: vec4f,
}

fn range_of(step: u32, column: u32) -> Range {
  let words = weights[job.settings.weights_start + job.settings.ranges + step / 8 * job.settings.columns + column];
  return Range(halves(words.xy), halves(words.zw));
}

fn block(step: u32, column: u32, range: Range) -> mat4x4f {
  let codes = weights[job.settings.weights_start + step * job.settings.columns + column];
  return mat4x4f(
    fma(unpack4x8unorm(codes.x), range.span, range.lowest),
    fma(unpack4x8unorm(codes.y), range.span, range.lowest),
    fma(unpack4x8unorm(codes.z), range.span, range.lowest),
    fma(unpack4x8unorm(codes.w), range.span, range.lowest),
  );
}
