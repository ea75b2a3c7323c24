//! The result of scoring a text.

/// How probable a model finds a text.
///
/// ```
/// # std::env::set_current_dir("../..")?;
/// let mut model = ternion::Model::load("models/story-bitnet")?;
/// let sense = model.score("Once upon a time, there was a little fox.")?;
/// let nonsense = model.score("fox little a was there, time a upon Once.")?;
/// assert_eq!(sense.logprobs.len(), sense.tokens.len() - 1);
/// assert!(sense.perplexity() < nonsense.perplexity());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The text's `n` token ids.
    pub tokens: Vec<u32>,
    /// `n - 1` natural logs: entry `i` is that of the probability of token `i + 1`.
    pub logprobs: Vec<f32>,
    /// `n - 1` ids: entry `i` is the model's best guess for token `i + 1`.
    pub top_tokens: Vec<u32>,
}

impl Score {
    /// The exponential of the mean negative log-probability.
    pub fn perplexity(&self) -> f64 {
        (-self.logprobs.iter().copied().map(f64::from).sum::<f64>() / self.logprobs.len() as f64).exp()
    }
}
