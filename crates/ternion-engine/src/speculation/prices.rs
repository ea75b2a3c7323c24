//! What a step costs, and so which drafts are worth their rows.
//!
//! Prices come from the plan and not from a clock, so a request takes the same steps, and gives the same bits, each time.

use std::array::from_fn;

use ternion_plan::{Backend, Op, RowClass, Stage};

use super::{Drafting, Model, Speculation};
use crate::traffic::{cache_bytes, state_bytes, weight_bytes};
use crate::{LoweredStage, SequenceId};

/// Beyond this many rows a device is bound by arithmetic: one that uses the host's memory, and one with its own.
const MOST_ROWS: [usize; 2] = [RowClass::FEW, 64];
/// What one more row adds to a step of one on each, as a share of it.
const ROW_SHARES: [f32; 2] = [0.15, 0.06];
/// What a GPU could read while it starts a kernel.
const LAUNCH_BYTES: f32 = 4e6;
/// The share of a step for which a device idles if the next one cannot be queued ahead.
const IDLE_SHARE: f32 = 0.1;

/// Times, each as the bytes that the device could read in it.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    /// Of a step, apart from attention. More rows also meet more experts.
    pub by_rows: [f32; MOST_ROWS[1] + 1],
    /// Of each position that a row attends to.
    pub per_position: f32,
    /// Of waiting for a step's tokens before the next is queued.
    pub waiting: f32,
}

impl Prices {
    pub fn of(model: Model, programs: &[LoweredStage], backend: &dyn Backend) -> Self {
        let of_class = |class| programs.iter().filter(move |it| (it.model, it.class) == (model, class));
        // Most requests take a shortcut in place of the head, if there is one.
        let shortcut = of_class(RowClass::One).find_map(|program| program.shortcut.as_ref());
        let decodes = |it: &&LoweredStage| it.stage == Stage::Body || it.stage == Stage::Head && shortcut.is_none();
        let ops_of = |class| of_class(class).filter(decodes).flat_map(|it| &it.steps).map(|step| &step.op);
        let ops: Vec<&Op> = ops_of(RowClass::One).collect();
        // One row may have more of its ops fused, such as those of adapters.
        let launches = [ops.len(), ops_of(RowClass::Few).count().max(ops.len())];
        let runs_ahead = f32::from(backend.runs_ahead());
        let fixed = |rows| {
            runs_ahead * LAUNCH_BYTES * launches[usize::from(rows > 1)] as f32
                + shortcut.map_or(0, |it| it.bytes) as f32
        };
        let reads = |rows| fixed(rows) + ops.iter().map(|op| weight_bytes(op, rows, backend)).sum::<f64>() as f32;
        // Each row reads a recurrent state, and writes another.
        let states: usize = ops.iter().map(|op| 2 * state_bytes(op)).sum();
        let per_row = reads(1) * ROW_SHARES[usize::from(!backend.uses_host_memory())];
        let of_step = |rows: usize| reads(rows) + per_row * (rows - 1) as f32 + (states * rows) as f32;
        Self {
            by_rows: from_fn(|rows| if rows == 0 { 0.0 } else { of_step(rows) }),
            per_position: ops.iter().map(|op| cache_bytes(op, 1..=1)).sum::<f64>() as f32,
            waiting: runs_ahead * IDLE_SHARE * reads(1),
        }
    }

    /// The most rows in a step that has drafts.
    pub fn most_rows(backend: &dyn Backend) -> usize {
        MOST_ROWS[usize::from(!backend.uses_host_memory())]
    }

    /// Of one more row, at `position`, in a step that has `rows`.
    pub fn of_row(&self, rows: usize, position: usize) -> f32 {
        self.by_rows[rows + 1] - self.by_rows[rows] + self.per_position * position as f32
    }
}

/// A token that could be drafted.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub id: SequenceId,
    /// The tokens before it in its draft.
    pub depth: usize,
    pub position: usize,
    /// That it and all of those are accepted.
    pub chance: f32,
    pub needs_model: bool,
}

impl Drafting {
    /// Keeps the offers that give the most tokens for the time, in a step that has a row at each of `positions` anyway.
    /// The more rows those are, the better an offer has to be.
    pub fn choose(&self, positions: impl Iterator<Item = usize>, offers: &mut Vec<Offer>) {
        let add = |(rows, price), position| (rows + 1, price + self.prices.of_row(rows, position));
        let (rows, plain) = positions.fold((0, 0.0), add);
        offers.sort_unstable_by(|a, b| b.chance.total_cmp(&a.chance).then((a.depth, a.id).cmp(&(b.depth, b.id))));
        offers.truncate(self.guesses.min(self.rows - rows));
        if self.fixed_tokens.is_some() {
            return;
        }
        let mut tokens = rows as f32;
        let mut price = plain + self.prices.waiting;
        let mut best_speed = tokens / plain;
        let mut best_count = 0;
        // The draft model takes a step for each depth.
        let mut model_rows = [0; Speculation::MAX_TOKENS];
        for (index, offer) in offers.iter().enumerate() {
            tokens += offer.chance;
            price += self.prices.of_row(rows + index, offer.position);
            if let Some(model) = self.model.as_ref().filter(|_| offer.needs_model) {
                price += model.prices.of_row(model_rows[offer.depth], offer.position);
                model_rows[offer.depth] += 1;
            }
            if tokens / price > best_speed {
                (best_speed, best_count) = (tokens / price, index + 1);
            }
        }
        offers.truncate(best_count);
    }

    /// The chance that the draft model has to have to pay for itself, for one short sequence.
    pub fn break_even(&self) -> Option<f32> {
        let extra = self.model?.prices.of_row(0, 0) + self.prices.of_row(1, 0) + self.prices.waiting;
        Some(extra / self.prices.of_row(0, 0))
    }
}
