//! How a request's tokens are chosen: its own settings, over the checkpoint's.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use ternion_engine::Penalties;
use ternion_formats::GenerationDefaults;
use ternion_plan::SamplingRow;

use crate::{Error, Result};

/// A setting that is left out comes from the checkpoint. If that is greedy, a filter alone samples at a temperature
/// of one. See [`SamplingRow`] and [`Penalties`].
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "each has the meaning that those types give it")]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub logit_bias: Option<Vec<(u32, f32)>>,
}

impl Sampling {
    /// A new one each time.
    pub fn random_seed() -> u64 {
        RandomState::new().hash_one(())
    }

    /// These settings, with those of `defaults` where they are left out.
    #[must_use]
    pub fn or(self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            seed: self.seed.or(defaults.seed),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            logit_bias: self.logit_bias.or_else(|| defaults.logit_bias.clone()),
        }
    }

    /// Refuses settings that are out of range.
    pub fn check(&self) -> Result<()> {
        if let Some(temperature) = self.temperature.filter(|&t| !(t.is_finite() && t >= 0.0)) {
            let message = format!("the temperature must be zero or more, and is {temperature}");
            return Err(Error::request("temperature", message));
        }
        for (setting, name, share) in [("top_p", "top-p", self.top_p), ("min_p", "min-p", self.min_p)] {
            if let Some(share) = share.filter(|share| !(0.0..=1.0).contains(share)) {
                return Err(Error::request(setting, format!("{name} must be between 0 and 1, and is {share}")));
            }
        }
        Ok(self.penalties(&GenerationDefaults::NEUTRAL).check()?)
    }

    /// What is done to the logits first.
    pub fn penalties(&self, defaults: &GenerationDefaults) -> Penalties {
        Penalties {
            repetition: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            frequency: self.frequency_penalty.unwrap_or(0.0),
            presence: self.presence_penalty.unwrap_or(0.0),
            biases: self.biases(&defaults.suppress_tokens),
        }
    }

    /// The request's own biases, and then a ban of each other token in `suppressed`, as far as the limit leaves room.
    fn biases(&self, suppressed: &[u32]) -> Vec<(u32, f32)> {
        let own = self.logit_bias.as_deref().unwrap_or_default();
        let named: HashSet<u32> = own.iter().map(|&(token, _)| token).collect();
        let bans = suppressed.iter().filter(|token| !named.contains(token)).map(|&token| (token, f32::NEG_INFINITY));
        own.iter().copied().chain(bans.take(Penalties::MAX_BIASES.saturating_sub(own.len()))).collect()
    }

    /// How they are then sampled. Each of a request's choices takes the next seed.
    pub fn row(&self, defaults: &GenerationDefaults, choice: usize) -> SamplingRow {
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let default_temperature = if filtered && defaults.temperature == 0.0 { 1.0 } else { defaults.temperature };
        let seed = self.seed.unwrap_or_else(Self::random_seed).wrapping_add(choice as u64);
        SamplingRow {
            temperature: self.temperature.unwrap_or(default_temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: [seed as u32, (seed >> 32) as u32],
            position: 0,
        }
    }
}

#[test]
fn suppressed_tokens_are_banned_unless_the_request_biases_them_or_leaves_no_room() {
    const BAN: f32 = f32::NEG_INFINITY;
    let defaults = GenerationDefaults { suppress_tokens: vec![3, 5], ..GenerationDefaults::NEUTRAL };
    let penalties = |logit_bias| Sampling { logit_bias, ..Sampling::default() }.penalties(&defaults);
    assert_eq!(penalties(None).biases, [(3, BAN), (5, BAN)]);
    assert_eq!(penalties(Some(vec![(5, 0.0), (9, 1.0)])).biases, [(5, 0.0), (9, 1.0), (3, BAN)]);

    let nearly_full = penalties(Some((10..).map(|token| (token, 1.0)).take(Penalties::MAX_BIASES - 1).collect()));
    nearly_full.check().unwrap();
    assert_eq!(nearly_full.biases.last(), Some(&(3, BAN)));
}
