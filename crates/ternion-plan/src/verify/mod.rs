//! The one table of cases that holds every kernel and every fallback to the reference, on any back end.

mod case;
mod cases;
mod lendable;
mod random;
mod run;

pub use case::Case;
pub use cases::{large_table, model_table, quick_shortcuts, quick_table, shortcuts, table};
pub use lendable::lendable_matrices;
pub use run::{Fault, Form, Outcome, check, check_kernel};

use crate::{Backend, Op, Result};

/// Lets the back end compile the kernels of all of `cases` at once.
pub fn anticipate(backend: &mut dyn Backend, cases: &[Case]) -> Result<()> {
    let forms: Vec<Vec<Op>> = cases.iter().map(Case::all_ops).collect();
    let ops = cases.iter().zip(&forms).flat_map(|(case, ops)| ops.iter().map(|op| (op, case.class())));
    backend.anticipate(&ops.collect::<Vec<_>>())
}
