//! Speculative decoding: guesses of a sequence's next tokens, its *draft*, go through the model beside its last token.
//!
//! Every row is sampled as it would be in a step of its own, with noise that depends only on the seed, the position and
//! the token. A row counts if the tokens before it were those guessed. So drafts decide how far a step gets, and never
//! which tokens come. A draft model samples with the same noise, and so agrees wherever its logits are close enough.

mod lookup;
mod odds;
mod prices;

use ternion_plan::{Plan, Rows, Stage};

pub use self::lookup::Lookup;
pub use self::odds::{ModelOdds, Odds};
pub use self::prices::{Offer, Prices};

/// Where drafts come from. By default there are none.
#[derive(Clone, Default)]
pub struct Speculation {
    /// Guesses that a sequence goes on as it did where its last tokens came before.
    pub prompt_lookup: bool,
    /// A cheaper model with the same tokens, or a draft head, recorded with [`ternion_plan::Builder::beside`] the main one.
    pub draft_model: Option<Plan>,
    /// Drafts this many tokens wherever they fit, whether or not that pays. By default the odds decide.
    pub draft_tokens: Option<usize>,
}

impl Speculation {
    /// The longest draft.
    pub const MAX_TOKENS: usize = 15;

    /// The longest draft of a recurrent model by default, since each of its tokens takes a copy of the states.
    const RECURRENT_TOKENS: usize = 4;

    /// The longest draft that a recurrent model has room for, which is zero if there are no drafts.
    pub(crate) fn recurrent_tokens(&self) -> usize {
        let is_on = self.prompt_lookup || self.draft_model.is_some();
        if is_on { self.draft_tokens.unwrap_or(Self::RECURRENT_TOKENS) } else { 0 }
    }
}

/// How a draft model keeps up with a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftKind {
    /// It takes tokens only when it drafts, or a block at a time.
    Lagging,
    /// It takes the tokens of each of the main model's steps. Where either model is recurrent, the two share their slots, and so
    /// must be at the same token.
    InStep,
    /// It reads the main model's hidden states, and fills its cache as it [follows](Stage::Follow) each step.
    Head,
    /// Likewise, but it has only the main model's cache, and so makes all of its guesses at one position.
    BorrowingHead,
}

impl DraftKind {
    /// That of `draft`, whose graph has the main model's values too.
    pub fn of(draft: &Plan) -> Self {
        let follow = &draft.stages[Stage::Follow as usize];
        if follow.iter().flat_map(|op| op.operands().writes).any(|value| matches!(value.rows, Rows::Blocks(_))) {
            Self::Head
        } else if !follow.is_empty() {
            Self::BorrowingHead
        } else if draft.graph.values().iter().any(|(value, _)| value.rows == Rows::Slots) {
            Self::InStep
        } else {
            Self::Lagging
        }
    }

    /// The chance that its first guesses are taken to have. A head was trained on its model's own answers.
    pub fn prior(self) -> f32 {
        if self.is_head() { 0.8 } else { 0.7 }
    }

    pub fn is_head(self) -> bool {
        matches!(self, Self::Head | Self::BorrowingHead)
    }
}

/// One of the models on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Model {
    /// The one whose tokens are wanted.
    #[default]
    Main,
    /// The one that guesses them.
    Draft,
}

/// What the scheduler knows of a [`Speculation`].
#[derive(Clone, Copy, Debug)]
pub struct Drafting {
    pub looks_up: bool,
    pub model: Option<DraftModel>,
    /// See [`Speculation::draft_tokens`].
    pub fixed_tokens: Option<usize>,
    /// The most rows in a step that has drafts.
    pub rows: usize,
    /// The most of those that are guesses.
    pub guesses: usize,
    /// Of the main model's steps.
    pub prices: Prices,
}

#[derive(Clone, Copy, Debug)]
pub struct DraftModel {
    pub kind: DraftKind,
    /// It may be padded to another width than the main model's.
    pub vocabulary: usize,
    pub prices: Prices,
}
