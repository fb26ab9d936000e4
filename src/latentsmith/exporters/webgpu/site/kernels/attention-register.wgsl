// attention.wgsl with no workgroup memory: each thread takes four queries through every key, eight keys at a time.
// A workgroup keeps to one head, so that its threads read each key and value together.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  var number = job.first_group + group.x;
  let first = 256 * take(&number, blocks_of(job.settings.queries, 256)) + 4 * thread;
  let slice = SLICE * take(&number, PASSES);
  let head = head_of(number);
  if first >= job.settings.queries { return; }

  var held: array<mat4x4f, SLICE>;  // All of the queries, unless the head is deeper than one slice.
  for (var step = 0u; step < SLICE; step++) {
    held[step] = in_bits(query_block(head, first, step));
  }
  var sums: array<mat4x4f, SLICE>;
  var peak = vec4f(LOWEST_PEAK);
  var total = vec4f();
  for (var token = 0u; token < job.settings.keys; token += 8) {
    var early = starting_scores(head, first, token);
    var late = starting_scores(head, first, token + 4);
    for (var step = 0u; step < DEPTH; step++) {
      var queries: mat4x4f;
      if PASSES == 1 { queries = held[step]; } else { queries = in_bits(query_block(head, first, step)); }
      early = added(early, queries, key_block(head, token, step));
      late = added(late, queries, key_block(head, token + 4, step));
    }
    let new_peak = max(peak, max(peak_of(early), peak_of(late)));
    if any(new_peak > peak + SLACK) {
      let kept = share_of(peak, new_peak);
      peak = new_peak;
      total *= kept;
      for (var step = 0u; step < SLICE; step++) { sums[step] = scaled(sums[step], kept); }
    }
    early = shares_of(early, peak);
    late = shares_of(late, peak);
    total += total_of(early) + total_of(late);
    for (var step = 0u; step < SLICE; step++) {
      let sum = added(sums[step], early, value_block(head, token, slice + step));
      sums[step] = added(sum, late, value_block(head, token + 4, slice + step));
    }
  }
  for (var step = 0u; step < SLICE; step++) {
    finish_block(head, first, slice + step, sums[step], total);
  }
}
