// Element-wise work, or a copy, that no other kernel took in.

struct Settings {
  count: u32,
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = 4 * thread_number(group, thread);
  if index < job.settings.count {
    finish(index, vec4f());
  }
}
