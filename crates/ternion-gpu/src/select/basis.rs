//! The launch of a change of basis.

use ternion_plan::{BasisChange, Value};

use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{Source, kernel_file};

const THREADS: usize = 256;

pub fn change_basis(x: Value, BasisChange { order, signs, block }: BasisChange, out: Value) -> Launch {
    let tile = block.max(THREADS);
    let source = Source::new(&[kernel_file!("basis.cu")]).define("TILE", tile);
    let scale = (block as f32).sqrt().recip();
    let args = args![x, order, signs, out, rows: Arg::RowsOf(x), width: out.width, inputs: x.width, block, scale];
    Launch::new(source, "change_basis", THREADS, args, move |sizes| {
        [(sizes.rows(x) * out.width.div_ceil(tile)).min(GRID_AXIS_LIMIT), 1]
    })
}
