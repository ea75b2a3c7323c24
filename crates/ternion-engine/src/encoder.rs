//! Runs a plan that ends in hidden states or a pooled vector. Whole sequences are packed into steps with no padding, and
//! nothing is kept from one step for the next.

use std::iter::repeat;

use bytemuck::cast_slice;
use ternion_plan::{
    Assignment, BLOCK_TOKENS, Backend, Ending, NO_SLOT, OptionalInputs, Plan, Rows, Sizes, Value, partition,
};

use crate::budget::Budget;
use crate::executor::Executor;
use crate::images::Given;
use crate::program::can_meet;
use crate::request::check_ids;
use crate::step::Step;
use crate::{Error, Limits, LoweredStage, Memory, Model, Result};

/// One sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncoderInput<'a> {
    /// At least one.
    pub tokens: &'a [u32],
    /// For a plan that takes them: each token's type, unless all have the first.
    pub types: &'a [u32],
    /// The first tokens that a pooling leaves out, which are not all.
    pub unpooled: usize,
    /// For a plan that takes them: each token's position on each axis in turn.
    pub coordinates: &'a [u32],
    /// For a plan that takes them: the embeddings that replace those of the tokens at these indices.
    pub embeddings: &'a [(usize, &'a [f32])],
    /// For a plan that takes them: each token's numbers in turn.
    pub patches: &'a [f32],
}

/// Everything that is decided about an encoder before it is loaded.
pub struct EncoderBlueprint {
    /// Each stage for each class of rows that it can meet.
    pub programs: Vec<LoweredStage>,
    /// The longest sequence.
    pub context: usize,
    /// The memory needed.
    pub memory: Memory,
    plan: Plan,
    result: Value,
    capacity: Sizes,
    step_tokens: usize,
}

impl EncoderBlueprint {
    /// Chooses kernels and sizes the steps. Refuses what `backend` cannot run, and what does not fit.
    pub fn new(mut plan: Plan, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        let (Ending::HiddenStates(result) | Ending::Pooled(result)) = plan.ending else {
            return Err(Error::request("model", "this model generates text, and gives no vectors"));
        };
        limits.check()?;
        let budget = Budget::new(backend, limits, 0)?;
        let largest = budget.encoder_step(&plan, budget.most_encoded_tokens());
        let stages = partition(&mut plan.graph, &plan.stages, &Assignment::default());
        let mut programs =
            LoweredStage::all(Model::Main, &mut plan.graph, &stages, largest, &[backend], limits.no_fuse)?;
        let (context, capacity, memory) = budget.fit_encoder(&plan, &programs, backend)?;
        programs.retain(|program| can_meet(program.stage, program.class, capacity));
        let step_tokens = limits.step_tokens.min(capacity.tokens);
        Ok(Self { programs, context, memory, plan, result, capacity, step_tokens })
    }
}

/// A loaded plan. Where its attention looks both ways, a token sees the whole of its sequence.
pub struct Encoder {
    executor: Executor,
    step: Step,
    inputs: OptionalInputs,
    result: Value,
    vocabulary: usize,
    context: usize,
    /// Only a sequence alone makes a step longer than this.
    step_tokens: usize,
    long_from: Option<usize>,
    ngram_size: usize,
    cell_tokens: Option<usize>,
}

impl Encoder {
    /// Loads the weights and compiles the kernels. `blueprint` was made for `backend`.
    pub fn load(backend: Box<dyn Backend>, blueprint: EncoderBlueprint, vocabulary: usize) -> Result<Self> {
        let EncoderBlueprint { programs, context, plan, result, capacity, step_tokens, .. } = blueprint;
        let (inputs, long_from, cell_tokens) = (plan.inputs, plan.long_from, plan.cell_tokens);
        let ngram_size = plan.ngram_size();
        let executor = Executor::load(vec![backend], plan, programs, Vec::new(), capacity)?;
        Ok(Self {
            executor,
            step: Step::new(capacity),
            inputs,
            result,
            vocabulary,
            context,
            step_tokens,
            long_from,
            ngram_size,
            cell_tokens,
        })
    }

    /// The longest sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The numbers in a row of the result.
    pub fn width(&self) -> usize {
        self.result.width
    }

    /// Whether so many `sequences` share one step, if they have so many `tokens` in all.
    pub fn takes_together(&self, sequences: usize, tokens: usize) -> bool {
        sequences == 1 || sequences <= self.executor.capacity.sequences && tokens <= self.step_tokens
    }

