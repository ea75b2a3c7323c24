//! The table, by family of ops.

mod attention;
mod norms;
mod products;
mod rowwise;
mod sampling;

use super::Case;

/// More rows than a GPU grid may have along its second or third axis.
const PAST_GRID: usize = 66_000;

/// Every case of ordinary size.
pub fn table() -> Vec<Case> {
    let families = [rowwise::cases, norms::cases, products::cases, attention::cases, sampling::cases];
    families.iter().flat_map(|cases| cases()).collect()
}

/// A few small cases, which still reach every op in each class of rows that may have its own kernel.
pub fn quick_table() -> Vec<Case> {
    let families = [rowwise::quick, norms::quick, products::quick, attention::quick, sampling::quick];
    families.iter().flat_map(|cases| cases()).collect()
}

/// Cases of more than 2^24 rows. An `F32` cannot count them, and HIP cannot give each a block of 256 threads.
pub fn large_table() -> Vec<Case> {
    norms::large()
}
