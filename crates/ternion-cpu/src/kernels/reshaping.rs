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

pub fn replace<S>(cx: Context<'_, S>, x: Value, flags: Value, replacements: Value, out: Value) -> Result<()> {
    let flags = cx.frame.read::<u32>(flags)?;
    let x = cx.frame.read::<f32>(x)?;
    let replacements = cx.frame.read::<f32>(replacements)?;
    cx.pool.for_rows(cx.frame.write(out)?, out.width, out.width, |token, out| {
        out.copy_from_slice(row(if flags[token] == 0 { x } else { replacements }, out.len(), token));
    });
    Ok(())
}

pub fn pool<S>(cx: Context<'_, S>, pooling: Pooling, x: Value, spans: Value, out: Value) -> Result<()> {
    let spans = cx.frame.read::<[u32; 2]>(spans)?;
    check_spans(spans, cx.frame.rows(x))?;
    if spans.len() != cx.frame.rows(out) || spans.iter().any(|&[_, count]| count == 0) {
        return Err(Error::Invalid("pooling needs a span with some tokens for each output".into()));
    }
    let cost = out.width * cx.frame.rows(x) / spans.len().max(1);
    let x = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, cost, |sequence, out| {
        let [first, count] = spans[sequence].map(|number| number as usize);
        let tokens = match pooling {
            Pooling::Mean => first..first + count,
            Pooling::First => first..first + 1,
            Pooling::Last => first + count - 1..first + count,
        };
        out.fill(0.0);
        for token in tokens.clone() {
            let terms = row(x, out.len(), token);
            out.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        out.iter_mut().for_each(|sum| *sum /= tokens.len() as f32);
    });
    Ok(())
}
