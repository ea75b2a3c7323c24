//! An op's view of the buffers. It lends each operand as a slice, and refuses any that strays or aliases an output.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Pod;
use ternion_plan::{ALIGNMENT, Address, Error, Result, Sizes, Value};

use crate::region::Region;

/// More than any op has.
const MAX_OPERANDS: usize = 20;

/// Where a compiled program's values lie.
pub struct Places {
    pub addresses: Vec<Option<Address>>,
    pub capacity: Sizes,
}

impl Places {
    /// The buffer and the bytes of `value`.
    pub fn locate(&self, buffers: &[Region], value: Value, sizes: Sizes) -> Result<(usize, Range<usize>)> {
        match self.addresses.get(value.id) {
            Some(&Some(address)) if address.offset.is_multiple_of(ALIGNMENT) => {
                let bytes = sizes.rows(value).saturating_mul(value.row_bytes());
                Ok((address.buffer, bounds(buffers, address, bytes)?))
            }
            Some(_) | None => Err(Error::Invalid(format!("value {} has no aligned place", value.id))),
        }
    }
}

/// The range of `bytes` bytes at `address`, if its buffer holds them.
pub fn bounds(buffers: &[Region], address: Address, bytes: usize) -> Result<Range<usize>> {
    let Address { buffer, offset } = address;
    match (buffers.get(buffer), offset.checked_add(bytes as u64)) {
        (Some(region), Some(end)) if end <= region.len() as u64 => Ok(offset as usize..end as usize),
        _ => Err(Error::Invalid(format!("buffer {buffer} does not hold {bytes} bytes at offset {offset}"))),
    }
}

#[derive(Clone, Copy, Default)]
struct Loan {
    start: usize,
    end: usize,
    exclusive: bool,
}

pub struct Frame<'a> {
    buffers: &'a [Region],
    places: &'a Places,
    sizes: Sizes,
    loans: RefCell<(usize, [Loan; MAX_OPERANDS])>,
}

impl<'a> Frame<'a> {
    pub fn new(buffers: &'a mut [Region], places: &'a Places, sizes: Sizes) -> Self {
        Self { buffers, places, sizes, loans: RefCell::default() }
    }

    pub fn rows(&self, value: Value) -> usize {
        self.sizes.rows(value)
    }

    pub fn read<T: Pod>(&self, value: Value) -> Result<&'a [T]> {
        // SAFETY: see `lend`.
        Ok(unsafe { &*self.lend(value, self.sizes, false)? })
    }

    /// All the rows that `value` has room for, as when an earlier step wrote it.
    pub fn read_to_capacity<T: Pod>(&self, value: Value) -> Result<&'a [T]> {
        // SAFETY: see `lend`.
        Ok(unsafe { &*self.lend(value, self.places.capacity, false)? })
    }

    pub fn write<T: Pod>(&self, value: Value) -> Result<&'a mut [T]> {
        // SAFETY: see `lend`.
        Ok(unsafe { &mut *self.lend(value, self.sizes, true)? })
    }

    /// The slice is aligned, initialized and within a buffer that the frame borrows exclusively. It overlaps no
    /// earlier loan, unless both are shared.
    fn lend<T: Pod>(&self, value: Value, sizes: Sizes, exclusive: bool) -> Result<*mut [T]> {
        const { assert!(align_of::<T>() <= ALIGNMENT as usize) };
        let (buffer, bytes) = self.places.locate(self.buffers, value, sizes)?;
        let start = self.buffers[buffer].as_ptr().wrapping_add(bytes.start);
        let loan = Loan { start: start.addr(), end: start.addr() + bytes.len(), exclusive };
        let (count, loans) = &mut *self.loans.borrow_mut();
        let overlaps = |other: &Loan| loan.start.max(other.start) < loan.end.min(other.end);
        if loans[..*count].iter().any(|other| (exclusive || other.exclusive) && overlaps(other)) {
            return Err(Error::Invalid(format!("value {} shares memory with another operand of its op", value.id)));
        }
        loans[*count] = loan;
        *count += 1;
        Ok(std::ptr::slice_from_raw_parts_mut(start.cast(), bytes.len() / size_of::<T>()))
    }
}
