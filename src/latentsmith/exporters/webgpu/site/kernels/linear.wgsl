// The rows of a linear layer's input, for product.wgsl.

fn locate(rows: vec4u, tap: u32) -> Rows {
  return Rows(job.settings.source_start + rows * job.settings.row_stride, vec4(true));
}

fn inputs(rows: Rows, step: u32) -> mat4x4f {
  let at = rows.starts + step;
  return mat4x4f(vec4f(source[at.x]), vec4f(source[at.y]), vec4f(source[at.z]), vec4f(source[at.w]));
}
