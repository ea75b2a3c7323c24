//! The table, by family of ops.

mod attention;
mod products;
mod rowwise;
mod sampling;

use super::Case;

/// More rows than a GPU grid may have along its second or third axis.
const PAST_GRID: usize = 66_000;

/// Every case.
pub fn table() -> Vec<Case> {
    [rowwise::cases, products::cases, attention::cases, sampling::cases].iter().flat_map(|cases| cases()).collect()
}
