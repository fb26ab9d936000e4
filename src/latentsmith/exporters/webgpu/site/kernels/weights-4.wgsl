// Weights in half bytes, for product.wgsl. Each 32 inputs of an output share a range: a span and a lowest value.

struct Range {
  span: vec4f,  // Enlarged, since a code is read as a whole byte.
  lowest: vec4f,
}

fn range_of(step: u32, column: u32) -> Range {
  let words = weights[job.settings.weights_start + job.settings.ranges + step / 8 * job.settings.columns + column];
  return Range(255 / 15 * halves(words.xy), halves(words.zw));
}

fn block(step: u32, column: u32, range: Range) -> mat4x4f {
  let number = step * job.settings.columns + column;
  let pair = weights[job.settings.weights_start + number / 2];
  let codes = select(pair.xy, pair.zw, number % 2 == 1);
  return mat4x4f(
    fma(unpack4x8unorm(codes.x & 0x0f0f0f0f), range.span, range.lowest),
    fma(unpack4x8unorm((codes.x >> 4) & 0x0f0f0f0f), range.span, range.lowest),
    fma(unpack4x8unorm(codes.y & 0x0f0f0f0f), range.span, range.lowest),
    fma(unpack4x8unorm((codes.y >> 4) & 0x0f0f0f0f), range.span, range.lowest),
  );
}
