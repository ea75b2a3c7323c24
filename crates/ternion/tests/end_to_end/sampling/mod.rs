//! What is sampled from known logits. Every output must also be the same fused and as the fallback.

mod exact;
mod rig;

use std::collections::BTreeSet;

use ternion_engine::{Activity, FinishReason, Penalties, Request};

use self::exact::{distribution, fits, next_tokens};
use self::rig::{MASKED, POISON, PROMPT, engines, outputs, request, run, seeded, speculating};

/// Of both signs, with a tie for the third place.
const LOGITS: [f32; 10] = [MASKED, 1.3, -0.4, 0.6, -0.1, 0.95, MASKED, 0.6, -1.2, 0.25];
const DRAWS: u32 = 3000;

/// Each filter by itself, and together.
fn filters() -> [Request; 7] {
    [
        request(0.6, 0, 1.0, 0.0),
        request(2.0, 3, 1.0, 0.0),
        request(1.0, 0, 0.8, 0.0),
        request(0.8, 0, 1.0, 0.15),
        request(1.5, 6, 0.78, 0.0),
        request(1.0, 0, 0.6, 0.3),
        request(1.2, 7, 0.95, 0.35),
    ]
}

fn penalized(request: Request, [repetition, frequency, presence]: [f32; 3], biases: &[(u32, f32)]) -> Request {
    Request { penalties: Penalties { repetition, frequency, presence, biases: biases.to_vec() }, ..request }
}

#[test]
fn first_tokens_fit_the_exact_probabilities_across_seeds() {
    let engines = &mut engines(&LOGITS);
    for request in filters() {
        let samples = outputs(engines, &seeded(&request, 1, DRAWS));
        assert!(fits(&samples, &distribution(&LOGITS, &request, 1)), "{request:?}");
    }
}

#[test]
fn pairs_of_tokens_fit_across_the_positions_of_one_seed() {
    let engines = &mut engines(&LOGITS);
    let requests = filters();
    let long: Vec<_> = requests.iter().flat_map(|request| seeded(request, DRAWS as usize, 1)).collect();
    for (request, output) in requests.iter().zip(outputs(engines, &long)) {
        let pairs: Vec<_> = output.chunks(2).map(<[u32]>::to_vec).collect();
        assert!(fits(&pairs, &distribution(&LOGITS, request, 2)), "{request:?}");
    }
}

#[test]
fn a_wide_and_even_vocabulary_fits() {
    let mut logits: Vec<f32> = (0..9001).map(|token| (token * 7919 % 9001) as f32 / 3000.0).collect();
    logits[POISON as usize] = MASKED;
    let engines = &mut engines(&logits);
    for request in [
        request(0.7, 0, 0.9, 0.0),
        request(1.0, 0, 0.002, 0.0),
        request(0.01, 40, 1.0, 0.0),
        request(0.1, 200, 0.5, 0.0),
    ] {
        let samples = outputs(engines, &seeded(&request, 1, DRAWS / 3));
        assert!(fits(&samples, &distribution(&logits, &request, 1)), "{request:?}");
    }
}

/// Each comes with a control: the samples must not fit the probabilities that there would be with no penalties.
#[test]
fn triples_of_tokens_fit_under_penalties() {
    let engines = &mut engines(&LOGITS);
    let plain = || request(0.7, 0, 1.0, 0.0);
    let requests = [
        penalized(plain(), [1.8, 0.0, 0.0], &[]),
        penalized(plain(), [1.0, -0.6, 0.0], &[]),
        penalized(plain(), [1.0, 0.0, 0.9], &[]),
        penalized(plain(), [1.0, 0.0, 0.0], &[(8, 2.0), (5, MASKED)]),
        penalized(request(0.9, 5, 0.87, 0.1), [1.6, 0.3, -1.0], &[(4, 1.5), (1, -1.7)]),
    ];
    for request in requests {
        let samples = outputs(engines, &seeded(&request, 3, DRAWS));
        assert!(fits(&samples, &distribution(&LOGITS, &request, 3)), "{request:?}");
        assert!(!fits(&samples, &distribution(&LOGITS, &plain(), 3)), "{request:?}");
    }
}

