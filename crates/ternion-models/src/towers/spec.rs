//! What a tower asks of images and prompts. It needs no weights, so any thread may have it.

use std::sync::Arc;

use ternion_image::{Processor, Size, View};

use super::{Markup, Tower};
use crate::layers::{Sight, TwoWay};

/// One view of an image, as a tower's plan takes it. A list that the plan has no use for is empty.
#[derive(Clone, Debug, Default)]
pub struct TowerInput {
    /// For each patch, a row of a table of positions.
    pub tokens: Vec<u32>,
    /// And another.
    pub types: Vec<u32>,
    /// Each patch's row and column.
    pub coordinates: Vec<u32>,
    /// Each patch's numbers.
    pub patches: Vec<f32>,
}

/// Cells of one view that are neighbours in a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Its place among the image's.
    pub view: usize,
    /// The first of them, among the view's.
    pub first: usize,
    /// How many they are, across and down.
    pub cells: Size,
}

/// A tower without its weights.
#[derive(Clone, Debug)]
pub struct TowerSpec {
    /// How it gets its images. They may be made smaller than its checkpoint asks.
    pub processor: Processor,
    pub(super) tower: Arc<dyn Tower>,
}

impl TowerSpec {
    pub(super) fn new(tower: Arc<dyn Tower>) -> Self {
        Self { processor: tower.processor(), tower }
    }

    /// The same, with images of at most so many tokens, or of as few as it allows.
    #[must_use]
    pub fn limited_to(&self, tokens: usize) -> Self {
        Self { processor: self.processor.limited_to(tokens), tower: self.tower.clone() }
    }

    /// Its special tokens.
    pub fn markup(&self) -> &Markup {
        self.tower.markup()
    }

    /// The token that the language model looks up in the place of an image's, if that is not the prompt's.
    pub fn stand_in(&self) -> Option<u32> {
        self.tower.stand_in()
    }

    /// The most tokens that see one another both ways, and so must share a step of the language model.
    pub fn unbroken_tokens(&self) -> usize {
        if self.sight().two_way == TwoWay::Nowhere { 0 } else { self.processor.most_cells() }
    }

    pub(crate) fn sight(&self) -> Sight {
        self.tower.sight()
    }

    /// The runs that a prompt has for an image of this size.
    pub fn runs(&self, size: Size) -> Vec<Run> {
        let layout = self.processor.layout(size);
        let cells = layout.view.map(|side| side / self.processor.cell());
        if self.markup().row_break.is_none() {
            return (0..layout.views()).map(|view| Run { view, first: 0, cells }).collect();
        }
        (0..cells.height)
            .map(|row| Run { view: 0, first: row * cells.width, cells: Size { height: 1, ..cells } })
            .collect()
    }

    /// The texts before, between and after those.
    pub fn texts(&self, size: Size) -> Vec<String> {
        let layout = self.processor.layout(size);
        self.markup().texts(layout, layout.view.height / self.processor.cell())
    }

    /// What its plan takes for `view`.
    pub fn input(&self, view: &View) -> TowerInput {
        let mut input = TowerInput::default();
        for place in view.places() {
            view.write_patch(place, &mut input.patches);
            self.tower.locate(place, view.grid(), &mut input);
        }
        input
    }
}
