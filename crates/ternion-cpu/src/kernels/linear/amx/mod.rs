//! Integer products with many tokens on Intel's matrix unit. They give the same bits as the vector kernels.
//!
//! A panel's decoded lines are already what a tile of weights must be, and a tile of sums has a line for each token.

pub mod affine;
pub mod ternary;

use crate::simd::{Line, prefetch_early};

/// Asks for the weights that are to be decoded next, a little at a time, so that memory works while the tiles do.
struct Lookahead<const P: usize> {
    next: [*const Line; P],
    lines_left: usize,
    lines_per_turn: usize,
}

impl<const P: usize> Lookahead<P> {
    /// Covers `lines` lines from each of `starts`, which need not be valid, in so many turns.
    #[inline(always)]
    fn new(starts: [*const Line; P], lines: usize, turns: usize) -> Self {
        Self { next: starts, lines_left: lines, lines_per_turn: lines.div_ceil(turns) }
    }

    #[inline(always)]
    fn turn(&mut self) {
        for _ in 0..self.lines_per_turn.min(self.lines_left) {
            for next in &mut self.next {
                prefetch_early(*next);
                *next = next.wrapping_add(1);
            }
            self.lines_left -= 1;
        }
    }
}
