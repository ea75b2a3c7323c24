//! Gives a step the rows of its n-grams, from tables that stay in their files.

use std::mem::take;
use std::ops::Range;

use bytemuck::cast_slice;
use ternion_plan::{NgramTable, Result};

use super::Executor;
use crate::step::Step;

/// A table, and its rows for the step that is running.
pub struct Ngrams {
    table: NgramTable,
    rows: Vec<f32>,
}

impl Ngrams {
    pub fn new(table: NgramTable) -> Self {
        Self { table, rows: Vec::new() }
    }
}

impl Executor {
    pub(super) fn look_up_ngrams(&mut self, step: &Step) -> Result<()> {
        let size = step.ngrams.len() / step.tokens.len().max(1);
        self.ngrams.iter_mut().try_for_each(|Ngrams { table, rows }| table.look_up(&step.ngrams, size.max(1), rows))
    }

    /// Writes the rows of these of the step's `tokens` to `device`, if it takes them.
    pub(super) fn write_ngrams(&mut self, device: usize, tokens: &Range<usize>) -> Result<()> {
        let all = take(&mut self.ngrams);
        let written = all.iter().try_for_each(|Ngrams { table: NgramTable { port, .. }, rows }| {
            let own = rows.get(tokens.start * port.width..tokens.end * port.width).unwrap_or_default();
            self.on(device, |it| it.write(*port, cast_slice(own)))
        });
        self.ngrams = all;
        written
    }
}
