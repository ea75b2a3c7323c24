//! Teacher-forced scoring of a text.

use ternion_plan::{BLOCK_TOKENS, CachePool, NO_SLOT, Query};

use crate::executor::{Executor, Results};
use crate::images::Images;
use crate::pipeline::StepRunner;
use crate::scheduler::Resources;
use crate::step::Step;
use crate::{Error, Model, Result};

/// One entry for each token after the first.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// The natural log of the probability that the model gave it.
    pub logprobs: Vec<f32>,
    /// The token that the model found most probable there.
    pub top_tokens: Vec<u32>,
}

/// Past the first window, each repeats half a context unscored, so that no token is scored with less before it.
pub fn score(
    executor: &mut Executor,
    context: usize,
    Resources { long_from, adapters, ngram_size, sight, .. }: Resources,
    tokens: &[u32],
    chunk: usize,
    advance: &dyn Fn(usize),
) -> Result<Scores> {
    let Some((_, inputs)) = tokens.split_last().filter(|(_, inputs)| !inputs.is_empty()) else {
        return Err(Error::request(
            "text",
            format!("scoring needs at least two tokens, and the text has {}", tokens.len()),
        ));
    };
    if chunk == 0 {
        return Err(Error::request("chunk", "a chunk needs at least one token"));
    }
    let capacity = executor.capacity;
    let chunk = chunk.min(capacity.tokens);
    let slice = capacity.outputs;
    let blocks: Vec<u32> = (0..context.min(inputs.len()).div_ceil(BLOCK_TOKENS) as u32).collect();
    // The pool of windows has room for a window and a chunk, so its blocks can simply go round.
    let ring = capacity.blocks[CachePool::Window as usize].max(1) as u32;
    let window_blocks = Vec::from_iter(blocks.iter().map(|block| block % ring));
    let mut scores = Scores::default();
    let mut step = Step::new(capacity);
    let mut results = Results::default();
    while scores.logprobs.len() < inputs.len() {
        let window_start = scores.logprobs.len().saturating_sub(context / 2);
        let window_end = inputs.len().min(window_start + context);
        for start in (window_start..window_end).step_by(chunk) {
            let end = window_end.min(start + chunk);
            step.clear_for(Model::Main);
            let tables = [&blocks, &window_blocks].map(|table| &table[..(end - window_start).div_ceil(BLOCK_TOKENS)]);
            let source = if start == window_start { NO_SLOT } else { 0 };
            step.push(&inputs[start..end], start - window_start, tables, [source, 0]);
            if let Some(least) = long_from {
                // The window's text has one token more than its inputs.
                step.set_length_of_last(window_end - window_start + 1 >= least);
            }
            if let Some(sight) = sight {
                step.set_images_of_last(&Images::default(), sight);
            }
            if ngram_size > 0 {
                step.set_ngrams_of_last(ngram_size, inputs[window_start..start].iter().rev().copied());
            }
            if adapters > 0 {
                step.set_adapter_of_last(0);
                step.output_adapters.resize(slice, 0);
            }
            executor.forward(&step)?;
            for first in (scores.logprobs.len()..end).step_by(slice) {
                let targets = &tokens[first + 1..=end.min(first + slice)];
                let queries: Vec<_> = targets.iter().map(|&target| Query { target, top: 1 }).collect();
                let tickets = executor.score(first - start, &queries)?;
                executor.collect(tickets, &mut results)?;
                for answer in (0..queries.len()).map(|row| results.logprobs(row)) {
                    scores.logprobs.push(answer.logprob);
                    scores.top_tokens.push(answer.top.first().ok_or(Error::NotFinite)?.0);
                }
            }
            advance(scores.logprobs.len());
        }
    }
    Ok(scores)
}
