//! A request's penalties and biases, and the history of its sequence that they need.

use std::ops::RangeInclusive;

use ternion_plan::{PenaltyRow, TokenRecord};

use crate::{Error, Result};

const BIASES: RangeInclusive<f32> = -100.0..=100.0;

/// What is done to a sequence's logits before they are sampled. See [`ternion_plan::Penalize`]. The default is nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    /// Scales down the tokens of the prompt and the output.
    pub repetition: f32,
    /// Subtracted for each time that the output has a token.
    pub frequency: f32,
    /// Subtracted once if the output has a token.
    pub presence: f32,
    /// Tokens, and what is added to each. Minus infinity bans one.
    pub biases: Vec<(u32, f32)>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, frequency: 0.0, presence: 0.0, biases: Vec::new() }
    }
}

impl Penalties {
    /// The most tokens that a request may bias.
    pub const MAX_BIASES: usize = 1024;

    /// Refuses what no model would take. Within these ranges, no plausible logit overflows.
    pub fn check(&self) -> Result<()> {
        within("repetition_penalty", "the repetition penalty", self.repetition, 0.01..=100.0)?;
        within("frequency_penalty", "the frequency penalty", self.frequency, -2.0..=2.0)?;
        within("presence_penalty", "the presence penalty", self.presence, -2.0..=2.0)?;
        let count = self.biases.len();
        let most = Self::MAX_BIASES;
        if count > most {
            return Err(Error::request(
                "logit_bias",
                format!("the logit bias names {count} tokens, and the limit is {most}"),
            ));
        }
        if let Some((token, bias)) = self.biases.iter().find(|(_, it)| *it != f32::NEG_INFINITY && !BIASES.contains(it))
        {
            within("logit_bias", &format!("the logit bias of token {token}, unless it is -inf,"), *bias, BIASES)?;
        }
        let mut tokens: Vec<u32> = self.biases.iter().map(|&(token, _)| token).collect();
        tokens.sort_unstable();
        match tokens.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::request("logit_bias", format!("the logit bias names token {} twice", pair[0]))),
            None => Ok(()),
        }
    }

    pub(crate) fn banned(&self) -> impl Iterator<Item = u32> {
        self.biases.iter().filter(|&&(_, bias)| bias == f32::NEG_INFINITY).map(|&(token, _)| token)
    }

    /// Also refuses biases that do not suit a vocabulary of this size.
    pub(crate) fn check_for(&self, vocabulary: usize) -> Result<()> {
        self.check()?;
        if let Some((token, _)) = self.biases.iter().find(|&&(token, _)| token as usize >= vocabulary) {
            let last = vocabulary - 1;
            return Err(Error::request(
                "logit_bias",
                format!("the logit bias names token {token}, and the model's last is {last}"),
            ));
        }
        if self.banned().count() == vocabulary {
            return Err(Error::request("logit_bias", "the logit bias bans every token"));
        }
        Ok(())
    }
}

fn within(setting: &'static str, name: &str, number: f32, range: RangeInclusive<f32>) -> Result<()> {
    if range.contains(&number) {
        return Ok(());
    }
    Err(Error::request(
        setting,
        format!("{name} must be between {} and {}, and is {number}", range.start(), range.end()),
    ))
}

/// The tokens that a sequence's penalties touch, as far as the host has seen them.
pub struct History {
    pub row: PenaltyRow,
    /// In the order of their tokens.
    records: Vec<TokenRecord>,
}

impl History {
    /// `None` if the penalties change nothing. It has room for `new_tokens` more distinct tokens.
    pub fn new(penalties: &Penalties, prompt: &[u32], new_tokens: usize) -> Option<Self> {
        if *penalties == Penalties::default() {
            return None;
        }
        let Penalties { repetition, frequency, presence, ref biases } = *penalties;
        // Only the repetition penalty looks at the prompt.
        let mut tokens = if repetition == 1.0 { Vec::new() } else { prompt.to_vec() };
        tokens.sort_unstable();
        tokens.dedup();
        let mut history = Self {
            row: PenaltyRow { repetition, frequency, presence, ..PenaltyRow::NEUTRAL },
            records: Vec::with_capacity(tokens.len() + biases.len() + new_tokens),
        };
        tokens.into_iter().for_each(|token| history.record_of(token).in_prompt = 1);
        biases.iter().for_each(|&(token, bias)| history.record_of(token).bias = bias);
        Some(history)
    }

    /// How many records it writes, with no draft.
    pub fn records(&self) -> usize {
        self.records.len()
    }

    pub fn add_output(&mut self, token: u32) {
        self.record_of(token).in_output += 1;
    }

    /// Appends to `records` those that it would have after `draft`, for the tokens below `vocabulary`.
    pub fn write(&self, draft: &[u32], vocabulary: usize, records: &mut Vec<TokenRecord>) {
        let first = records.len();
        records.extend(&self.records[..self.records.partition_point(|record| (record.token as usize) < vocabulary)]);
        draft.iter().for_each(|&token| record_in(records, first, token).in_output += 1);
    }

    fn record_of(&mut self, token: u32) -> &mut TokenRecord {
        record_in(&mut self.records, 0, token)
    }
}

/// Finds or adds a token's record among those from `first` on.
fn record_in(records: &mut Vec<TokenRecord>, first: usize, token: u32) -> &mut TokenRecord {
    let found = records[first..].binary_search_by_key(&token, |record| record.token);
    let index = found.unwrap_or_else(|index| {
        records.insert(first + index, TokenRecord { token, ..TokenRecord::default() });
        index
    });
    &mut records[first + index]
}
