//! The experts that a step's tokens have chosen, sorted so that each expert multiplies all of its tokens at once.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ternion_plan::{Error, Result};

use crate::kernels::lookup::check_indices;
use crate::workspace::Workspace;

/// A *pick* is one token's choice of one expert. A product with experts treats each as a token of its own.
#[derive(Clone, Copy)]
pub struct Picks<'a> {
    /// In order of expert, each pick's index among the choices.
    order: &'a [u32],
    /// For each expert that has any picks: that expert, and where they start and end in `order`.
    crowds: &'a [[u32; 3]],
}

impl<'a> Picks<'a> {
    pub fn sort(room: &'a mut Workspace, chosen: &[u32], experts: usize) -> Result<Self> {
        check_indices("expert", chosen.iter().copied(), experts)?;
        if u32::try_from(chosen.len()).is_err() {
            return Err(Error::Invalid(format!("a step cannot choose {} experts", chosen.len())));
        }
        let [order, cursors, crowds] = room.slices([chosen.len(), experts, 3 * experts])?.map(cast_slice_mut::<_, u32>);
        cursors.fill(0);
        chosen.iter().for_each(|&expert| cursors[expert as usize] += 1);
        let crowds = crowds.as_chunks_mut().0;
        let mut count = 0;
        let mut start = 0;
        for (expert, cursor) in (0..).zip(cursors.iter_mut()).filter(|(_, picks)| **picks > 0) {
            crowds[count] = [expert, start, start + *cursor];
            (count, start, *cursor) = (count + 1, start + *cursor, start);
        }
        for (&expert, index) in chosen.iter().zip(0..) {
            let cursor = &mut cursors[expert as usize];
            order[*cursor as usize] = index;
            *cursor += 1;
        }
        Ok(Self { order, crowds: &crowds[..count] })
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    /// Whether a stack of this many has every expert that was chosen.
    pub fn suit(&self, experts: usize) -> bool {
        self.crowds.last().is_none_or(|&[last, ..]| (last as usize) < experts)
    }

    /// Where a pick came among the choices. No two share a place.
    #[inline(always)]
    pub fn place(&self, pick: usize) -> usize {
        self.order[pick] as usize
    }

    /// How many experts have any picks.
    pub fn crowds(&self) -> usize {
        self.crowds.len()
    }

    /// One of those experts, and its picks.
    pub fn crowd(&self, index: usize) -> (usize, Range<usize>) {
        let [expert, start, end] = self.crowds[index].map(|number| number as usize);
        (expert, start..end)
    }
}
