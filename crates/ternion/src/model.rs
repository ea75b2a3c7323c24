//! A loaded model.

use ternion_engine::{Engine, Limits};
use ternion_service::{EngineLimits, Prompter};

use crate::{Device, Error, Generation, ModelBuilder, Request, Result, Score};

/// A language model, loaded on a device. It answers one request at a time, and keeps no prompt between them.
///
/// ```
/// use ternion::{Model, Request};
///
/// # std::env::set_current_dir("../..")?;
/// let mut model = Model::load("models/story-bitnet")?;
/// let request = Request::raw("One day").max_tokens(8).temperature(0.8).seed(7);
/// let first: String = model.generate(&request)?.collect::<Result<_, _>>()?;
/// let second: String = model.generate(&request)?.collect::<Result<_, _>>()?;
/// assert_eq!(first, second);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Model {
    /// It runs only while a `Generation` borrows it. Each new job drops what an abandoned one left.
    engine: Engine,
    device: Device,
    prompter: Prompter,
}

impl Model {
    /// Loads a folder, a GGUF file, or a hub name such as `HuggingFaceTB/SmolLM2-135M-Instruct`, with the default
    /// options.
    pub fn load(name: impl Into<String>) -> Result<Self> {
        Self::builder(name).load()
    }

    /// Starts to choose the options for loading a folder, a GGUF file or a hub name.
    pub fn builder(name: impl Into<String>) -> ModelBuilder {
        ModelBuilder::new(name.into())
    }

    pub(crate) fn new(mut engine: Engine, prompter: Prompter) -> Self {
        Self { device: Device::of(engine.backend()), engine, prompter }
    }

    /// The device that it runs on, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The longest sequence in tokens, prompt and output together.
    pub fn context_size(&self) -> usize {
        self.engine.context()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn activity(&self) -> ternion_engine::Activity {
        self.engine.activity()
    }

    /// Starts a generation. Its work is done as it is iterated over, so dropping it skips the rest.
    pub fn generate(&mut self, request: &Request) -> Result<Generation<'_>> {
        let choices = self.prompter.prepare(&request.resolve(&self.prompter)?, 1, EngineLimits::of(&self.engine));
        let (work, transcript) = choices.map_err(Error::service)?.remove(0);
        self.engine.cancel_all();
        Generation::start(&mut self.engine, self.prompter.tokenizer(), work, transcript)
    }

    /// The probability of each token of `text` given those before it. The text is encoded as the tokenizer does by
    /// default, with no chat template. One longer than the context is scored in windows that overlap by half.
    pub fn score(&mut self, text: &str) -> Result<Score> {
        self.score_in_chunks(text, Limits::STEP_TOKENS)
    }

    /// Like [`Self::score`], with at most `chunk` tokens in a step. One uses the decode kernels.
    pub fn score_in_chunks(&mut self, text: &str, chunk: usize) -> Result<Score> {
        self.score_followed(text, chunk, |_, _| ())
    }

    /// `follow` is told how many tokens have been scored, and of how many.
    pub(crate) fn score_followed(&mut self, text: &str, chunk: usize, follow: impl Fn(usize, usize)) -> Result<Score> {
        let tokens = self.prompter.tokenizer().encode(text).map_err(Error::model)?;
        self.engine.cancel_all();
        let scores = self.engine.score(&tokens, chunk, |done| follow(done, tokens.len() - 1)).map_err(Error::engine)?;
        Ok(Score { tokens, logprobs: scores.logprobs, top_tokens: scores.top_tokens })
    }
}
