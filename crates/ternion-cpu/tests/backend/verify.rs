//! Holds every kernel and every fallback to the reference, on each instruction set.

use std::io::Write;

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::verify::{Outcome, check, table};

fn passes_every_case(isa: Isa) {
    if !isa.is_available() {
        // The test harness would capture `eprintln!`.
        let _ = writeln!(std::io::stderr(), "skipped the {isa} kernels: this processor lacks those instructions");
        return;
    }
    let mut backend = CpuBackend::new(Some(3), Some(isa)).unwrap();
    let (mut passed, mut faults) = (0, Vec::new());
    for case in table() {
        for (form, outcome) in check(&mut backend, &case) {
            match outcome {
                Outcome::Passed => passed += 1,
                Outcome::Skipped | Outcome::Failed(_) => {
                    faults.push(format!("{} ({form}), {}: {outcome:?}", case.op.name(), case.label));
                }
            }
        }
    }
    assert!(passed > 0 && faults.is_empty(), "{passed} passed, and these did not:\n{}", faults.join("\n"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn amx() {
    passes_every_case(Isa::Amx);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx512_vnni() {
    passes_every_case(Isa::Avx512Vnni);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2() {
    passes_every_case(Isa::Avx2);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_with_dot_products() {
    passes_every_case(Isa::NeonDot);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon() {
    passes_every_case(Isa::Neon);
}

#[test]
fn portable() {
    passes_every_case(Isa::Portable);
}
