// Copies the row whose score is first at its greatest, as CLIP pools at its end token.

struct Settings {
  scores_start: u32,
  rows: u32,
  width: u32,  // In vectors of four.
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  let column = thread_number(group, thread);
  if column >= s.width { return; }
  var best = 0u;
  for (var row = 1u; row < s.rows; row++) {
    if scores[s.scores_start + row] > scores[s.scores_start + best] { best = row; }
  }
  finish(4 * column, fetch(4 * (best * s.width + column)));
}
