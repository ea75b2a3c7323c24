//! Exact probabilities, found by sorting, and Pearson's test against them.

use std::collections::BTreeMap;

use ternion_engine::Request;

/// Probabilities by outcome. One that is absent is impossible.
pub type Distribution = BTreeMap<Vec<u32>, f64>;

/// The tokens that may follow `output`, best first, with their probabilities.
pub fn next_tokens(logits: &[f32], request: &Request, output: &[u32]) -> Vec<(u32, f64)> {
    let penalties = &request.penalties;
    let settings = request.sampling;
    let penalized = |(token, &logit): (u32, &f32)| {
        let bias = penalties.biases.iter().find(|(biased, _)| *biased == token).map_or(0.0, |&(_, bias)| bias);
        let mut logit = f64::from(logit + bias);
        let times = output.iter().filter(|&&past| past == token).count();
        if times > 0 || request.prompt.contains(&token) {
            logit *= f64::from(if logit < 0.0 { penalties.repetition } else { penalties.repetition.recip() });
        }
        if times > 0 {
            logit -= f64::from(penalties.presence) + times as f64 * f64::from(penalties.frequency);
        }
        (token, logit)
    };
    let mut ranked: Vec<(u32, f64)> = (0..).zip(logits).map(penalized).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, largest) = ranked[0];
    if settings.temperature == 0.0 {
        return vec![(best, 1.0)];
    }
    ranked.iter_mut().for_each(|(_, logit)| *logit = ((*logit - largest) / f64::from(settings.temperature)).exp());

    let total = |ranked: &[(u32, f64)]| ranked.iter().map(|(_, mass)| mass).sum::<f64>();
    let keep_from = |ranked: &mut Vec<(u32, f64)>, least: f64| ranked.retain(|&(_, mass)| mass >= least);
    if let Some(&(_, least)) = (settings.top_k as usize).checked_sub(1).and_then(|last| ranked.get(last)) {
        keep_from(&mut ranked, least);
    }
    let mut lacking = f64::from(settings.top_p) * total(&ranked);
    let last = ranked.iter().find(|(_, mass)| {
        lacking -= mass;
        lacking <= 0.0
    });
    let least = last.map_or(0.0, |&(_, mass)| mass).max(settings.min_p.into()).max(f64::MIN_POSITIVE);
    keep_from(&mut ranked, least);
    let total = total(&ranked);
    ranked.into_iter().map(|(token, mass)| (token, mass / total)).collect()
}

/// Over the outputs of `length` tokens.
pub fn distribution(logits: &[f32], request: &Request, length: usize) -> Distribution {
    let Some(shorter) = length.checked_sub(1) else { return [(Vec::new(), 1.0)].into() };
    let extended = |(output, chance): (Vec<u32>, f64)| {
        let next = next_tokens(logits, request, &output).into_iter();
        next.map(move |(token, then)| ([&output[..], &[token]].concat(), chance * then))
    };
    distribution(logits, request, shorter).into_iter().flat_map(extended).collect()
}

/// Whether `samples` are all possible, and pass the chi-square test at a level of about 3 in 100,000.
pub fn fits(samples: &[Vec<u32>], exact: &Distribution) -> bool {
    const LEAST_EXPECTED: f64 = 20.0;
    const DEVIATIONS: f64 = 4.0;
    let mut counts: BTreeMap<&[u32], f64> = BTreeMap::new();
    samples.iter().for_each(|sample| *counts.entry(sample).or_default() += 1.0);
    // Rare outcomes share a bin with the next likelier ones. A bin is its expected count, and the observed one.
    let mut outcomes: Vec<_> = exact.iter().collect();
    outcomes.sort_by(|a, b| a.1.total_cmp(b.1));
    let mut bins: Vec<(f64, f64)> = Vec::new();
    for (outcome, chance) in outcomes {
        let (expected, observed) = bins.pop_if(|(expected, _)| *expected < LEAST_EXPECTED).unwrap_or_default();
        let count = counts.remove(&outcome[..]).unwrap_or(0.0);
        bins.push((expected + chance * samples.len() as f64, observed + count));
    }
    assert!(bins.len() > 1, "there is something to test");
    let chi_square: f64 = bins.iter().map(|(expected, observed)| (observed - expected).powi(2) / expected).sum();
    // Wilson and Hilferty: the cube root of chi-square over its degrees of freedom is nearly normal.
    let freedom = (bins.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    counts.is_empty() && (chi_square / freedom).cbrt() < 1.0 - variance + DEVIATIONS * variance.sqrt()
}
