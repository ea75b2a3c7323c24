//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use ternion_checkpoint::{Rope, RopeScaling, Yarn};

/// Radians a position, for each pair of elements that turns.
pub fn frequencies(rope: &Rope, divisors: &[f32]) -> Vec<f32> {
    let scaled = (0..rope.width / 2).map(|pair| {
        let frequency = rope.theta.powf(-2.0 * pair as f64 / rope.width as f64);
        // Pairs that turn often within the original context are kept, slow ones are slowed by `factor`, and those
        // between are blended.
        let (kept, factor) = match rope.scaling {
            RopeScaling::None => return frequency,
            RopeScaling::Linear { factor } => (0.0, factor),
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
                let turns = original_context as f64 * frequency / TAU;
                (((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0), factor)
            }
            RopeScaling::Yarn(yarn) => {
                let (start, length) = blended_pairs(rope, &yarn);
                (1.0 - ((pair as f64 - start) / length).clamp(0.0, 1.0), yarn.factor)
            }
        };
        frequency * (kept + (1.0 - kept) / factor)
    });
    let divisors = divisors.iter().copied().chain(std::iter::repeat(1.0));
    scaled.zip(divisors).map(|(frequency, divisor)| (frequency / f64::from(divisor)) as f32).collect()
}

/// What the turned elements are multiplied by.
pub fn magnitude(rope: &Rope) -> f32 {
    match rope.scaling {
        RopeScaling::Yarn(yarn) => yarn.attention_factor as f32,
        RopeScaling::None | RopeScaling::Linear { .. } | RopeScaling::Llama3 { .. } => 1.0,
    }
}

/// The pair at which YaRN's blend starts, and over how many it runs.
fn blended_pairs(rope: &Rope, yarn: &Yarn) -> (f64, f64) {
    let pair_that_turns =
        |turns: f64| rope.width as f64 / 2.0 * (yarn.original_context as f64 / (turns * TAU)).log(rope.theta);
    let (start, end) = (pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow));
    let (start, end) = if yarn.truncate { (start.floor(), end.ceil()) } else { (start, end) };
    // As in transformers, the end is bounded by the width, and not by the number of pairs.
    let (start, end) = (start.max(0.0), end.min(rope.width as f64 - 1.0));
    (start, if start == end { 0.001 } else { end - start })
}
