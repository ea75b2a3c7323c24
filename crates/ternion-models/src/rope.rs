//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use ternion_checkpoint::{Rope, RopeScaling};

/// Radians a position, for each pair of a head's elements.
pub fn frequencies(rope: &Rope, head_dim: usize) -> Vec<f32> {
    let unscaled = (0..head_dim / 2).map(|pair| rope.theta.powf(-2.0 * pair as f64 / head_dim as f64));
    let scaled = unscaled.map(|frequency| match rope.scaling {
        RopeScaling::None => frequency,
        // Pairs that turn often within the original context are kept, slow ones are slowed by `factor`, and those
        // between are blended.
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
            let turns = original_context as f64 * frequency / TAU;
            let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        }
    });
    scaled.map(|frequency| frequency as f32).collect()
}
