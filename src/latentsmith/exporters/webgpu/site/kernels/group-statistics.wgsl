// The second half of a group norm: the moments of each channel's group are pooled into that channel's scale and shift.
// A workgroup serves four channels of one image, which may lie in different groups. `fetch` gives weights, then biases.

struct Settings {
  moments_start: u32,
  chunks: u32,
  channels: u32,
  members: u32,  // Channels in a group.
  epsilon: f32,
}

// Counts, means and variances, for the four channels.
struct Pool {
  count: vec4f,
  mean: vec4f,
  variance: vec4f,
}

var<workgroup> pools: array<Pool, 16>;

// Chan, Golub and LeVeque 1979.
fn pooled(a: Pool, b: Pool) -> Pool {
  let count = a.count + b.count;
  let share = b.count / max(count, vec4f(1));
  let gap = b.mean - a.mean;
  return Pool(count, a.mean + share * gap, mix(a.variance, b.variance, share) + share * (1 - share) * gap * gap);
}

fn gather(at: vec4u) -> vec4f {
  return vec4f(moments[at.x], moments[at.y], moments[at.z], moments[at.w]);
}

@compute @workgroup_size(16)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let s = job.settings;
  var image = job.first_group + group.x;
  let channel = 4 * take(&image, s.channels / 4);
  let leaders = s.moments_start + image * s.chunks * 3 * s.channels + (channel + vec4u(0, 1, 2, 3)) / s.members * s.members;

  var pool = Pool();
  for (var item = thread; item < s.chunks * s.members; item += 16) {
    let at = leaders + item / s.members * 3 * s.channels + item % s.members;
    pool = pooled(pool, Pool(gather(at), gather(at + s.channels), gather(at + 2 * s.channels)));
  }
  pools[thread] = pool;
  workgroupBarrier();
  if thread > 0 { return; }
  for (var other = 1u; other < 16; other++) {
    pool = pooled(pool, pools[other]);
  }
  let scale = fetch(channel) * inverseSqrt(pool.variance + s.epsilon);
  finish(2 * image * s.channels + channel, scale);
  finish((2 * image + 1) * s.channels + channel, fetch(s.channels + channel) - pool.mean * scale);
}
