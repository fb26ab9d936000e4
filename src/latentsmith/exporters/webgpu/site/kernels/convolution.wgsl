// A convolution's windows as the rows of a matrix that is never built, for product.wgsl. Upsampling is read through.

fn locate(cells: vec4u, tap: u32) -> Rows {
  let s = job.settings;
  let line = cells / s.output_width;
  let image = vec4u(line >= vec4u(s.output_height));  // There are one or two.
  // Above or left of the image, these wrap round to large numbers.
  let y = vec4u(vec4i(line - image * s.output_height) * s.stride + i32(tap / s.taps_across) - s.top);
  let x = vec4u(vec4i(cells - line * s.output_width) * s.stride + i32(tap % s.taps_across) - s.left);
  let present = (y < vec4u(s.height)) & (x < vec4u(s.width));
  let halvings = vec4u(s.zoom - 1);  // The zoom is 1 or 2.
  let starts = image * s.image_stride + (y >> halvings) * s.row_stride + (x >> halvings) * s.cell_stride;
  return Rows(s.source_start + select(vec4u(), starts, present), present);
}

fn inputs(rows: Rows, step: u32) -> mat4x4f {
  let at = rows.starts + step;
  return mat4x4f(
    select(vec4f(), vec4f(source[at.x]), rows.present.x),
    select(vec4f(), vec4f(source[at.y]), rows.present.y),
    select(vec4f(), vec4f(source[at.z]), rows.present.z),
    select(vec4f(), vec4f(source[at.w]), rows.present.w),
  );
}
