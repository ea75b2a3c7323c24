//! Penalties and logit bias. They touch a few scattered logits, so vectors would not help.

use ternion_plan::{Error, Penalize, PenaltyRow, Result, TokenRecord};

use super::Context;
use super::lookup::check_indices;
use crate::frame::Frame;

pub fn penalize<S>(cx: Context<'_, S>, op: Penalize) -> Result<()> {
    let penalties = Penalties::read(cx.frame, op)?;
    let longest = penalties.rows.iter().map(|row| row.span[1] as usize).max().unwrap_or(0);
    cx.pool.for_rows(cx.frame.write(op.logits)?, op.logits.width, longest, |row, logits| penalties.apply(row, logits));
    Ok(())
}

/// A [`Penalize`] with its inputs at hand, and checked.
pub struct Penalties<'a> {
    rows: &'a [PenaltyRow],
    records: &'a [TokenRecord],
    sampled: &'a [u32],
}

impl<'a> Penalties<'a> {
    pub fn read(frame: &Frame<'a>, Penalize { logits, penalties, records, sampled }: Penalize) -> Result<Self> {
        let rows = frame.read(penalties)?;
        let records = frame.read(records)?;
        let sampled = frame.read_to_capacity(sampled)?;
        let penalties = Self { rows, records, sampled };
        check_indices("sampled row", rows.iter().filter_map(pending_of), sampled.len())?;
        for row in rows {
            let past = || Error::Invalid("a row's span is past the token records".into());
            let tokens = penalties.records_of(row).ok_or_else(past)?.iter().map(|record| record.token);
            check_indices("penalized token", tokens, logits.width)?;
        }
        Ok(penalties)
    }

    /// Of two values of one logit, the larger does not become the smaller.
    pub fn apply(&self, row: usize, logits: &mut [f32]) {
        let row = &self.rows[row];
        let mut pending = pending_of(row).map(|earlier_row| self.sampled[earlier_row as usize]);
        for &(mut record) in self.records_of(row).unwrap_or_default() {
            record.in_output += u32::from(pending.take_if(|token| *token == record.token).is_some());
            adjust(&mut logits[record.token as usize], row, record);
        }
        if let Some(logit) = pending.and_then(|token| logits.get_mut(token as usize)) {
            adjust(logit, row, TokenRecord { in_output: 1, ..TokenRecord::default() });
        }
    }

    fn records_of(&self, row: &PenaltyRow) -> Option<&'a [TokenRecord]> {
        self.records.get(row.span[0] as usize..)?.get(..row.span[1] as usize)
    }
}

fn pending_of(row: &PenaltyRow) -> Option<u32> {
    Some(row.pending).filter(|&pending| pending != PenaltyRow::NONE_PENDING)
}

fn adjust(logit: &mut f32, row: &PenaltyRow, record: TokenRecord) {
    *logit += record.bias;
    if record.in_prompt > 0 || record.in_output > 0 {
        *logit = if *logit > 0.0 { *logit / row.repetition } else { *logit * row.repetition };
    }
    if record.in_output > 0 {
        *logit -= row.frequency * record.in_output as f32 + row.presence;
    }
}
