//! Penalties and logit bias. They touch a few scattered logits, so vectors would not help.

use ternion_plan::{Error, Penalize, PenaltyRow, Result, TokenRecord};

use super::Context;
use super::lookup::check_indices;

pub fn penalize<S>(cx: Context<'_, S>, Penalize { logits, penalties, records, sampled }: Penalize) -> Result<()> {
    let (penalties, records) = (cx.frame.read::<PenaltyRow>(penalties)?, cx.frame.read::<TokenRecord>(records)?);
    let sampled = cx.frame.read_to_capacity::<u32>(sampled)?;
    let records_of = |row: &PenaltyRow| records.get(row.span[0] as usize..)?.get(..row.span[1] as usize);
    let pending_of = |row: &PenaltyRow| Some(row.pending).filter(|&pending| pending != PenaltyRow::NONE_PENDING);
    check_indices("sampled row", penalties.iter().filter_map(pending_of), sampled.len())?;
    for row in penalties {
        let records = records_of(row).ok_or_else(|| Error::Invalid("a row's span is past the token records".into()))?;
        check_indices("penalized token", records.iter().map(|record| record.token), logits.width)?;
    }
    let longest = penalties.iter().map(|row| row.span[1] as usize).max().unwrap_or(0);
    cx.pool.for_rows(cx.frame.write::<f32>(logits)?, logits.width, longest, |index, logits| {
        let row = &penalties[index];
        let mut pending = pending_of(row).map(|earlier_row| sampled[earlier_row as usize]);
        for &(mut record) in records_of(row).unwrap_or_default() {
            record.in_output += u32::from(pending.take_if(|token| *token == record.token).is_some());
            adjust(&mut logits[record.token as usize], row, record);
        }
        if let Some(logit) = pending.and_then(|token| logits.get_mut(token as usize)) {
            adjust(logit, row, TokenRecord { in_output: 1, ..TokenRecord::default() });
        }
    });
    Ok(())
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
