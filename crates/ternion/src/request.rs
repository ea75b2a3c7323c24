//! What to generate, and how to choose its tokens.

use std::hash::{BuildHasher, RandomState};

use ternion_checkpoint::GenerationDefaults;
use ternion_engine::Penalties;
use ternion_plan::SamplingRow;

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum Prompt {
    Chat(String),
    Raw(String),
}

/// A prompt and its settings. A setting that is left out comes from the checkpoint. If that is greedy, setting
/// top-k, top-p or min-p samples at a temperature of 1.
///
/// The logit bias is applied first, then the repetition penalty, and then the frequency and presence penalties. They
/// also steer greedy decoding.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) prompt: Prompt,
    pub(crate) system: Option<String>,
    pub(crate) max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
}

impl Request {
    /// A user's message, to be answered through the model's chat template.
    pub fn chat(message: impl Into<String>) -> Self {
        Self::new(Prompt::Chat(message.into()))
    }

    /// Text to be continued, with no chat template.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Prompt::Raw(text.into()))
    }

    fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            system: None,
            max_tokens: None,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            seed: None,
            repetition_penalty: None,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }

    /// A system message before the user's.
    pub fn system(self, message: impl Into<String>) -> Self {
        Self { system: Some(message.into()), ..self }
    }

    /// The most tokens to generate, at least one. By default it goes on to a stop token or the context's end.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Divides the logits. Zero is greedy.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Keeps the `k` most probable tokens, and any tied with the last. Zero keeps all.
    pub fn top_k(self, k: u32) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Keeps the fewest most probable tokens that make up this share of those that top-k kept. One keeps all.
    pub fn top_p(self, share: f32) -> Self {
        Self { top_p: Some(share), ..self }
    }

    /// Keeps the tokens that have at least this share of the best one's probability. Zero keeps all.
    pub fn min_p(self, share: f32) -> Self {
        Self { min_p: Some(share), ..self }
    }

    /// Makes sampling repeatable. By default each generation draws a new seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Divides the positive logits of the tokens in the prompt or the output, and multiplies the negative ones. It is
    /// from 0.01 to 100, and one changes nothing.
    pub fn repetition_penalty(self, factor: f32) -> Self {
        Self { repetition_penalty: Some(factor), ..self }
    }

    /// Subtracted from a token's logit for each time that the output has it. It is from -2 to 2.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency_penalty: penalty, ..self }
    }

    /// Subtracted once from the logit of each token that the output has. It is from -2 to 2.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence_penalty: penalty, ..self }
    }

    /// Up to 1,024 distinct token ids, and what is added to the logit of each: from -100 to 100, or minus infinity to
    /// ban it.
    pub fn logit_bias(self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        Self { logit_bias: biases.into_iter().collect(), ..self }
    }

    /// Refuses settings that are out of range. It needs no model.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(temperature) = self.temperature.filter(|&t| !(t.is_finite() && t >= 0.0)) {
            return Err(Error::invalid(format!("the temperature must be zero or more, and is {temperature}")));
        }
        for (name, share) in [("top-p", self.top_p), ("min-p", self.min_p)] {
            if let Some(share) = share.filter(|share| !(0.0..=1.0).contains(share)) {
                return Err(Error::invalid(format!("{name} must be between 0 and 1, and is {share}")));
            }
        }
        self.penalties(1.0).check().map_err(Error::engine)
    }

    pub(crate) fn penalties(&self, default_repetition: f32) -> Penalties {
        Penalties {
            repetition: self.repetition_penalty.unwrap_or(default_repetition),
            frequency: self.frequency_penalty,
            presence: self.presence_penalty,
            biases: self.logit_bias.clone(),
        }
    }

    pub(crate) fn sampling(&self, defaults: &GenerationDefaults) -> Result<SamplingRow> {
        self.check()?;
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let default_temperature = if filtered && defaults.temperature == 0.0 { 1.0 } else { defaults.temperature };
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Ok(SamplingRow {
            temperature: self.temperature.unwrap_or(default_temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: [seed as u32, (seed >> 32) as u32],
            position: 0,
        })
    }
}
