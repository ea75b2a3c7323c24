//! Matrices that the CPU holds, and lends to a GPU a layer at a time, for steps that are long enough to pay for the copy.

use std::ops::Range;
use std::sync::Arc;

use crate::Weight;

/// What the CPU lends. Its packing is the only one in host memory, so the borrower repacks what it takes.
#[derive(Clone)]
pub struct Loan {
    /// It starts on a page, and never moves or changes.
    pub memory: Arc<dyn AsRef<[u8]> + Send + Sync>,
    /// In the order that a step needs them.
    pub layers: Vec<Vec<Lent>>,
}

/// One matrix of a [`Loan`].
#[derive(Clone)]
pub struct Lent {
    /// Which it is.
    pub weight: Weight,
    /// Where its panels are in the loan's memory.
    pub bytes: Range<usize>,
}

/// What it costs a device to borrow some layers.
#[derive(Clone, Copy, Debug)]
pub struct LoanTerms {
    /// The memory that it takes on the device.
    pub bytes: u64,
    /// About how many weights a typical CPU multiplies by, in the time that a byte takes to reach such a device.
    pub products_per_byte: f64,
}

impl Loan {
    /// The panels of one of its matrices.
    pub fn panels(&self, lent: &Lent) -> &[u8] {
        &(*self.memory).as_ref()[lent.bytes.clone()]
    }

    /// The matrices of each layer.
    pub fn weights(&self) -> Vec<Vec<Weight>> {
        self.layers.iter().map(|layer| layer.iter().map(|lent| lent.weight).collect()).collect()
    }
}
