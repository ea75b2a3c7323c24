//! Sources whose bytes are made as they are read, so that no matrix is ever held whole.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use ternion_plan::{ByteSource, Error, Result};

/// Rows are made in runs of about this size, so that what they are made from stays in the cache.
const RUN_BYTES: usize = 64 << 10;

/// A source of rows. `make` fills a whole number of them, given the index of the first.
pub fn by_rows(
    row_bytes: usize,
    make: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> Arc<dyn ByteSource> {
    Arc::new(ByRows { row_bytes, make })
}

/// Likewise, for so many `rows` that are each made from all over some tensors. What `read` gives is read for the first
/// of them, and kept only until as many bytes as they have are handed out. Threads make their rows at the same time.
pub fn by_scattered_rows<T: Send + Sync + 'static>(
    [rows, row_bytes]: [usize; 2],
    read: impl Fn() -> Result<T> + Send + Sync + 'static,
    make: impl Fn(&T, usize, &mut [u8]) + Send + Sync + 'static,
) -> Arc<dyn ByteSource> {
    Arc::new(Scattered { rows, row_bytes, read, make, held: Mutex::default() })
}

/// Ranges of bytes of other sources, end to end.
pub fn joined(parts: impl IntoIterator<Item = (Arc<dyn ByteSource>, Range<u64>)>) -> Arc<dyn ByteSource> {
    let mut end = 0;
    let place = |(source, range): (_, Range<u64>)| {
        end += range.end - range.start;
        Part { source, source_end: range.end, end }
    };
    Arc::new(Joined(parts.into_iter().map(place).collect()))
}

struct ByRows<F> {
    row_bytes: usize,
    make: F,
}

impl<F: Fn(u64, &mut [u8]) -> Result<()> + Send + Sync> ByteSource for ByRows<F> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let row_bytes = self.row_bytes;
        fill(offset, out, |offset, rest| {
            let row = offset / row_bytes as u64;
            let skipped = (offset % row_bytes as u64) as usize;
            if skipped == 0 && rest.len() >= row_bytes {
                let len = (rest.len() / row_bytes).min(RUN_BYTES.div_ceil(row_bytes)) * row_bytes;
                return (self.make)(row, &mut rest[..len]).map(|()| len);
            }
            let (mut whole, len) = (vec![0; row_bytes], rest.len().min(row_bytes - skipped));
            (self.make)(row, &mut whole)?;
            rest[..len].copy_from_slice(&whole[skipped..][..len]);
            Ok(len)
        })
    }
}

struct Scattered<T, R, M> {
    rows: usize,
    row_bytes: usize,
    read: R,
    make: M,
    /// What has been read, and how many more bytes are expected to be asked for.
    held: Mutex<Option<(Arc<T>, usize)>>,
}

impl<T, R, M> ByteSource for Scattered<T, R, M>
where
    T: Send + Sync,
    R: Fn() -> Result<T> + Send + Sync,
    M: Fn(&T, usize, &mut [u8]) + Send + Sync,
{
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let total = self.rows * self.row_bytes;
        if offset + out.len() as u64 > total as u64 {
            return Err(Error::Weights("a weight was read past its end".into()));
        }
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let (stored, left) = held.take().map_or_else(|| (self.read)().map(|it| (Arc::new(it), total)), Ok)?;
        *held = (left > out.len()).then(|| (stored.clone(), left - out.len()));
        drop(held);
        let make = |first: u64, out: &mut [u8]| {
            (self.make)(&stored, first as usize, out);
            Ok(())
        };
        ByRows { row_bytes: self.row_bytes, make }.read_at(offset, out)
    }
}

struct Joined(Vec<Part>);

struct Part {
    source: Arc<dyn ByteSource>,
    /// Where it ends in its source, and in the whole.
    source_end: u64,
    end: u64,
}

impl ByteSource for Joined {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        fill(offset, out, |offset, rest| {
            let part = self.0.get(self.0.partition_point(|part| part.end <= offset));
            let part = part.ok_or_else(|| Error::Weights("a weight was read past its end".into()))?;
            let left = part.end - offset;
            let len = left.min(rest.len() as u64) as usize;
            part.source.read_at(part.source_end - left, &mut rest[..len]).map(|()| len)
        })
    }
}

/// Calls `read` until `out` is full. It is given an offset and the rest of `out`, and returns how much it filled.
fn fill(offset: u64, out: &mut [u8], read: impl Fn(u64, &mut [u8]) -> Result<usize>) -> Result<()> {
    let mut filled = 0;
    while filled < out.len() {
        filled += read(offset + filled as u64, &mut out[filled..])?;
    }
    Ok(())
}
