//! The ops that cut, join, replace and pool rows.

use ternion_plan::{Error, Pooling, Result, Value};

use super::Context;
use super::paging::check_spans;
use super::row::row;

pub fn slice<S>(cx: Context<'_, S>, x: Value, heads: usize, start: usize, out: Value) -> Result<()> {
    let head_dim = x.width / heads;
    let kept = out.width / heads;
    let x = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write(out)?, kept, kept, |head, out| {
        out.copy_from_slice(&row(x, head_dim, head)[start..start + kept]);
    });
    Ok(())
}

pub fn join<S>(cx: Context<'_, S>, a: Value, b: Value, heads: usize, out: Value) -> Result<()> {
    let [a_dim, b_dim] = [a.width / heads, b.width / heads];
    let a = cx.frame.read::<f32>(a)?;
    let b = cx.frame.read::<f32>(b)?;
    cx.pool.for_rows(cx.frame.write(out)?, a_dim + b_dim, a_dim + b_dim, |head, out| {
        out[..a_dim].copy_from_slice(row(a, a_dim, head));
        out[a_dim..].copy_from_slice(row(b, b_dim, head));
    });
    Ok(())
}

pub fn iota<S>(cx: Context<'_, S>, out: Value) -> Result<()> {
    cx.frame.write::<u32>(out)?.iter_mut().zip((0..out.width as u32).cycle()).for_each(|(out, column)| *out = column);
    Ok(())
}

pub fn replace<S>(cx: Context<'_, S>, x: Value, flags: Value, replacements: Value, out: Value) -> Result<()> {
    let flags = cx.frame.read::<u32>(flags)?;
    let x = cx.frame.read::<f32>(x)?;
    let replacements = cx.frame.read::<f32>(replacements)?;
    cx.pool.for_rows(cx.frame.write(out)?, out.width, out.width, |token, out| {
        out.copy_from_slice(row(if flags[token] == 0 { x } else { replacements }, out.len(), token));
    });
    Ok(())
}

pub fn pool<S>(cx: Context<'_, S>, pooling: Pooling, x: Value, [spans, skipped]: [Value; 2], out: Value) -> Result<()> {
    let spans = cx.frame.read::<[u32; 2]>(spans)?;
    let skipped = cx.frame.read::<u32>(skipped)?;
    check_spans(spans, cx.frame.rows(x))?;
    if spans.len() != cx.frame.rows(out) || spans.iter().zip(skipped).any(|([_, count], skipped)| count <= skipped) {
        return Err(Error::Invalid("pooling needs a span with some tokens for each output".into()));
    }
    let cost = out.width * cx.frame.rows(x) / spans.len().max(1);
    let x = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, cost, |sequence, out| {
        let [first, end] = spans[sequence].map(|number| number as usize);
        let start = skipped[sequence] as usize;
        let indices = match pooling {
            Pooling::First => start..start + 1,
            Pooling::Last => end - 1..end,
            Pooling::Mean | Pooling::Max | Pooling::RootMean | Pooling::WeightedMean => start..end,
        };
        out.fill(if pooling == Pooling::Max { f32::NEG_INFINITY } else { 0.0 });
        let mut total = 0.0_f32;
        for index in indices {
            let terms = row(x, out.len(), first + index);
            let pairs = out.iter_mut().zip(terms);
            let weight = if pooling == Pooling::WeightedMean { index as f32 + 1.0 } else { 1.0 };
            match pooling == Pooling::Max {
                true => {
                    pairs.filter(|(top, term)| **term > **top || term.is_nan()).for_each(|(top, term)| *top = *term)
                }
                false => pairs.for_each(|(sum, term)| *sum += weight * term),
            }
            total += weight;
        }
        let divisor = match pooling {
            Pooling::Mean | Pooling::WeightedMean => total,
            Pooling::RootMean => total.sqrt(),
            Pooling::First | Pooling::Last | Pooling::Max => 1.0,
        };
        out.iter_mut().for_each(|sum| *sum /= divisor);
    });
    Ok(())
}
