//! Products with many tokens on Intel's matrix unit. Those of integers give the same bits as the vector kernels.
//!
//! A panel's decoded lines are already what a tile of weights must be, and a tile of sums has a line for each token.

pub mod affine;
pub mod unscaled;

use crate::simd::{Line, prefetch_early};

/// Asks for the weights that are to be decoded next, a little at a time, so that memory works while the tiles do.
struct Lookahead<const P: usize> {
    next: [*const Line; P],
    lines_left: usize,
    lines_per_turn: usize,
}

impl<const P: usize> Lookahead<P> {
    /// Covers `lines` lines of each panel from `done` on, in so many turns. After these panels come the next `P`.
    #[inline(always)]
    fn new(panels: [&[Line]; P], done: usize, lines: usize, turns: usize) -> Self {
        let next =
            panels.map(|panel| panel.as_ptr().wrapping_add(if done < panel.len() { done } else { P * panel.len() }));
        Self { next, lines_left: lines, lines_per_turn: lines.div_ceil(turns) }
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