/// The draft models favour other tokens than the main one, and one is narrower and the other wider.
#[test]
fn speculation_leaves_the_distribution_and_even_the_tokens_as_they_were() {
    let (narrower, wider) = ([MASKED, 0.0, 1.0, 0.6, 0.9, 0.0, 0.5, 0.0], [&LOGITS[..], &[1.0; 2]].concat());
    // Every pair of the likely tokens is there for look-up to find.
    let prompt: Vec<u32> = [1, 3, 5, 7].iter().flat_map(|&a| [1, 3, 5, 7].map(|b| [a, b])).flatten().collect();
    let plain = Request { prompt, ..request(0.7, 6, 1.0, 0.0) };
    for request in [plain.clone(), penalized(plain, [1.3, 0.4, -0.9], &[(8, 2.0)])] {
        let requests = seeded(&request, 4, DRAWS);
        let expected = outputs(&mut engines(&LOGITS), &requests);
        for draft in [None, Some(&narrower[..]), Some(&wider[..])] {
            let engine = &mut speculating(&LOGITS, draft);
            let samples: Vec<_> = run(engine, &requests).into_iter().map(|(tokens, _)| tokens).collect();
            assert!(
                fits(&samples, &distribution(&LOGITS, &request, 4)) && samples == expected,
                "{draft:?} {request:?}"
            );
            let Activity { drafted_tokens, accepted_tokens, .. } = engine.activity();
            assert!(accepted_tokens > 100 && drafted_tokens > accepted_tokens + 100, "{:?}", engine.activity());
        }
    }
}

#[test]
fn control_samples_do_not_fit_slightly_other_settings() {
    let engines = &mut engines(&LOGITS);
    let samples = outputs(engines, &seeded(&request(0.6, 7, 1.0, 0.0), 1, DRAWS));
    let fit = |request| fits(&samples, &distribution(&LOGITS, &request, 1));
    assert!(fit(request(0.6, 7, 1.0, 0.0)));
    assert!(!fit(request(0.75, 7, 1.0, 0.0)) && !fit(request(0.6, 6, 1.0, 0.0)));
    assert!(!fit(request(0.6, 7, 0.9, 0.0)) && !fit(request(0.6, 7, 1.0, 0.1)));
}

#[test]
fn greedy_rows_of_one_batch_follow_their_own_penalties() {
    let greedy = || Request { max_tokens: 40, ..request(0.0, 0, 1.0, 0.0) };
    let requests = [
        greedy(),
        penalized(greedy(), [1.0, 0.371, 0.0], &[]),
        Request { max_tokens: 7, ..greedy() },
        penalized(greedy(), [1.9, 0.113, 0.42], &[(8, 3.0), (3, MASKED)]),
    ];
    for (request, output) in requests.iter().zip(outputs(&mut engines(&LOGITS), &requests)) {
        for (at, &token) in output.iter().enumerate() {
            assert_eq!(next_tokens(&LOGITS, request, &output[..at]), [(token, 1.0)], "token {at} of {request:?}");
        }
    }
}

#[test]
fn extreme_settings_reach_exactly_the_tokens_that_they_should() {
    let engines = &mut engines(&[MASKED, 2.0, 1.999, MASKED, 2.0, 1.5]);
    let tied = &[1, 4][..];
    let unmasked = &[1, 2, 4, 5][..];
    let cases = [
        (request(0.0, 0, 1.0, 0.0), &[1][..]),
        (request(1e-6, 0, 1.0, 0.0), tied),
        (request(f32::MIN_POSITIVE, 3, 0.9, 0.0), tied),
        (request(f32::from_bits(1), 0, 0.9, 0.5), tied),
        (request(1.0, 1, 1.0, 0.0), tied),
        (request(1.0, 0, 0.0, 0.0), tied),
        (request(1.0, 0, 1.0, 1.0), tied),
        (request(1.0, 5, 0.999, 0.0), unmasked),
        (request(1.0, 7, 1.0, 0.0), unmasked),
        (request(f32::MAX, u32::MAX, 0.999, 0.0), unmasked),
    ];
    for (request, expected) in cases {
        let reached: BTreeSet<u32> = outputs(engines, &seeded(&request, 1, 48)).concat().into_iter().collect();
        assert_eq!(Vec::from_iter(reached), expected, "{request:?}");
    }
}

#[test]
fn logits_that_are_not_numbers_fail_their_request_alone() {
    for mut engine in engines(&LOGITS) {
        for settings in [request(0.0, 0, 1.0, 0.0), penalized(request(1.0, 4, 0.9, 0.0), [1.2, 0.5, 0.5], &[])] {
            let mut requests = seeded(&settings, 5, 3);
            let mut expected = run(&mut engine, &requests);
            assert!(expected.iter().all(|(tokens, _)| tokens.len() == 5));
            requests[1].prompt = vec![PROMPT[0], POISON];
            expected[1] = (Vec::new(), FinishReason::Fault);
            assert_eq!(run(&mut engine, &requests), expected);
        }
    }
}
