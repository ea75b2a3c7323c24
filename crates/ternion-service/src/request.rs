//! What to generate, and how to choose its tokens. Every front end translates to this.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;
use ternion_checkpoint::GenerationDefaults;
use ternion_engine::Penalties;
use ternion_plan::SamplingRow;
use ternion_text::{Conversation, Tool};

use crate::{Error, Result, limits};

/// What the model starts from.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// To be answered through the chat template.
    Chat(Conversation),
    /// To be continued.
    Text(String),
    /// Likewise, and taken as they are.
    Tokens(Vec<u32>),
}

/// Whether the model calls one of a conversation's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// If it likes.
    #[default]
    Auto,
    /// It must, and says nothing else.
    Required,
    /// It must call this one, once.
    Named(String),
}

/// A prompt and its settings.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt.
    pub prompt: Prompt,
    /// By default it goes on to a stop or the context's end.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the text, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end it, besides the checkpoint's.
    pub stop_tokens: Vec<u32>,
    /// Goes on past the checkpoint's stop tokens.
    pub ignore_eos: bool,
    /// See [`ternion_engine::Request::logprobs`].
    pub logprobs: Option<usize>,
    /// See [`ternion_engine::Request::score_prompt`].
    pub score_prompt: bool,
    /// Whether it calls tools.
    pub tool_choice: ToolChoice,
    /// Otherwise the first call ends the answer.
    pub parallel_calls: bool,
    /// A JSON Schema that the answer fits, unless it is a call.
    pub schema: Option<Value>,
    /// Takes the thinking out of a chat's text. Tools and schemas always do.
    pub separates_reasoning: bool,
}

impl Request {
    /// With the checkpoint's settings.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            score_prompt: false,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            schema: None,
            separates_reasoning: false,
        }
    }

    /// Refuses settings that are out of range. It needs no model.
    pub fn check(&self) -> Result<()> {
        limits::check_stops(&self.stop)?;
        limits::check_tools(self.tools(), &self.tool_choice)?;
        if let Prompt::Chat(conversation) = &self.prompt {
            limits::check_depth("messages", conversation.values())?;
            if !conversation.beginning.is_empty() && (self.schema.is_some() || self.tool_choice != ToolChoice::Auto) {
                let problem = "an answer that has been begun cannot be held to a schema or forced to call a tool";
                return Err(Error::request("messages", problem));
            }
        }
        limits::check_depth("schema", self.schema.iter())?;
        self.sampling.check()
    }

    /// Those that the model may call.
    pub fn tools(&self) -> &[Tool] {
        match &self.prompt {
            Prompt::Chat(conversation) => &conversation.tools,
            Prompt::Text(_) | Prompt::Tokens(_) => &[],
        }
    }
}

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
            biases: self.logit_bias.clone().unwrap_or_default(),
        }
    }

    /// How they are then sampled. Each of a request's choices takes the next seed.
    pub fn row(&self, defaults: &GenerationDefaults, choice: usize) -> SamplingRow {
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let default_temperature = if filtered && defaults.temperature == 0.0 { 1.0 } else { defaults.temperature };
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(())).wrapping_add(choice as u64);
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
