//! Sources whose bytes are made as they are read, so that no matrix is ever held whole.

use std::ops::Range;
use std::sync::Arc;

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
