//! Runs a case on a back end, with poisoned outputs between guard bytes, and compares with the reference.

use std::fmt;

use super::Case;
use crate::reference::Reference;
use crate::{ALIGNMENT, Address, Backend, DType, Error, FusedOp, NoFuse, Op, Program, Result, Rows, Value, lower};

/// Reads as a NaN in every float type, and as an index past any table.
const POISON: [u8; 2] = [0xc1, 0x7f];
const GUARD_BYTES: usize = 4 * ALIGNMENT as usize;

/// How an op is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// On the back end's kernel for it, or on those for its parts.
    Kernel,
    /// As its fallback.
    Fallback,
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernel => "kernel",
            Self::Fallback => "fallback",
        })
    }
}

/// The result of one form of one case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every output was right, and nothing else was written.
    Passed,
    /// The back end has no kernel for this fused op.
    Skipped,
    /// What was wrong.
    Failed(String),
}

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// It ran, and its results are wrong.
    #[error("{0}")]
    Wrong(String),
    /// It could not be run, which may say nothing about the kernel.
    #[error(transparent)]
    NotRun(#[from] Error),
}

/// Checks the kernel for the case's op and, if it is fused, its fallback.
pub fn check(backend: &mut dyn Backend, case: &Case) -> Vec<(Form, Outcome)> {
    let is_shortcut = !case.then.is_empty();
    if (is_shortcut || case.op.is_by_request()) && case.kernel(backend).is_none() {
        return Vec::new();
    }
    let forms: &[Form] = match case.op {
        // Only a back end that compiles its kernels as it goes has one for a run.
        Op::Fused(FusedOp::Rowwise(_)) if case.kernel(backend).is_none() => &[Form::Fallback],
        Op::Fused(_) if !is_shortcut => &[Form::Kernel, Form::Fallback],
        Op::Basic(_) | Op::Fused(_) => &[Form::Kernel],
    };
    let reference = expect(case);
    forms.iter().map(|&form| (form, outcome(backend, case, form, &reference))).collect()
}

/// Checks the kernel for the case's op, which the back end must have, and not its fallback.
pub fn check_kernel(backend: &mut dyn Backend, case: &Case) -> Result<(), Fault> {
    run_and_clear(backend, case, Form::Kernel, &expect(case)?)
}

fn outcome(backend: &mut dyn Backend, case: &Case, form: Form, reference: &Result<Reference>) -> Outcome {
    let declined = case.op.is_fused() && !case.op.has_parts() && backend.kernel(&case.op, case.class()).is_none();
    match reference {
        Err(error) => Outcome::Failed(error.to_string()),
        Ok(_) if form == Form::Kernel && declined => Outcome::Skipped,
        Ok(reference) => match run_and_clear(backend, case, form, reference) {
            Ok(()) => Outcome::Passed,
            Err(error) => Outcome::Failed(error.to_string()),
        },
    }
}

fn with_inputs(case: &Case) -> Result<Reference> {
    let mut reference = Reference::new(case.graph.matrices())?;
    case.inputs.iter().for_each(|(value, numbers)| reference.set(*value, numbers.clone()));
    Ok(reference)
}

fn expect(case: &Case) -> Result<Reference> {
    let mut reference = with_inputs(case)?;
    case.program().iter().for_each(|op| reference.run(op));
    let first = case.op.operands().writes[0];
    match &case.known {
        Some(known) if known != reference.get(first) => {
            Err(Error::Invalid(format!("the reference gives {:?}, not {known:?}", reference.get(first))))
        }
        Some(_) | None => Ok(reference),
    }
}

fn run_and_clear(backend: &mut dyn Backend, case: &Case, form: Form, reference: &Reference) -> Result<(), Fault> {
    run(backend, case, form, reference).and(backend.clear().map_err(Fault::NotRun))
}

