//! A loaded model.

use ternion_checkpoint::{GenerationDefaults, TextFiles};
use ternion_engine::{Engine, Limits};
use ternion_text::{ChatTemplate, Message, Tokenizer};

use crate::request::Prompt;
use crate::{Device, Error, Generation, ModelBuilder, Request, Result, Score};

/// A prompt with more bytes than this for each token of the context is refused without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;

/// A language model, loaded on a device.
pub struct Model {
    /// It runs only while a `Generation` borrows it. Each new job drops what an abandoned one left.
    engine: Engine,
    device: Device,
    tokenizer: Tokenizer,
    text: TextFiles,
    defaults: GenerationDefaults,
}

impl Model {
    /// Loads a folder, or a hub name such as `HuggingFaceTB/SmolLM2-135M-Instruct`, with the default options.
    pub fn load(name: impl Into<String>) -> Result<Self> {
        Self::builder(name).load()
    }

    /// Starts to choose the options for loading a folder or a hub name.
    pub fn builder(name: impl Into<String>) -> ModelBuilder {
        ModelBuilder::new(name.into())
    }

    pub(crate) fn new(
        mut engine: Engine,
        tokenizer: Tokenizer,
        text: TextFiles,
        mut defaults: GenerationDefaults,
    ) -> Self {
        defaults.stop_tokens.extend(text.special_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token)));
        Self { device: Device(engine.backend().info().clone()), engine, tokenizer, text, defaults }
    }

    /// The device that it runs on, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The longest sequence in tokens, prompt and output together.
    pub fn context_size(&self) -> usize {
        self.engine.context()
    }

    /// Starts a generation. Its work is done as it is iterated over, so dropping it skips the rest.
    pub fn generate(&mut self, request: &Request) -> Result<Generation<'_>> {
        let sampling = request.sampling(&self.defaults)?;
        let (prompt, continues_prompt) = self.encode(request)?;
        let work = ternion_engine::Request {
            prompt,
            max_tokens: request.max_tokens.unwrap_or(usize::MAX),
            sampling,
            penalties: request.penalties(self.defaults.repetition_penalty),
            stop_tokens: self.defaults.stop_tokens.clone(),
        };
        self.engine.cancel_all();
        Generation::start(&mut self.engine, &self.tokenizer, work, continues_prompt)
    }

    /// The probability of each token of `text` given those before it. The text is encoded as the tokenizer does by
    /// default, with no chat template. One longer than the context is scored in windows that overlap by half.
    pub fn score(&mut self, text: &str) -> Result<Score> {
        self.score_in_chunks(text, Limits::STEP_TOKENS)
    }

    /// Like [`Self::score`], with at most `chunk` tokens in a step. One uses the decode kernels.
    pub fn score_in_chunks(&mut self, text: &str, chunk: usize) -> Result<Score> {
        let tokens = self.tokenizer.encode(text).map_err(Error::model)?;
        self.engine.cancel_all();
        let scores = self.engine.score(&tokens, chunk).map_err(Error::engine)?;
        Ok(Score { tokens, logprobs: scores.logprobs, top_tokens: scores.top_tokens })
    }

    /// The prompt's tokens, and whether the output continues its text rather than answering it.
    fn encode(&self, request: &Request) -> Result<(Vec<u32>, bool)> {
        let (Prompt::Raw(text) | Prompt::Chat(text)) = &request.prompt;
        let (bytes, context) = (text.len() + request.system.as_ref().map_or(0, String::len), self.context_size());
        if bytes > context.saturating_mul(MAX_BYTES_PER_TOKEN) {
            return Err(Error::invalid(format!(
                "a prompt of {bytes} bytes is too long for a context of {context} tokens"
            )));
        }
        let template = match request.prompt {
            Prompt::Raw(_) => None,
            Prompt::Chat(_) => self.text.chat_template.as_ref(),
        };
        let Some(template) = template else {
            if request.system.is_some() {
                return Err(Error::invalid(
                    "a system message needs a chat template: a raw prompt or a base model has none",
                ));
            }
            if matches!(request.prompt, Prompt::Chat(_)) {
                tracing::warn!("this model has no chat template, so it continues the prompt as raw text");
            }
            return Ok((self.tokenizer.encode(text).map_err(Error::model)?, true));
        };
        let message = |role: &str, content: &String| Message { role: role.into(), content: content.clone() };
        let system = request.system.as_ref().map(|system| message("system", system));
        let messages: Vec<Message> = system.into_iter().chain([message("user", text)]).collect();
        let template = ChatTemplate::new(template, &self.text.special_tokens).map_err(Error::model)?;
        Ok((template.encode(&self.tokenizer, &messages).map_err(Error::model)?, false))
    }
}
