//! Inputs for products, made so that the rounding which a back end is allowed changes nothing.

use crate::verify::case::CaseBuilder;
use crate::{DType, Fp8, Layout, Norm, Rows, Value};

/// The columns that may share one int8 scale.
fn run_length(layout: Layout, cols: usize) -> usize {
    match layout {
        Layout::Dense(_) | Layout::Ternary(_) | Layout::Fp8(_) => cols,
        Layout::Affine(_) => 32,
    }
}

/// A row of whole int8 codes. Each run reaches the largest code, and has a power of two of its own. For FP8
/// weights they are also E4M3 codes, over four.
pub fn codes(d: &mut CaseBuilder, cols: usize, layout: Layout) -> Vec<f64> {
    jittered_codes(d, cols, layout, 0.0)
}

fn jittered_codes(d: &mut CaseBuilder, cols: usize, layout: Layout, jitter: f64) -> Vec<f64> {
    let length = run_length(layout, cols);
    let mut row = Vec::new();
    for run in 0..cols / length {
        let mut code = || d.random.below(253) as f64 - 126.0 + d.random.between(-jitter, jitter);
        let mut codes: Vec<f64> = (0..length).map(|_| code()).collect();
        codes[d.random.below(length)] = if d.random.below(2) == 0 { 127.0 } else { -127.0 };
        if matches!(layout, Layout::Fp8(_)) {
            codes.iter_mut().for_each(|code| *code = f64::from(Fp8::decode(Fp8::encode(4.0 * *code as f32))) / 4.0);
        }
        row.extend(codes.iter().map(|code| code * 0.5f64.powi(run as i32 % 3)));
    }
    row
}

/// Codes times a power of two, which differs between rows.
pub fn exact_input(d: &mut CaseBuilder, cols: usize, dtype: DType, layout: Layout) -> Value {
    let mut numbers = Vec::new();
    for row in 0..d.sizes.tokens {
        let step = match dtype {
            DType::I8 => 1.0,
            // Beyond the range of f16, as squared ReLU's outputs are.
            DType::F32 | DType::BF16 if row % 4 == 2 => 4096.0,
            DType::F32 | DType::BF16 | DType::F16 | DType::U32 => 0.5f64.powi(3 + row as i32 % 4),
        };
        numbers.extend(codes(d, cols, layout).iter().map(|code| code * step));
    }
    d.given(Rows::Tokens, cols, dtype, &numbers)
}

/// An input and a norm whose output lies well away from the ties of int8 rounding, where f32 and f64 could differ.
/// Where that rounding is the back end's choice, the output is whole codes.
pub fn normed_input(d: &mut CaseBuilder, cols: usize, layout: Layout) -> (Value, Norm) {
    let jitter = match layout {
        Layout::Dense(_) | Layout::Ternary(_) => 0.4,
        Layout::Affine(_) | Layout::Fp8(_) => 0.0,
    };
    let weights: Vec<f64> = d.random.numbers(cols, 1.0).iter().map(|w| w + 0.5f64.copysign(*w)).collect();
    let mut numbers = Vec::new();
    for _ in 0..d.sizes.tokens {
        let step = d.random.between(0.002, 0.05);
        let codes = jittered_codes(d, cols, layout, jitter);
        numbers.extend(codes.iter().zip(&weights).map(|(code, weight)| code * step / weight));
    }
    let x = d.given(Rows::Tokens, cols, DType::F32, &numbers);
    (x, Norm { weight: d.given(Rows::One, cols, DType::F32, &weights), eps: 1e-2 })
}
