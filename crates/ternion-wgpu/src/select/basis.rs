//! The launch of a change of basis.

use ternion_plan::{BasisChange, Value};

use super::Selector;
use crate::features::THREADS;
use crate::launch::Launch;

impl Selector {
    pub(super) fn change_basis(self, x: Value, BasisChange { order, signs, block }: BasisChange, out: Value) -> Launch {
        let tile = block.max(THREADS);
        let tiles = out.width.div_ceil(tile);
        self.launch("basis", out)
            .named("change_basis")
            .set("TILE", tile)
            .value("x", x)
            .value("order", order)
            .value("signs", signs)
            .value("out", out)
            .word("width", out.width)
            .word("inputs", x.width)
            .word("tiles", tiles)
            .word("block", block)
            .float("scale", (block as f32).sqrt().recip())
            .groups(move |step| step.rows * tiles)
    }
}
