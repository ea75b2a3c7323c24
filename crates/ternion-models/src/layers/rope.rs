//! Rotary position embeddings, and their frequencies.

use std::f64::consts::TAU;

use ternion_plan::Value;

use super::{Net, Sight};

/// Rotary position encoding, which pairs the first half of what it turns with the second.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's leading elements turn: an even number.
    pub width: usize,
    /// The base of the frequencies.
    pub theta: f64,
    /// How the frequencies are then adjusted.
    pub scaling: RopeScaling,
    /// What each pair's frequency is further divided by, unless it is empty. GGUF stores Llama 3's scaling so.
    pub divisors: Vec<f32>,
}

/// An adjustment of the rotary frequencies, for contexts longer than the model first learned.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    /// The frequencies are used as they are.
    None,
    /// Every wavelength is stretched alike.
    Linear {
        /// By how much.
        factor: f64,
    },
    /// YaRN: like `Llama3`, but blended by the pair's index, and with longer queries and keys.
    Yarn(Yarn),
    /// Llama 3.1: long wavelengths are stretched, short ones kept, and those between blended.
    Llama3 {
        /// How much the long wavelengths are stretched.
        factor: f64,
        /// Wavelengths above `original_context / low_freq_factor` are long.
        low_freq_factor: f64,
        /// Wavelengths below `original_context / high_freq_factor` are short. Never below `low_freq_factor`.
        high_freq_factor: f64,
        /// The context before it was extended.
        original_context: usize,
    },
    /// LongRoPE: each frequency has a divisor for sequences that fit the original context, and one for longer ones.
    Long {
        /// Those two, for each pair.
        divisors: [Vec<f32>; 2],
        /// Multiplies the cosines and sines, at any length.
        attention_factor: f64,
        /// The context before it was extended.
        original_context: usize,
    },
}

/// The settings of [`RopeScaling::Yarn`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// How much the long wavelengths are stretched.
    pub factor: f64,
    /// Pairs that turn more often than this within the original context are kept.
    pub beta_fast: f64,
    /// Pairs that turn less often than this are stretched in full.
    pub beta_slow: f64,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
    /// Multiplies the cosines and sines.
    pub attention_factor: f64,
    /// The context before it was extended.
    pub original_context: usize,
}

impl Yarn {
    /// The paper's settings for this stretch of this context.
    pub fn new(factor: f64, original_context: usize) -> Self {
        let attention_factor = Self::growth(factor, 1.0);
        Self { factor, beta_fast: 32.0, beta_slow: 1.0, truncate: true, attention_factor, original_context }
    }

    /// How much longer the queries and keys get, with `weight` times the paper's correction.
    pub fn growth(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.max(1.0).ln()
    }
}

impl Rope {
    /// One with no scaling.
    pub fn plain(width: usize, theta: f64) -> Self {
        Self { width, theta, scaling: RopeScaling::None, divisors: Vec::new() }
    }

    /// The cosines and sines of the step's positions, which all layers with this RoPE share.
    pub fn rotations(&self, net: &mut Net<'_>) -> Value {
        if let Some(sections) = net.sight.and_then(|sight| sight.sections) {
            let pairs = self.frequencies().into_iter().enumerate().map(|(pair, it)| (Sight::axis(sections, pair), it));
            return net.plan.rotations_on_axes(3, &Vec::from_iter(pairs), self.magnitude());
        }
        let RopeScaling::Long { divisors, original_context, .. } = &self.scaling else {
            return net.plan.rotations(self.frequencies(), self.magnitude());
        };
        let frequencies = divisors.clone().map(|divisors| Self { divisors, ..self.clone() }.frequencies());
        net.plan.rotations_by_length(frequencies, original_context + 1, self.magnitude())
    }

    /// Radians a position, for each pair of elements that turns.
    pub fn frequencies(&self) -> Vec<f32> {
        let scaled = (0..self.width / 2).map(|pair| {
            let frequency = self.theta.powf(-2.0 * pair as f64 / self.width as f64);
            // Pairs that turn often within the original context are kept, slow ones are slowed by `factor`, and those
            // between are blended.
            let (kept, factor) = match self.scaling {
                RopeScaling::None | RopeScaling::Long { .. } => return frequency,
                RopeScaling::Linear { factor } => (0.0, factor),
                RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
                    let turns = original_context as f64 * frequency / TAU;
                    (((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0), factor)
                }
                RopeScaling::Yarn(yarn) => {
                    let (start, length) = self.blended_pairs(&yarn);
                    (1.0 - ((pair as f64 - start) / length).clamp(0.0, 1.0), yarn.factor)
                }
            };
            frequency * (kept + (1.0 - kept) / factor)
        });
        let divisors = self.divisors.iter().copied().chain(std::iter::repeat(1.0));
        scaled.zip(divisors).map(|(frequency, divisor)| (frequency / f64::from(divisor)) as f32).collect()
    }

    /// What the turned elements are multiplied by.
    pub fn magnitude(&self) -> f32 {
        match self.scaling {
            RopeScaling::Yarn(yarn) => yarn.attention_factor as f32,
            RopeScaling::Long { attention_factor, .. } => attention_factor as f32,
            RopeScaling::None | RopeScaling::Linear { .. } | RopeScaling::Llama3 { .. } => 1.0,
        }
    }

    /// The pair at which YaRN's blend starts, and over how many it runs.
    fn blended_pairs(&self, yarn: &Yarn) -> (f64, f64) {
        let pair_that_turns =
            |turns: f64| self.width as f64 / 2.0 * (yarn.original_context as f64 / (turns * TAU)).log(self.theta);
        let start = pair_that_turns(yarn.beta_fast);
        let end = pair_that_turns(yarn.beta_slow);
        let (start, end) = if yarn.truncate { (start.floor(), end.ceil()) } else { (start, end) };
        // As in transformers, the end is bounded by the width, and not by the number of pairs.
        let start = start.max(0.0);
        let end = end.min(self.width as f64 - 1.0);
        (start, if start == end { 0.001 } else { end - start })
    }
}
