//! What the engine is asked for, and what it answers.

use std::sync::Arc;

use ternion_plan::{Query, SamplingRow};

use crate::{Error, Guide, ImageFailure, ImageRun, Penalties, Result};

/// The prefix cache keeps a salt for as long as its blocks.
const MAX_SALT_BYTES: usize = 1024;

/// Names a request from its submission on. An older request has a smaller one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(crate) u64);

/// Tokens to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// Those among them that stand for images, in their order.
    pub images: Vec<ImageRun>,
    /// How many tokens at the prompt's end a follow-up may spell differently, such as a template's header for the
    /// reply. A recurrent state is saved before them.
    pub unsettled: usize,
    /// The most tokens to generate, which is at least one.
    pub max_tokens: usize,
    /// No stop token comes before this many others, unless the guide and the biases leave nothing else.
    pub min_tokens: usize,
    /// How to choose them. The engine fills in the position.
    pub sampling: SamplingRow,
    /// Applied first, also to greedy choices.
    pub penalties: Penalties,
    /// Rules tokens out, after the penalties.
    pub guide: Option<Box<dyn Guide>>,
    /// Tokens that end the sequence, and are not reported.
    pub stop_tokens: Vec<u32>,
    /// Asks for each generated token's [`Logprobs`], with this many of the most probable tokens.
    pub logprobs: Option<usize>,
    /// Asks for those of the prompt's tokens too, which rules out the prefix cache.
    pub score_prompt: bool,
    /// It shares cached prefixes only with requests that have the same salt, or that have none if it has none.
    pub cache_salt: Option<Arc<str>>,
    /// The number, from one, of the adapter that it takes among those that the plan has to choose from, or zero for none.
    pub adapter: usize,
    /// Requests with the same number, such as the choices of one prompt, count as one where the engine is shared out.
    pub group: Option<u64>,
}

impl Request {
    /// Refuses what a model of this context and vocabulary cannot serve.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        if self.prompt.is_empty() {
            return Err(Error::request("prompt", "a request needs a prompt of at least one token"));
        }
        if self.max_tokens == 0 {
            return Err(Error::request("max_tokens", "a request needs room for at least one token"));
        }
        if self.prompt.len() >= context {
            return Err(Error::TooLong { prompt: self.prompt.len(), context });
        }
        if let Some(top) = self.logprobs.filter(|&top| top > Query::MAX_TOP) {
            let message = format!("at most {} of the most probable tokens are reported, not {top}", Query::MAX_TOP);
            return Err(Error::request("logprobs", message));
        }
        if let Some(bytes) = self.cache_salt.as_deref().map(str::len).filter(|&bytes| bytes > MAX_SALT_BYTES) {
            let message = format!("a cache salt has at most {MAX_SALT_BYTES} bytes, not {bytes}");
            return Err(Error::request("cache_salt", message));
        }
        if self.score_prompt && !self.images.is_empty() {
            return Err(Error::request("images", "a prompt that has images cannot be scored"));
        }
        check_ids(&self.prompt, vocabulary)?;
        check_ids(&Vec::from_iter(self.images.iter().filter_map(|run| run.stand_in)), vocabulary)?;
        self.penalties.check_for(vocabulary)
    }
}

pub fn check_ids(tokens: &[u32], vocabulary: usize) -> Result<()> {
    let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) else { return Ok(()) };
    let message =
        format!("the input has token {token}, and the model's vocab_size is {vocabulary}; they do not belong together");
    Err(Error::request("prompt", message))
}

/// How probable the model found a token, after penalties, biases and any mask, but before the temperature and the filters.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The natural log of its probability.
    pub logprob: f32,
    /// The most probable tokens in its place, best first, each with its own.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most entries that `top` can have.
    pub const MAX_TOP: usize = Query::MAX_TOP;
}

/// Why a sequence ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// It produced a stop token.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// Its logits were not finite.
    Fault,
    /// Its guide failed for this reason, or left it no token.
    GuideFailed(String),
    /// One of its images got no features, for this reason.
    ImageFailed(ImageFailure),
}

/// What became of a sequence. Its events come in the order of these variants.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It began to run.
    Started {
        /// The tokens of its prompt that the prefix cache had.
        cached: usize,
    },
    /// The next token of its prompt was scored, from the second on.
    Scored(Logprobs),
    /// One more token.
    Token(u32, Option<Logprobs>),
    /// Its last event.
    Finished(FinishReason),
}
