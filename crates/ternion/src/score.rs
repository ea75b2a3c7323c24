//! The result of scoring a text.

/// How probable a model finds a text.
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
