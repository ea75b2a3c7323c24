//! Teacher-forced scoring of a text.

use ternion_plan::NO_TOKEN;

use crate::executor::Executor;
use crate::scheduler::blocks_for;
use crate::step::Step;
use crate::{Error, Result};

/// One entry for each token after the first.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// The natural log of the probability that the model gave it.
    pub logprobs: Vec<f32>,
    /// The token that the model found most probable there.
    pub top_tokens: Vec<u32>,
}

/// Past the first window, each repeats half a context unscored, so that no token is scored with less before it.
pub fn score(executor: &mut Executor, context: usize, tokens: &[u32], chunk: usize) -> Result<Scores> {
    let Some((_, inputs)) = tokens.split_last().filter(|(_, inputs)| !inputs.is_empty()) else {
        return Err(Error::Request(format!("scoring needs at least two tokens, and the text has {}", tokens.len())));
    };
    if chunk == 0 {
        return Err(Error::Request("a chunk needs at least one token".into()));
    }
    let capacity = executor.capacity;
    let (chunk, slice) = (chunk.min(capacity.tokens), capacity.outputs);
    let (blocks, slot): (Vec<u32>, _) = ((0..blocks_for(context, capacity) as u32).collect(), 0);
    let (mut scores, mut step) = (Scores::default(), Step::default());
    while scores.logprobs.len() < inputs.len() {
        let window_start = scores.logprobs.len().saturating_sub(context / 2);
        let window_end = inputs.len().min(window_start + context);
        for start in (window_start..window_end).step_by(chunk) {
            let end = window_end.min(start + chunk);
            step.clear();
            let blocks = &blocks[..blocks_for(end - window_start, capacity)];
            step.push(&inputs[start..end], start - window_start, blocks, slot);
            executor.forward(&step)?;
            for first in (scores.logprobs.len()..end).step_by(slice) {
                let targets = &tokens[first + 1..=end.min(first + slice)];
                executor.score(first - start, targets, &mut scores.logprobs, &mut scores.top_tokens)?;
            }
        }
    }
    if scores.top_tokens.contains(&NO_TOKEN) { Err(Error::NotFinite) } else { Ok(scores) }
}
