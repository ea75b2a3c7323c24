//! The ops that copy rows by index.

use ternion_plan::{Error, FROM_SAMPLED, Result, Value, Weight};

use super::Context;
use super::row::row;

pub fn embed<S>(cx: Context<'_, S>, table: Weight, tokens: Value, sampled: Value, out: Value) -> Result<()> {
    let tokens = cx.frame.read::<u32>(tokens)?;
    let sampled = cx.frame.read_to_capacity::<u32>(sampled)?;
    let earlier_row = |token: u32| token.checked_sub(FROM_SAMPLED);
    check_indices("sampled row", tokens.iter().copied().filter_map(earlier_row), sampled.len())?;
    let packed = cx.weights.get(table)?;
    let multiplier = table.multiplier();
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, out.width, |index, out| {
        let token = earlier_row(tokens[index]).map_or(tokens[index], |row| sampled[row as usize]) as usize;
        if token < table.rows {
            packed.row(token, out);
            out.iter_mut().for_each(|x| *x *= multiplier);
        } else {
            out.fill(0.0);
        }
    });
    Ok(())
}

pub fn gather<S>(cx: Context<'_, S>, x: Value, indices: Value, out: Value) -> Result<()> {
    let indices = cx.frame.read::<u32>(indices)?;
    let width = x.row_bytes();
    let x = cx.frame.read_to_capacity::<u8>(x)?;
    check_indices("row", indices.iter().copied(), x.len() / width)?;
    cx.pool.for_rows(cx.frame.write(out)?, width, out.width, |index, out| {
        out.copy_from_slice(row(x, width, indices[index] as usize));
    });
    Ok(())
}

/// Refuses any of `indices` that is not below `count`.
pub fn check_indices(what: &str, indices: impl IntoIterator<Item = u32>, count: usize) -> Result<()> {
    match indices.into_iter().find(|&index| index as usize >= count) {
        Some(index) => Err(Error::Invalid(format!("{what} {index} is out of range: there are {count}"))),
        None => Ok(()),
    }
}
