//! A slice of which several threads write separate parts.

use std::marker::PhantomData;

#[derive(Clone, Copy)]
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands out parts to one thread each, which amounts to sending them.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// The `len` elements from `start`. Panics if they are out of bounds.
    ///
    /// # Safety
    /// No other part that overlaps this one may be in use at the same time.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that parts do not overlap")]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start, "a part lies within its slice");
        // SAFETY: the part is in bounds of a slice that is borrowed for `'a`, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// Like [`Self::part`], for reading.
    ///
    /// # Safety
    /// No part that overlaps this one may be in use at the same time, though other views may.
    pub unsafe fn view(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start, "a view lies within its slice");
        // SAFETY: as for `part`.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}
