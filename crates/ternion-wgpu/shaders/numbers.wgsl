// Arithmetic that many shaders share. Metal compiles with fast math, so NaN and infinity are told by their bits.

const NONE = 0xffffffffu;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;
const SIGN_BIT = 0x80000000u;
const LARGEST_F16 = 65504.0;

// A constant expression may be neither NaN nor infinite, but a call is not one.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn nan() -> f32 { return from_bits(NAN_BITS); }
fn minus_infinity() -> f32 { return from_bits(SIGN_BIT | INFINITY_BITS); }

// Ordered like the magnitudes, with NaN last.
fn magnitude_bits(value: f32) -> u32 { return bitcast<u32>(value) & ~SIGN_BIT; }
fn is_nan(value: f32) -> bool { return magnitude_bits(value) > INFINITY_BITS; }

fn largest_magnitude_bits(quad: vec4f) -> u32 {
    let bits = bitcast<vec4u>(quad) & vec4u(~SIGN_BIT);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Ordered like the numbers, with both zeros equal and NaN last. It is never zero.
fn key_of(value: f32) -> u32 {
    let magnitude = magnitude_bits(value);
    let key = select(SIGN_BIT + magnitude, SIGN_BIT - magnitude, bitcast<u32>(value) >= SIGN_BIT);
    return select(key, NONE, is_nan(value));
}

fn value_of(key: u32) -> f32 { return from_bits(select(key - SIGN_BIT, 0u - key, key < SIGN_BIT)); }

fn f16_from_bits(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn bf16_from_bits(bits: u32) -> f32 { return from_bits(bits << 16u); }
fn i8_from_bits(bits: u32) -> f32 { return f32(bitcast<i32>(bits << 24u) >> 24u); }
fn f16_bits(value: f32) -> u32 { return f16_words(vec4f(value, 0.0, 0.0, 0.0)).x; }
fn i8_bits(value: f32) -> u32 { return bitcast<u32>(i32(value)) & 255u; }

fn bf16_bits(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits + 0x7fffu + (bits >> 16u & 1u), NAN_BITS, is_nan(value)) >> 16u;
}

fn f16_quad(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }

fn f16_words(quad: vec4f) -> vec2u {
    # if half
    // Some drivers pack by truncating, and convert by rounding.
    return bitcast<vec2u>(vec4h(quad));
    # else
    return vec2u(pack2x16float(quad.xy), pack2x16float(quad.zw));
    # endif
}

fn within_f16(value: f32) -> f32 { return select(clamp(value, -LARGEST_F16, LARGEST_F16), value, is_nan(value)); }

fn saturated_words(quad: vec4f) -> vec2u {
    return f16_words(vec4f(within_f16(quad.x), within_f16(quad.y), within_f16(quad.z), within_f16(quad.w)));
}

fn total(quad: vec4f) -> f32 { return (quad.x + quad.y) + (quad.z + quad.w); }

fn divide_up(count: u32, size: u32) -> u32 { return (count + size - 1u) / size; }

// ln(1 + x). A GPU's logarithm is too coarse near one, so there it is a series in x / (2 + x).
fn log1p(x: f32) -> f32 {
    let ratio = x / (2.0 + x);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (0.4 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    return select(log(1.0 + x), ratio * series, abs(x) < 0.3);
}

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(-x)); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }

# if LIMIT_BITS is defined
fn clamped_swish(x: f32) -> f32 {
    let capped = select(min(x, from_bits(LIMIT_BITS)), x, is_nan(x));
    return capped * sigmoid(max(capped * from_bits(SLOPE_BITS), -87.0));
}

fn clamped_up(x: f32) -> f32 {
    return select(clamp(x, -from_bits(LIMIT_BITS), from_bits(LIMIT_BITS)), x, is_nan(x)) + from_bits(OF_UP_BITS);
}

fn capped_swish(x: f32) -> f32 { return from_bits(LIMIT_BITS) * exact_tanh(x / from_bits(LIMIT_BITS)) * sigmoid(max(x, -87.0)); }
fn capped_up(x: f32) -> f32 { return from_bits(OF_UP_BITS) * exact_tanh(x / from_bits(OF_UP_BITS)); }
# endif

// The series are `GELU_TANH_SERIES` and `ERFC_SERIES` of the plan. Metal's fast math must not meet an infinity.
fn gelu_tanh(x: f32) -> f32 { return x * sigmoid(max(x * (1.5957692 + 0.071354814 * x * x), -87.0)); }

fn gelu(x: f32) -> f32 {
    let z = abs(x) * 0.70710678;
    let t = 2.0 / (2.0 + z);
    let high = 0.27886808 + t * (-1.135204 + t * (1.4885159 + t * (-0.82215226 + t * 0.17087277)));
    let series = -1.2655122 + t * (1.0000237 + t * (0.37409195 + t * (0.09678418 + t * (-0.18628806 + t * high))));
    let tail = 0.5 * t * exp(series - z * z);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// A GPU's own `tanh` may be coarse near zero, and NaN far from it.
fn exact_tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - 17.0 / 315.0 * square)));
    let far = select(2.0 * sigmoid(2.0 * max(x, -20.0)) - 1.0, x, is_nan(x));
    return select(far, series, abs(x) < 0.25);
}

fn relu2(x: f32) -> f32 {
    let kept = select(max(x, 0.0), x, is_nan(x));
    return kept * kept;
}