fn run(backend: &mut dyn Backend, case: &Case, form: Form, reference: &Reference) -> Result<(), Fault> {
    let no_fuse = match form {
        Form::Kernel => NoFuse::default(),
        Form::Fallback => NoFuse::ALL,
    };
    let mut graph = case.graph.clone();
    let lowered = lower(&mut graph, std::slice::from_ref(&case.op), case.class(), backend, no_fuse)?;
    let ops: Vec<Op> = lowered.into_iter().map(|step| step.op).chain(case.then.iter().cloned()).collect();
    backend.load(graph.matrices())?;

    let mut images = Vec::new();
    let mut addresses = Vec::new();
    for &(value, _) in graph.values() {
        let bytes = case.sizes.bytes(value) as usize;
        let mut image = POISON.repeat(GUARD_BYTES + bytes.div_ceil(2));
        if let Some((_, numbers)) = case.inputs.iter().find(|(input, _)| *input == value) {
            image[GUARD_BYTES..][..bytes].copy_from_slice(&value.dtype.encode(numbers));
        }
        let buffer = backend.allocate(image.len() as u64)?;
        backend.write(Address { buffer, offset: 0 }, &image)?;
        addresses.push(Some(Address { buffer, offset: GUARD_BYTES as u64 }));
        images.push((value, buffer, image));
    }
    let program =
        Program { ops: &ops, class: case.class(), capacity: case.sizes, addresses: &addresses, workspace: None };
    let program = backend.compile(&program)?;

    let outputs = Vec::from_iter(case.program().iter().flat_map(|op| op.operands().writes));
    let mut first_results = Vec::new();
    // The second run is a replay, which shows state left behind and results that depend on timing.
    for replay in [false, true] {
        backend.run(program, case.sizes)?;
        let (mut results, mut numbers) = (Vec::new(), Vec::new());
        for (value, buffer, before) in &images {
            let (start, mut after) = (Address { buffer: *buffer, offset: 0 }, vec![0; before.len()]);
            backend.read(start, &mut after)?;
            backend.write(start, before)?;
            let inside = GUARD_BYTES..GUARD_BYTES + case.sizes.bytes(*value) as usize;
            if after[..inside.start] != before[..inside.start] || after[inside.end..] != before[inside.end..] {
                return Err(Fault::Wrong(format!("wrote outside value {}", value.id)));
            }
            if outputs.contains(value) {
                // Poison would otherwise pass where every expected element is NaN.
                if !inside.is_empty() && after == *before && case.inputs.iter().all(|(input, _)| input != value) {
                    return Err(Fault::Wrong(format!("left value {} unwritten", value.id)));
                }
                if !replay {
                    numbers.push((*value, value.dtype.decode(&after[inside])));
                }
                results.push(after);
            } else if !graph.is_scratch(*value) && after != *before {
                return Err(Fault::Wrong(format!("changed its input, value {}", value.id)));
            }
        }
        match (case.then.last(), &numbers[..]) {
            (Some(sample), [logits, tokens]) => compare_shortcut(sample, logits, tokens, reference, case)?,
            _ => numbers.iter().try_for_each(|(value, got)| compare(*value, got, reference.get(*value), case))?,
        }
        if replay && results != first_results {
            return Err(Fault::Wrong("a replay gave other bits".into()));
        }
        first_results = results;
    }
    Ok(())
}

/// A shortcut may rule a logit out, if that changes no token. Near ties are settled by those that it leaves.
fn compare_shortcut(
    sample: &Op,
    (logits, got): &(Value, Vec<f64>),
    (tokens, chosen): &(Value, Vec<f64>),
    reference: &Reference,
    case: &Case,
) -> Result<(), Fault> {
    let pairs = got.iter().zip(reference.get(*logits));
    let (left, filled_in): (Vec<f64>, Vec<f64>) =
        pairs.map(|(&got, &expected)| if got == f64::NEG_INFINITY { (got, expected) } else { (expected, got) }).unzip();
    compare(*logits, got, &left, case)?;
    let mut again = with_inputs(case)?;
    again.set(*logits, filled_in);
    again.run(sample);
    compare(*tokens, chosen, again.get(*tokens), case)
}

fn compare(value: Value, got: &[f64], expected: &[f64], case: &Case) -> Result<(), Fault> {
    assert_eq!(got.len(), expected.len(), "the reference fills the whole output");
    if value.dtype == DType::I8 && matches!(value.rows, Rows::Blocks(_)) {
        return compare_cache_codes(value, got, expected, case);
    }
    let cancellation = case.tolerance * case.terms;
    let is_narrowed = case.op.narrowed_result() == Some(value);
    for (row, (got, expected)) in got.chunks(value.width).zip(expected.chunks(value.width)).enumerate() {
        let largest = expected.iter().filter(|x| x.is_finite()).fold(0.0, |top: f64, x| top.max(x.abs()));
        let allowed = |expected: f64| match value.dtype {
            DType::I8 | DType::U32 => 0.0,
            DType::F32 => (case.tolerance * largest).max(cancellation),
            // It is rounded by up to 2^-8 after all else.
            DType::BF16 if is_narrowed => (case.tolerance * largest).max(cancellation) + expected.abs() / 256.0,
            // A stored element may round the other way. Cache rows hold many tokens, so `largest` would be too lax.
            DType::F16 => (expected.abs().max(0.01) / 1024.0).max(cancellation),
            DType::BF16 => (expected.abs().max(0.01) / 128.0).max(cancellation),
        };
        let agrees = |got: f64, expected: f64| {
            let close = expected.is_finite() && (got - expected).abs() <= allowed(expected);
            close || got == expected || (got.is_nan() && expected.is_nan())
        };
        if let Some(column) = got.iter().zip(expected).position(|(&got, &expected)| !agrees(got, expected)) {
            let id = value.id;
            let got = got[column];
            let expected = expected[column];
            return Err(Fault::Wrong(format!("value {id}, row {row}, column {column}: {got}, expected {expected}")));
        }
    }
    Ok(())
}

/// A number near the middle of two codes may round the other way in `F32`. A scale that was not rounded to `F16`
/// would move one in a hundred.
fn compare_cache_codes(value: Value, got: &[f64], expected: &[f64], case: &Case) -> Result<(), Fault> {
    let (_, before) = case.inputs.iter().find(|(input, _)| *input == value).expect("a cache is given");
    let differences =
        |other: &[f64]| Vec::from_iter(other.iter().zip(expected).map(|(a, b)| (a - b).abs()).filter(|&it| it > 0.0));
    let errors = differences(got);
    let written = differences(before).len();
    if errors.iter().any(|&error| error > 1.0) || errors.len() > 2 + written / 200 {
        return Err(Fault::Wrong(format!("value {}: {} of {written} new codes differ", value.id, errors.len())));
    }
    Ok(())
}
