//! Runs a plan that ends in hidden states or a pooled vector. Whole sequences are packed into steps with no padding, and
//! nothing is kept from one step for the next.

use bytemuck::cast_slice;
use ternion_plan::{
    BLOCK_TOKENS, Backend, CachePool, Ending, NO_SLOT, NoFuse, OptionalInputs, Plan, Rows, Sizes, Value,
};

use crate::executor::Executor;
use crate::request::check_ids;
use crate::step::Step;
use crate::{Error, LoweredStage, Model, Result};

/// Each sequence of a step may take a block of its own for its keys and values, however short it is.
const MOST_SEQUENCES: usize = 128;

/// One sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncoderInput<'a> {
    /// At least one.
    pub tokens: &'a [u32],
    /// For a plan that takes them: each token's position on each axis in turn.
    pub coordinates: &'a [u32],
    /// For a plan that takes them: the embeddings that replace those of the tokens at these indices.
    pub embeddings: &'a [(usize, &'a [f32])],
}

/// A loaded plan. Where its attention looks both ways, a token sees the whole of its sequence.
pub struct Encoder {
    executor: Executor,
    step: Step,
    inputs: OptionalInputs,
    result: Value,
    vocabulary: usize,
    long_from: Option<usize>,
}

impl Encoder {
    /// Loads the weights and compiles the kernels. No sequence may be longer than `step_tokens`.
    pub fn load(
        backend: Box<dyn Backend>,
        mut plan: Plan,
        vocabulary: usize,
        step_tokens: usize,
        no_fuse: NoFuse,
    ) -> Result<Self> {
        let (Ending::HiddenStates(result) | Ending::Pooled(result)) = plan.ending else {
            return Err(Error::request("model", "this model generates text, and gives no vectors"));
        };
        let sequences = step_tokens.min(MOST_SEQUENCES);
        let is_used = |pool| plan.graph.values().iter().any(|(value, _)| value.rows == Rows::Blocks(pool));
        let blocks = CachePool::ALL.map(|pool| if is_used(pool) { step_tokens / BLOCK_TOKENS + sequences } else { 0 });
        let capacity = Sizes {
            tokens: step_tokens,
            sequences,
            outputs: sequences,
            slots: sequences,
            blocks,
            table_entries: blocks.iter().sum(),
            ..Sizes::default()
        };
        let stages = LoweredStage::all(Model::Main, &mut plan.graph, &plan.stages, capacity, &*backend, no_fuse)?;
        let (inputs, long_from) = (plan.inputs, plan.long_from);
        let executor = Executor::load(backend, plan, stages, Vec::new(), capacity)?;
        Ok(Self { executor, step: Step::new(capacity), inputs, result, vocabulary, long_from })
    }

    /// For each of `sequences`, its vector, or the hidden states of its tokens end to end.
    pub fn encode(&mut self, mut sequences: &[EncoderInput<'_>]) -> Result<Vec<Vec<f32>>> {
        sequences.iter().try_for_each(|sequence| self.check(sequence))?;
        let capacity = self.executor.capacity;
        let mut results = Vec::new();
        while !sequences.is_empty() {
            let mut tokens = 0;
            let fits = |sequence: &&EncoderInput<'_>| {
                tokens += sequence.tokens.len();
                tokens <= capacity.tokens
            };
            let (packed, rest) = sequences.split_at(sequences.iter().take(capacity.sequences).take_while(fits).count());
            let mut numbers = self.run_step(packed)?.into_iter();
            for sequence in packed {
                let rows = if self.result.rows == Rows::Tokens { sequence.tokens.len() } else { 1 };
                results.push(Vec::from_iter(numbers.by_ref().take(rows * self.result.width)));
            }
            sequences = rest;
        }
        if results.iter().flatten().all(|number| number.is_finite()) { Ok(results) } else { Err(Error::NotFinite) }
    }

    fn check(&self, &EncoderInput { tokens, coordinates, embeddings }: &EncoderInput<'_>) -> Result<()> {
        let most = self.executor.capacity.tokens;
        if !(1..=most).contains(&tokens.len()) {
            return Err(Error::request("input", format!("an input has from 1 to {most} tokens, not {}", tokens.len())));
        }
        let wanted = self.inputs.coordinates.map_or(0, |port| port.width * tokens.len());
        if coordinates.len() != wanted {
            return Err(Error::request(
                "input",
                format!("the input needs {wanted} coordinates, not {}", coordinates.len()),
            ));
        }
        let width = self.inputs.given_embeddings.map(|[_, port]| port.width);
        if let Some((index, _)) =
            embeddings.iter().find(|(index, row)| *index >= tokens.len() || Some(row.len()) != width)
        {
            return Err(Error::request("input", format!("the embedding given for token {index} does not fit")));
        }
        check_ids(tokens, self.vocabulary)
    }

    fn run_step(&mut self, sequences: &[EncoderInput<'_>]) -> Result<Vec<f32>> {
        let Self { executor, step, inputs, long_from, .. } = self;
        step.clear_for(Model::Main);
        let mut blocks = 0..;
        for (slot, sequence) in (0..).zip(sequences) {
            let table = Vec::from_iter(blocks.by_ref().take(sequence.tokens.len().div_ceil(BLOCK_TOKENS)));
            step.push(sequence.tokens, 0, [&table; 2], [NO_SLOT, slot]);
            if let Some(least) = *long_from {
                step.set_length_of_last(sequence.tokens.len() >= least);
            }
        }
        if let Some(port) = inputs.horizons {
            let horizons = step.spans.iter().flat_map(|&[_, count]| (0..count).map(move |_| count - 1));
            executor.write_any(port, cast_slice(&Vec::from_iter(horizons)))?;
        }
        if let Some(port) = inputs.coordinates {
            executor.write_any(
                port,
                cast_slice(&Vec::from_iter(sequences.iter().flat_map(|it| it.coordinates).copied())),
            )?;
        }
        if let Some([flags_port, port]) = inputs.given_embeddings {
            let mut flags = vec![0_u32; step.tokens.len()];
            let mut rows = vec![0.0; step.tokens.len() * port.width];
            for (sequence, &[first, _]) in sequences.iter().zip(&step.spans) {
                for &(index, embedding) in sequence.embeddings {
                    flags[first as usize + index] = 1;
                    rows[(first as usize + index) * port.width..][..port.width].copy_from_slice(embedding);
                }
            }
            executor.write_any(flags_port, cast_slice(&flags))?;
            executor.write_any(port, cast_slice(&rows))?;
        }
        executor.forward(step)?;
        Ok(executor.read_result(sequences.len(), self.result)?)
    }
}
