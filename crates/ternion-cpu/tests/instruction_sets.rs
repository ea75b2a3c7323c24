//! Holds every kernel and every fallback to the reference, on each instruction set.
//!
//! The usual harness can ignore a test only when it is compiled. This one does so for a set that the processor lacks.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};
use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::Backend;
use ternion_plan::verify::{Outcome, check, shortcuts, table};

fn passes_every_case(isa: Isa) -> Result<(), Failed> {
    let mut backend = CpuBackend::new(Some(3), Some(isa))?;
    backend.allow_rounding();
    let mut passed = 0;
    let mut faults = Vec::new();
    for case in table().into_iter().chain(shortcuts()) {
        for (form, outcome) in check(&mut backend, &case) {
            match outcome {
                Outcome::Passed => passed += 1,
                Outcome::Skipped | Outcome::Failed(_) => {
                    faults.push(format!("{} ({form}), {}: {outcome:?}", case.op.name(), case.label));
                }
            }
        }
    }
    match passed > 0 && faults.is_empty() {
        true => Ok(()),
        false => Err(format!("{passed} passed, and these did not:\n{}", faults.join("\n")).into()),
    }
}

fn main() -> ExitCode {
    let trial =
        |isa: Isa| Trial::test(isa.to_string(), move || passes_every_case(isa)).with_ignored_flag(!isa.is_available());
    libtest_mimic::run(&Arguments::from_args(), Isa::ALL.map(trial).into()).exit_code()
}
