//! Where the elements of a matrix instruction's operands lie, as AMD's manuals and its matrix instruction calculator say.
//!
//! D = A × B + C, where D has `size` rows and columns, and A has `depth` columns. A wave is divided into groups of `size`
//! lanes. In every group, lane i holds a part of row i of A, and a part of column i of each of B, C and D.

use crate::target::Generation;

#[derive(Clone, Copy)]
pub struct Layout {
    pub generation: Generation,
    pub lanes: usize,
    pub size: usize,
    pub depth: usize,
    /// The elements of A or B in one word.
    pub per_word: usize,
}

impl Layout {
    pub fn groups(self) -> usize {
        self.lanes / self.size
    }

    /// The groups that hold different parts of A and B. On gfx11 the others must repeat the first.
    pub fn distinct_groups(self) -> usize {
        if self.generation == Generation::Gfx11 { 1 } else { self.groups() }
    }

    /// Of A, and likewise of B.
    pub fn factor_registers(self) -> usize {
        self.depth / self.distinct_groups() / self.per_word
    }

    /// Of C, and likewise of D.
    pub fn sum_registers(self) -> usize {
        self.size / self.groups()
    }

    /// The column of A, or the row of B, that is in the low bits of a register. The next ones follow it in the word.
    pub fn first_k(self, register: usize, group: usize) -> usize {
        match self.generation {
            Generation::Gfx9 => (group * self.factor_registers() + register) * self.per_word,
            Generation::Gfx11 => register * self.per_word,
            Generation::Gfx12 if self.per_word == 2 => 8 * (register / 2) + 4 * group + 2 * (register % 2),
            Generation::Gfx12 => 8 * (group % 2) + 4 * (group / 2 + register),
        }
    }

    /// The row of C and D that is in a register.
    pub fn row(self, register: usize, group: usize) -> usize {
        match self.generation {
            Generation::Gfx9 => 4 * (register / 4 * self.groups() + group) + register % 4,
            Generation::Gfx11 => register * self.groups() + group,
            Generation::Gfx12 => 8 * (group % 2) + 4 * (group / 2) + register,
        }
    }
}