    /// For each of `sequences`, its vector, or the rows of its tokens or its cells end to end. Damaged weights may give
    /// numbers that are not finite.
    pub fn encode(&mut self, mut sequences: &[EncoderInput<'_>]) -> Result<Vec<Vec<f32>>> {
        sequences.iter().try_for_each(|sequence| self.check(sequence))?;
        let mut results = Vec::new();
        while !sequences.is_empty() {
            let mut tokens = 0;
            let fits = |(sequence, count): &(&EncoderInput<'_>, usize)| {
                tokens += sequence.tokens.len();
                self.takes_together(*count, tokens)
            };
            let (packed, rest) = sequences.split_at(sequences.iter().zip(1..).take_while(fits).count());
            let mut numbers = &self.run_step(packed)?[..];
            for sequence in packed {
                let rows =
                    if self.result.rows == Rows::Tokens { sequence.tokens.len() } else { self.outputs(sequence) };
                results.push(numbers.split_off(..rows * self.result.width).expect("the step had them").to_vec());
            }
            sequences = rest;
        }
        Ok(results)
    }

    fn outputs(&self, sequence: &EncoderInput<'_>) -> usize {
        self.cell_tokens.map_or(1, |each| sequence.tokens.len() / each)
    }

    fn check(
        &self,
        &EncoderInput { tokens, types, unpooled, coordinates, embeddings, patches }: &EncoderInput<'_>,
    ) -> Result<()> {
        let most = self.context;
        if !(1..=most).contains(&tokens.len()) {
            return Err(Error::request("input", format!("an input has from 1 to {most} tokens, not {}", tokens.len())));
        }
        if unpooled >= tokens.len() || !types.is_empty() && types.len() != tokens.len() {
            return Err(Error::request("input", "the input's types, or its unpooled start, do not fit its tokens"));
        }
        if let Some(each) = self.cell_tokens.filter(|&each| !tokens.len().is_multiple_of(each)) {
            return Err(Error::request("input", format!("{} tokens are not whole cells of {each}", tokens.len())));
        }
        let OptionalInputs { coordinates: of_coordinates, patches: of_patches, .. } = self.inputs;
        for (port, given, name) in
            [(of_coordinates, coordinates.len(), "coordinates"), (of_patches, patches.len(), "numbers")]
        {
            let wanted = port.map_or(0, |port| port.width * tokens.len());
            if given != wanted {
                return Err(Error::request("input", format!("the input needs {wanted} {name}, not {given}")));
            }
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
        let outputs = sequences.iter().map(|sequence| self.outputs(sequence)).sum();
        let Self { executor, step, inputs, long_from, ngram_size, .. } = self;
        step.clear_for(Model::Main);
        let mut blocks = 0..;
        for (slot, sequence) in (0..).zip(sequences) {
            let table = Vec::from_iter(blocks.by_ref().take(sequence.tokens.len().div_ceil(BLOCK_TOKENS)));
            let first = step.tokens.len();
            step.push(sequence.tokens, 0, [&table; 2], [NO_SLOT, slot]);
            step.horizons.resize(step.tokens.len(), sequence.tokens.len() as u32 - 1);
            step.coordinates.extend(sequence.coordinates);
            step.is_given.resize(step.tokens.len(), 0);
            for &(index, row) in sequence.embeddings {
                step.give(first, Given { tokens: index..index + 1, rows: row.into(), first_row: 0 });
            }
            if *ngram_size > 0 {
                step.set_ngrams_of_last(*ngram_size, std::iter::empty());
            }
            if let Some(least) = *long_from {
                step.set_length_of_last(sequence.tokens.len() >= least);
            }
        }
        if let Some(port) = inputs.token_types {
            let types = sequences.iter().flat_map(|it| it.types.iter().copied().chain(repeat(0)).take(it.tokens.len()));
            executor.write_any(port, cast_slice(&Vec::from_iter(types)))?;
        }
        if let Some(port) = inputs.unpooled {
            executor.write_any(port, cast_slice(&Vec::from_iter(sequences.iter().map(|it| it.unpooled as u32))))?;
        }
        if let Some(port) = inputs.patches {
            let mut first_row = 0;
            for sequence in sequences {
                executor.write_rows(port, first_row, cast_slice(sequence.patches))?;
                first_row += sequence.tokens.len();
            }
        }
        executor.forward(step)?;
        Ok(executor.read_result(outputs, self.result)?)
    }
}
