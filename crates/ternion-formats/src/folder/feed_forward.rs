//! The ways in which the gate, up and down matrices of feed-forward blocks are stored.

use ternion_plan::Projection;

use super::Folder;
use crate::{Result, rows};

/// The usual names of a block's gate, up and down projections.
pub const PARTS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

impl Folder {
    pub(super) fn dense_block(
        &self,
        block: &str,
        hidden: usize,
        inner: usize,
        biased: bool,
    ) -> Result<[Projection; 3]> {
        let fused = self.config.map.fused_feed_forward.filter(|fused| block.ends_with(fused.block));
        let split = fused.map_or(block.into(), |fused| fused.split_name(block));
        let Some(fused) = fused.filter(|_| !self.has_matrix(&format!("{split}.gate_proj"))) else {
            let load = |part: usize, rows, cols| self.linear(&format!("{split}.{}", PARTS[part]), rows, cols, biased);
            return Ok([load(0, inner, hidden)?, load(1, inner, hidden)?, load(2, hidden, inner)?]);
        };
        let both = self.linear(&format!("{block}.{}", fused.gate_up), 2 * inner, hidden, biased)?;
        let [gate, up] = [0..inner, inner..2 * inner].map(|half| rows::select_rows(&both, &[half]));
        Ok([gate, up, self.linear(&format!("{block}.{}", fused.down), hidden, inner, biased)?])
    }
}
