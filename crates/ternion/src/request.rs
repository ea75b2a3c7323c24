//! What to generate, and how to choose its tokens.

use ternion_service::{Prompt, Prompter, Sampling};

use crate::{Error, Message, Result};

/// A prompt and its settings. A setting that is left out comes from the checkpoint. If that is greedy, setting
/// top-k, top-p or min-p samples at a temperature of 1.
///
/// The logit bias is applied first, then the repetition penalty, and then the frequency and presence penalties. They
/// also steer greedy decoding.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) inner: ternion_service::Request,
    system: Option<String>,
}

impl Request {
    /// A user's message, to be answered through the model's chat template.
    pub fn chat(message: impl Into<String>) -> Self {
        Self::conversation([Message::user(message)])
    }

    /// The messages so far, to be answered through the model's chat template.
    pub fn conversation(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Prompt::Chat(messages.into_iter().map(|message| message.0).collect()))
    }

    /// Text to be continued, with no chat template.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    fn new(prompt: Prompt) -> Self {
        Self { inner: ternion_service::Request::new(prompt), system: None }
    }

    /// A system message before the others.
    pub fn system(self, message: impl Into<String>) -> Self {
        Self { system: Some(message.into()), ..self }
    }

    /// The most tokens to generate, at least one. By default it goes on to a stop token or the context's end.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.inner.max_tokens = Some(tokens);
        self
    }

    /// Adds a string that ends the text, and is left out of it. There may be 64, of up to 256 bytes each.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.inner.stop.push(text.into());
        self
    }

    /// Divides the logits. Zero is greedy.
    pub fn temperature(self, temperature: f32) -> Self {
        self.sample(|it| it.temperature = Some(temperature))
    }

    /// Keeps the `k` most probable tokens, and any tied with the last. Zero keeps all.
    pub fn top_k(self, k: u32) -> Self {
        self.sample(|it| it.top_k = Some(k))
    }

    /// Keeps the fewest most probable tokens that make up this share of those that top-k kept. One keeps all.
    pub fn top_p(self, share: f32) -> Self {
        self.sample(|it| it.top_p = Some(share))
    }

    /// Keeps the tokens that have at least this share of the best one's probability. Zero keeps all.
    pub fn min_p(self, share: f32) -> Self {
        self.sample(|it| it.min_p = Some(share))
    }

    /// Makes sampling repeatable. By default each generation draws a new seed.
    pub fn seed(self, seed: u64) -> Self {
        self.sample(|it| it.seed = Some(seed))
    }

    /// Divides the positive logits of the tokens in the prompt or the output, and multiplies the negative ones. It is
    /// from 0.01 to 100, and one changes nothing.
    pub fn repetition_penalty(self, factor: f32) -> Self {
        self.sample(|it| it.repetition_penalty = Some(factor))
    }

    /// Subtracted from a token's logit for each time that the output has it. It is from -2 to 2.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        self.sample(|it| it.frequency_penalty = Some(penalty))
    }

    /// Subtracted once from the logit of each token that the output has. It is from -2 to 2.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        self.sample(|it| it.presence_penalty = Some(penalty))
    }

    /// Up to 1,024 distinct token ids, and what is added to the logit of each: from -100 to 100, or minus infinity to
    /// ban it.
    pub fn logit_bias(self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.sample(|it| it.logit_bias = Some(biases.into_iter().collect()))
    }

    fn sample(mut self, set: impl FnOnce(&mut Sampling)) -> Self {
        set(&mut self.inner.sampling);
        self
    }

    /// The request as the model of `prompter` is to see it.
    pub(crate) fn resolve(&self, prompter: &Prompter) -> Result<ternion_service::Request> {
        let mut request = self.inner.clone();
        match (&mut request.prompt, &self.system) {
            (Prompt::Chat(messages), Some(system)) if prompter.has_template() => {
                messages.insert(0, Message::system(system).0);
            }
            (_, Some(_)) => {
                let problem = "a system message needs a chat template: a raw prompt or a base model has none";
                return Err(Error::invalid(problem));
            }
            (Prompt::Chat(messages), None) if messages.len() == 1 && !prompter.has_template() => {
                tracing::warn!("this model has no chat template, so it continues the prompt as raw text");
                request.prompt = Prompt::Text(messages.remove(0).content);
            }
            (_, None) => {}
        }
        Ok(request)
    }
}
