//! Speculative decoding: guesses of a sequence's next tokens, its *draft*, go through the model beside its last token.
//!
//! Every row is sampled as it would be in a step of its own, with noise that depends only on the seed, the position and
//! the token. A row counts if the tokens before it were those guessed. So drafts decide how far a step gets, and never
//! which tokens come. A draft model samples with the same noise, and so agrees wherever its logits are close enough.

mod lookup;
mod odds;
mod prices;

use ternion_plan::{Plan, Rows};

pub use self::lookup::Lookup;
pub use self::odds::Odds;
pub use self::prices::{Offer, Prices};
use crate::{Error, Result};

/// Where drafts come from. By default there are none.
#[derive(Clone, Default)]
pub struct Speculation {
    /// Guesses that a sequence goes on as it did where its last tokens came before.
    pub prompt_lookup: bool,
    /// A cheaper model with the same tokens, recorded with [`ternion_plan::Builder::beside`] the main one.
    pub draft_model: Option<Plan>,
    /// Drafts this many tokens wherever they fit, whether or not that pays. By default the odds decide.
    pub draft_tokens: Option<usize>,
}

impl Speculation {
    /// The longest draft.
    pub const MAX_TOKENS: usize = 15;

    pub(crate) fn is_on(&self) -> bool {
        self.prompt_lookup || self.draft_model.is_some()
    }

    /// As much of it as `plan` can use.
    pub(crate) fn suited_to(self, plan: &Plan) -> Result<Self> {
        let is_recurrent = |plan: &Plan| plan.graph.values().iter().any(|(value, _)| value.rows == Rows::Slots);
        if self.is_on() && is_recurrent(plan) {
            tracing::warn!(
                "this model cannot use speculative decoding, since its recurrent layers cannot take back a rejected \
                 draft; it runs without"
            );
            return Ok(Self::default());
        }
        if self.draft_model.as_ref().is_some_and(is_recurrent) {
            let message = "the draft model has recurrent layers, which cannot take back a rejected draft; choose one \
                           that has only attention";
            return Err(Error::request("draft_model", message));
        }
        Ok(self)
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
    /// Of the main model's steps.
    pub prices: Prices,
}

#[derive(Clone, Copy, Debug)]
pub struct DraftModel {
    /// It may be padded to another width than the main model's.
    pub vocabulary: usize,
    pub prices: Prices,
}
