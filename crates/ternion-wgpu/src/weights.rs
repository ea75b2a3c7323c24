//! Matrices on the device. One that is larger than a binding lies in pieces, and its ops run once for each.

use std::ops::Range;

use ternion_gpu_common::packing;
use ternion_plan::{ALIGNMENT, Error, Layout, Matrix, Result, Weight};
use wgpu::{Buffer, BufferBinding, BufferUsages};

use crate::device::Gpu;
use crate::queue::Queue;

/// Pieces share buffers of about this size, since each buffer that a step uses costs time to submit.
const ARENA_BYTES: u64 = 1 << 30;

/// As much of a matrix as one binding holds: whole rows, or whole experts if it is a stack.
#[derive(Clone, Copy)]
pub struct Piece {
    pub weight: Weight,
    pub index: usize,
    /// Its first row or expert.
    pub first: usize,
    /// Its rows or experts.
    pub count: usize,
}

/// `None` if a row, or an expert, is itself too large.
pub fn pieces(weight: Weight, binding_bytes: u64) -> Option<Vec<Piece>> {
    let ranges = cut([weight.experts, weight.rows, weight.cols], weight.layout, binding_bytes)?.0;
    let piece = |(index, range): (usize, Range<usize>)| Piece { weight, index, first: range.start, count: range.len() };
    Some(ranges.into_iter().enumerate().map(piece).collect())
}

/// The rows or experts of each piece, and the bytes of one.
fn cut([experts, rows, cols]: [usize; 3], layout: Layout, binding_bytes: u64) -> Option<(Vec<Range<usize>>, u64)> {
    let (count, rows_in_one) = if experts > 1 { (experts, rows) } else { (rows, 1) };
    let bytes = rows_in_one as u64 * packing::row_bytes(layout, cols) as u64;
    let most = Some((binding_bytes / bytes) as usize).filter(|&most| most > 0)?;
    Some(((0..count).step_by(most).map(|first| first..count.min(first + most)).collect(), bytes))
}

struct Place {
    /// Its bytes in the packed matrix.
    of_matrix: Range<u64>,
    arena: usize,
    offset: u64,
}

#[derive(Default)]
pub struct Weights {
    arenas: Vec<Buffer>,
    /// By matrix, and then by piece.
    places: Vec<Vec<Place>>,
}

impl Weights {
    pub fn load(device: &Gpu, queue: &mut Queue, matrices: &[Matrix]) -> Result<Self> {
        let binding_bytes = device.features.binding_bytes;
        let mut sizes = Vec::<u64>::new();
        let mut places = Vec::new();
        let arena_bytes = ARENA_BYTES.min(device.raw.limits().max_buffer_size);
        for &Matrix { experts, rows, cols, layout, .. } in matrices {
            let (ranges, bytes) = cut([experts, rows, cols], layout, binding_bytes).ok_or_else(|| {
                let kind = device.info.kind;
                let part = if experts > 1 { "an expert" } else { "a row" };
                Error::OutOfMemory(format!(
                    "{kind}: {part} of a {rows} by {cols} matrix exceeds the {binding_bytes} bytes that this device \
                     can bind; try another --device"
                ))
            })?;
            let place = |range: Range<usize>| {
                let length = (range.len() as u64 * bytes).next_multiple_of(ALIGNMENT);
                if sizes.last().is_none_or(|size| size + length > arena_bytes) {
                    sizes.push(0);
                }
                let arena = sizes.len() - 1;
                sizes[arena] += length;
                let of_matrix = range.start as u64 * bytes..range.end as u64 * bytes;
                Place { of_matrix, arena, offset: sizes[arena] - length }
            };
            places.push(Vec::from_iter(ranges.into_iter().map(place)));
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let arenas = sizes.into_iter().map(|size| device.buffer(size, usage)).collect::<Result<Vec<_>>>()?;
        packing::pack_all(matrices, |matrix, offset, bytes| {
            for Place { of_matrix, arena, offset: base } in &places[matrix] {
                let start = offset.max(of_matrix.start);
                let end = of_matrix.end.min(offset + bytes.len() as u64);
                if start < end {
                    let part = &bytes[(start - offset) as usize..(end - offset) as usize];
                    queue.write(&arenas[*arena], base + start - of_matrix.start, part)?;
                }
            }
            Ok(())
        })?;
        Ok(Self { arenas, places })
    }

    pub fn binding(&self, piece: Piece) -> BufferBinding<'_> {
        let Place { of_matrix, arena, offset } = &self.places[piece.weight.id][piece.index];
        let size = wgpu::BufferSize::new(of_matrix.end - of_matrix.start);
        BufferBinding { buffer: &self.arenas[*arena], offset: *offset, size }
    }

    pub fn bytes(&self) -> u64 {
        self.arenas.iter().map(Buffer::size).sum()
    }
}
