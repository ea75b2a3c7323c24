//! The ops that carry a state from token to token.
//!
//! Each kernel does the same arithmetic for a token however its sequence is cut into steps.

mod convolution;
pub mod plain;
mod scan;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ternion_plan::{Error, NO_SLOT, Result, State};

pub use convolution::convolve;
pub use scan::scan;

use super::lookup::check_indices;
use super::paging::check_spans;
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::workspace::Workspace;

/// A [`State`] whose every index has been checked.
struct States<'a> {
    spans: &'a [[u32; 2]],
    slots: &'a [[u32; 2]],
    store: Disjoint<'a, f32>,
    width: usize,
}

impl<'a> States<'a> {
    /// Each sequence's state must have `width` elements.
    fn open(frame: &Frame<'a>, ledger: &mut Workspace, state: State, tokens: usize, width: usize) -> Result<Self> {
        let (spans, slots) = (frame.read::<[u32; 2]>(state.spans)?, frame.read::<[u32; 2]>(state.slots)?);
        if state.store.width != width || slots.len() != spans.len() {
            return Err(Error::Invalid(format!("each sequence needs two slots of {width} elements for its state")));
        }
        check_spans(spans, tokens)?;
        if let Some(sequence) = spans.iter().position(|&[_, count]| count == 0) {
            return Err(Error::Invalid(format!("sequence {sequence} has a state but no tokens")));
        }
        check_slots(slots, spans.len() == tokens, cast_slice_mut(ledger.words(frame.rows(state.store))?))?;
        Ok(Self { spans, slots, store: Disjoint::new(frame.write(state.store)?), width })
    }

    fn sequences(&self) -> usize {
        self.spans.len()
    }

    /// `lead` and the sequences that continue it, which one task must take in turn. None if `lead` continues another.
    fn led_by(&self, lead: usize) -> Range<usize> {
        let continues = |sequence: &usize| *sequence > 0 && self.slots[*sequence][0] == self.slots[*sequence - 1][1];
        let followers = (lead + 1..self.sequences()).take_while(continues);
        lead..if continues(&lead) { lead } else { lead + 1 + followers.count() }
    }

    fn tokens(&self, sequence: usize) -> Range<usize> {
        let [first, count] = self.spans[sequence].map(|number| number as usize);
        first..first + count
    }

    /// Some elements of the slot that a sequence writes, set to the state that it starts from.
    ///
    /// # Safety
    /// No other thread may be using the same elements of the same sequence, or of one that it continues.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the elements are its own")]
    unsafe fn resume(&self, sequence: usize, start: usize, len: usize) -> &mut [f32] {
        let [source, destination] = self.slots[sequence];
        // SAFETY: only a sequence that continues this one also uses this slot, and the caller vouches for the elements.
        let state = unsafe { self.store.part(destination as usize * self.width + start, len) };
        if source == NO_SLOT {
            state.fill(0.0);
        } else if source != destination {
            // SAFETY: only a sequence that this one continues writes this slot.
            state.copy_from_slice(unsafe { self.store.view(source as usize * self.width + start, len) });
        }
        state
    }
}

/// Refuses a slot that is out of range, or that one sequence writes while another uses it, unless that one `may_continue` it.
/// `writers` is room for an entry for each slot.
fn check_slots(slots: &[[u32; 2]], may_continue: bool, writers: &mut [u32]) -> Result<()> {
    const NOBODY: u32 = u32::MAX;
    let used =
        |&[source, destination]: &[u32; 2]| (source != NO_SLOT).then_some(source).into_iter().chain([destination]);
    check_indices("state slot", slots.iter().flat_map(used), writers.len())?;
    slots.iter().flat_map(used).for_each(|slot| writers[slot as usize] = NOBODY);
    slots.iter().zip(0..).for_each(|(&[_, destination], sequence)| writers[destination as usize] = sequence);
    for (pair, sequence) in slots.iter().zip(0..) {
        let is_safe = |slot: u32| match writers[slot as usize] {
            writer if writer == NOBODY || writer == sequence => true,
            writer => may_continue && writer + 1 == sequence && slot != pair[1],
        };
        if let Some(slot) = used(pair).find(|&slot| !is_safe(slot)) {
            return Err(Error::Invalid(format!("sequence {sequence} uses state slot {slot}, which another writes")));
        }
    }
    Ok(())
}
