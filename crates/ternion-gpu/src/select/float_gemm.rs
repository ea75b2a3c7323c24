//! The launch for a product of many tokens that no matrix instruction takes.

use super::product::Product;
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// Of `float_gemm.cu`.
pub const TILE_TOKENS: usize = 32;
const SLOTS: usize = 64;
const THREADS: usize = 256;

pub fn launch(product: Product<'_>) -> Launch {
    let x = product.linear.x;
    let source = product
        .source(&[kernel_file!("octet.cuh"), kernel_file!("float_gemm.cu")])
        .define("NORM", product.linear.norm.is_some())
        .define("INPUT", x.dtype);
    let [norm, eps] = product.norm();
    let (row_tiles, token_tiles) = (product.row_tiles(SLOTS / product.matrices()), product.token_tiles(TILE_TOKENS));
    let args = product.args(args![x, norm, tokens: Arg::RowsOf(x), eps]);
    Launch::new(source, "float_gemm", THREADS, args, move |sizes| [row_tiles * token_tiles(sizes), 1])
}
