// The element-wise functions that the compiler may fuse. Truth values are 0 and 1.

fn map_add(a: vec4f, b: vec4f) -> vec4f { return a + b; }
fn map_sub(a: vec4f, b: vec4f) -> vec4f { return a - b; }
fn map_mul(a: vec4f, b: vec4f) -> vec4f { return a * b; }
fn map_div(a: vec4f, b: vec4f) -> vec4f { return a / b; }
fn map_eq(a: vec4f, b: vec4f) -> vec4f { return vec4f(a == b); }
fn map_truth(x: vec4f) -> vec4f { return vec4f(x != vec4f()); }
fn map_neg(x: vec4f) -> vec4f { return -x; }
fn map_square(x: vec4f) -> vec4f { return x * x; }
fn map_cube(x: vec4f) -> vec4f { return x * x * x; }
fn map_sqrt(x: vec4f) -> vec4f { return sqrt(x); }
fn map_rsqrt(x: vec4f) -> vec4f { return inverseSqrt(x); }
fn map_exp(x: vec4f) -> vec4f { return exp(x); }
fn map_relu(x: vec4f) -> vec4f { return max(x, vec4f()); }

// The exponent is bounded, because a GPU need not give infinity when it overflows.
fn map_sigmoid(x: vec4f) -> vec4f { return 1 / (1 + exp(min(-x, vec4f(80)))); }
fn map_silu(x: vec4f) -> vec4f { return x * map_sigmoid(x); }
fn map_tanh(x: vec4f) -> vec4f { return 2 * map_sigmoid(2 * x) - 1; }

// Hendrycks and Gimpel 2016. The factor is 2 sqrt(2 / pi).
fn map_gelu_tanh(x: vec4f) -> vec4f { return x * map_sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// With erfc from Abramowitz and Stegun, 7.1.26, which is within 1.5e-7.
fn map_gelu(x: vec4f) -> vec4f {
  let z = abs(x) * 0.7071067812;
  let t = 1 / (1 + 0.3275911 * z);
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let tail = 0.5 * series * exp(-z * z);
  return x * select(tail, 1 - tail, x > vec4f());
}

// WGSL promises sin and cos only to 2^-11, and only within a half turn, while time embeddings reach thousands.
fn map_sin(x: vec4f) -> vec4f {
  let turns = round(x * 0.3183098862);
  return alternating(turns) * small_sine(less_half_turns(x, turns));
}

fn map_cos(x: vec4f) -> vec4f {
  let turns = floor(x * 0.3183098862);
  return -alternating(turns) * small_sine(less_half_turns(x, turns + 0.5));
}

fn alternating(count: vec4f) -> vec4f {
  return 1 - 4 * fract(count * 0.5);
}

// Cody and Waite's reduction: pi in two parts, of which the first is so short that its product is exact.
fn less_half_turns(x: vec4f, turns: vec4f) -> vec4f {
  return fma(turns, vec4f(-9.676535898e-4), fma(turns, vec4f(-3.140625), x));
}

// Taylor's series, which is within 6e-8 for a quarter turn either way.
fn small_sine(x: vec4f) -> vec4f {
  let s = x * x;
  return x * (1 + s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880 - s / 39916800)))));
}
