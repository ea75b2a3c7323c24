//! Matrices on the device. One that is larger than a binding lies in pieces, and its ops run once for each.

use std::ops::Range;

use ternion_gpu_common::packing;
use ternion_gpu_common::repacking::repack_layer;
use ternion_plan::{ALIGNMENT, Affine, Error, Form, Lattice, Layout, Loan, LoanTerms, Matrix, Result, Weight};
use wgpu::{Buffer, BufferBinding, BufferUsages};

use crate::device::Gpu;
use crate::queue::Queue;

/// Pieces share buffers of about this size, since each buffer that a step uses costs time to submit.
const ARENA_BYTES: u64 = 1 << 30;
/// Eight cores multiply by some 1,000 billion weights a second, and one of them stages about 5 GB.
const PRODUCTS_PER_BYTE: f64 = 200.0;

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

/// Places matrices end to end, in arenas that are numbered from `first_arena`. Also returns the size of each of those.
fn arrange(
    device: &Gpu,
    matrices: impl Iterator<Item = ([usize; 3], Layout)>,
    first_arena: usize,
) -> Result<(Vec<Vec<Place>>, Vec<u64>)> {
    let binding_bytes = device.features.binding_bytes;
    let mut sizes = Vec::<u64>::new();
    let mut places = Vec::new();
    let arena_bytes = ARENA_BYTES.min(device.raw.limits().max_buffer_size);
    for (shape @ [experts, rows, cols], layout) in matrices {
        let (ranges, bytes) = cut(shape, layout, binding_bytes).ok_or_else(|| {
            let kind = device.info.kind;
            let part = if experts > 1 { "an expert" } else { "a row" };
            Error::OutOfMemory(format!(
                "{kind}: {part} of a {rows} by {cols} matrix exceeds the {binding_bytes} bytes that this device can \
                 bind; try another --device"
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
            Place { of_matrix, arena: first_arena + arena, offset: sizes[arena] - length }
        };
        places.push(Vec::from_iter(ranges.into_iter().map(place)));
    }
    Ok((places, sizes))
}

/// Likewise for all the matrices of `layers`, each of which has the same arenas in its turn.
fn arrange_layers(device: &Gpu, layers: &[Vec<Weight>], first_arena: usize) -> Result<(Vec<Vec<Place>>, Vec<u64>)> {
    let (mut all_places, mut largest) = (Vec::new(), Vec::new());
    for layer in layers {
        let shapes = layer.iter().map(|it| ([it.experts, it.rows, it.cols], it.layout));
        let (places, sizes) = arrange(device, shapes, first_arena)?;
        all_places.extend(places);
        largest.resize(largest.len().max(sizes.len()), 0);
        largest.iter_mut().zip(sizes).for_each(|(largest, size)| *largest = size.max(*largest));
    }
    Ok((all_places, largest))
}

/// `None` if a matrix cannot be bound.
pub fn loan_terms(device: &Gpu, layers: &[Vec<Weight>]) -> Option<LoanTerms> {
    let (_, sizes) = arrange_layers(device, layers, 0).ok()?;
    Some(LoanTerms { bytes: sizes.iter().sum(), products_per_byte: PRODUCTS_PER_BYTE })
}

#[derive(Default)]
pub struct Weights {
    arenas: Vec<Buffer>,
    /// By matrix, and then by piece.
    places: Vec<Vec<Place>>,
    /// Those of each lattice that a matrix has.
    points: [Option<Buffer>; Lattice::ALL.len()],
    loan: Option<Loan>,
}

impl Weights {
    pub fn load(device: &Gpu, queue: &mut Queue, matrices: &[Matrix]) -> Result<Self> {
        let shapes = matrices.iter().map(|it| ([it.experts, it.rows, it.cols], it.layout));
        let (places, sizes) = arrange(device, shapes, 0)?;
        let mut weights = Self { places, ..Self::default() };
        weights.add_arenas(device, sizes)?;
        weights.add_points(device, queue, matrices.iter().map(|it| it.layout))?;
        packing::pack_all(matrices, |matrix, offset, bytes| weights.write(queue, matrix, offset, bytes))?;
        Ok(weights)
    }

    pub fn borrow(&mut self, device: &Gpu, queue: &mut Queue, loan: Loan) -> Result<()> {
        self.add_points(device, queue, loan.layers.iter().flatten().map(|lent| lent.weight.layout))?;
        let (places, sizes) = arrange_layers(device, &loan.weights(), self.arenas.len())?;
        self.add_arenas(device, sizes)?;
        loan.layers.iter().flatten().zip(places).for_each(|(lent, places)| self.places[lent.weight.id] = places);
        self.loan = Some(loan);
        Ok(())
    }

    /// wgpu has one queue, and copies only from buffers of its own. So the host repacks a layer as it fills those.
    pub fn bring(&self, queue: &mut Queue, layer: usize) -> Result<()> {
        let loan = self.loan.as_ref().ok_or_else(|| Error::Invalid("nothing has been borrowed".into()))?;
        repack_layer(loan, layer, |matrix, offset, bytes| self.write(queue, matrix, offset, bytes))
    }

    fn add_arenas(&mut self, device: &Gpu, sizes: Vec<u64>) -> Result<()> {
        for size in sizes {
            self.arenas.push(device.buffer(size, BufferUsages::STORAGE | BufferUsages::COPY_DST)?);
        }
        Ok(())
    }

    fn add_points(&mut self, device: &Gpu, queue: &mut Queue, layouts: impl Iterator<Item = Layout>) -> Result<()> {
        for layout in layouts {
            if let Layout::Affine(Affine { form: Form::Lattice(lattice), .. }) = layout
                && let points @ None = &mut self.points[lattice as usize]
            {
                let bytes = Vec::from_iter(packing::lattice_words(lattice).into_iter().flat_map(u32::to_le_bytes));
                let buffer = device.buffer(bytes.len() as u64, BufferUsages::STORAGE | BufferUsages::COPY_DST)?;
                queue.write(points.insert(buffer), 0, &bytes)?;
            }
        }
        Ok(())
    }

    pub fn points(&self, lattice: Lattice) -> BufferBinding<'_> {
        self.points[lattice as usize].as_ref().expect("a matrix has this lattice").as_entire_buffer_binding()
    }

    /// Writes packed rows at an `offset` in their matrix.
    fn write(&self, queue: &mut Queue, matrix: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        for Place { of_matrix, arena, offset: base } in &self.places[matrix] {
            let start = offset.max(of_matrix.start);
            let end = of_matrix.end.min(offset + bytes.len() as u64);
            if start < end {
                let part = &bytes[(start - offset) as usize..(end - offset) as usize];
                queue.write(&self.arenas[*arena], base + start - of_matrix.start, part)?;
            }
        }
        Ok(())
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
