// Adds up the parts that a product's depth was cut into.

struct Settings {
  vectors: u32,  // In each part.
  parts: u32,
  partials_start: u32,
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let vector = thread_number(group, thread);
  if vector >= job.settings.vectors { return; }
  var sum = vec4f();
  for (var part = 0u; part < job.settings.parts; part++) {
    sum += vec4f(partials[job.settings.partials_start + part * job.settings.vectors + vector]);
  }
  finish(4 * vector, sum);
}
