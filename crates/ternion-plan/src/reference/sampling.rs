//! From a row of logits to a token, by sorting the whole vocabulary.

use super::largest;
use crate::{NO_TOKEN, SamplingRow};

pub fn argmax(x: &[f64]) -> u32 {
    let top = largest(x);
    let sound = top.is_finite() && !x.iter().any(|x| x.is_nan());
    x.iter().position(|&x| sound && x == top).map_or(NO_TOKEN, |index| index as u32)
}

pub fn filter(logits: &[f64], settings: SamplingRow) -> Vec<f64> {
    if settings.temperature == 0.0 {
        return logits.to_vec();
    }
    if argmax(logits) == NO_TOKEN {
        return vec![f64::NAN; logits.len()];
    }
    let top = largest(logits);
    let scaled = |logit: f64| (logit - top) / f64::from(settings.temperature);
    let mut kept = logits.to_vec();
    kept.sort_by(|a, b| b.total_cmp(a));
    if let Some(&least) = (settings.top_k as usize).checked_sub(1).and_then(|last| kept.get(last)) {
        kept.retain(|&logit| logit >= least);
    }
    let wanted = f64::from(settings.top_p) * kept.iter().map(|&logit| scaled(logit).exp()).sum::<f64>();
    let mut above = 0.0;
    let mut least = top;
    for &logit in &kept {
        let share = scaled(logit).exp();
        if (settings.top_p < 1.0 && above >= wanted) || share < settings.min_p.into() {
            break;
        }
        (above, least) = (above + share, logit);
    }
    logits.iter().map(|&logit| if logit >= least { scaled(logit) } else { f64::NEG_INFINITY }).collect()
}

pub fn add_gumbel(x: &[f64], settings: SamplingRow) -> Vec<f64> {
    let noise = |token| -(-(-f64::from(settings.uniform(token))).ln_1p()).ln();
    x.iter().zip(0..).map(|(&x, token)| if settings.temperature == 0.0 { x } else { x + noise(token) }).collect()
}
