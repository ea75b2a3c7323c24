//! The one packing of each matrix, which every kernel shares.
//!
//! A matrix is cut into *panels* of 16 rows. A panel is a run of cache lines, each holding the next few columns of
//! all 16 rows, so a product reads it in sequence and keeps one output in each lane, with no sums across lanes.
//!
//! | Layout | Columns in a line | Where row `r` has them |
//! |---|---|---|
//! | `f32` | 1 | word `r` |
//! | `bf16` | 2 | the low and high halves of word `r` |
//! | `f16` | 2 | halves `r` and `16 + r` of the line |
//! | ternary | 16 | word `r`: column `4 * i + j` is the code at bit `2 * i` of byte `j` |
//!
//! Zero bits fill the last line of a panel, and the panels up to a multiple of [`PANEL_GROUP`].

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ternion_plan::{DType, Error, Layout, Matrix, Result, Weight};

use crate::disjoint::Disjoint;
use crate::pool::Pool;
use crate::region::{Pages, Region};
use crate::simd::{LANES, Line, padded};

/// The most panels that a kernel works on at once.
pub const PANEL_GROUP: usize = 4;
/// The lowest two bits of each byte of a word.
pub const CODE_MASK: u32 = 0x0303_0303;
/// About how much of a source one task reads.
const SLICE_BYTES: usize = 128 << 10;

/// How a matrix's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Ternary,
}

impl Encoding {
    /// `None` for a dense matrix of integers.
    fn of(layout: Layout) -> Option<Self> {
        match layout {
            Layout::Dense(DType::F32) => Some(Self::F32),
            Layout::Dense(DType::F16) => Some(Self::F16),
            Layout::Dense(DType::BF16) => Some(Self::Bf16),
            Layout::Dense(DType::I8 | DType::U32) | Layout::Affine(_) => None,
            Layout::Ternary(_) => Some(Self::Ternary),
        }
    }

    const fn columns_per_line(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::Ternary => 16,
        }
    }
}

/// The dimensions of a packed matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
}

impl Shape {
    pub fn new(layout: Layout, rows: usize, cols: usize) -> Result<Self> {
        let encoding = Encoding::of(layout).ok_or_else(|| Error::Weights(format!("a matrix cannot be {layout}")))?;
        Ok(Self { encoding, rows, cols })
    }

    pub fn panels(self) -> usize {
        self.rows.div_ceil(LANES).next_multiple_of(PANEL_GROUP)
    }

    pub fn panel_lines(self) -> usize {
        self.cols.div_ceil(self.encoding.columns_per_line())
    }

    pub fn bytes(self) -> u64 {
        (self.panels() as u64).saturating_mul(self.panel_lines() as u64).saturating_mul(size_of::<Line>() as u64)
    }

    fn lines(self) -> usize {
        self.panels() * self.panel_lines()
    }
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub shape: Shape,
    /// Whether it is ternary and has the spare code 3, with which narrow sums overflow sooner.
    pub has_spare_code: bool,
    lines: &'a [Line],
}

impl<'a> Packed<'a> {
    #[inline(always)]
    pub fn panel(&self, index: usize) -> &'a [Line] {
        let len = self.shape.panel_lines();
        &self.lines[index * len..][..len]
    }

    /// Unpacks one row, without the matrix's scale.
    pub fn row(&self, row: usize, out: &mut [f32]) {
        let (lane, encoding) = (row % LANES, self.shape.encoding);
        for (line, out) in self.panel(row / LANES).iter().zip(out.chunks_mut(encoding.columns_per_line())) {
            for (column, out) in out.iter_mut().enumerate() {
                *out = match encoding {
                    Encoding::F32 => f32::from_bits(line.0[lane]),
                    Encoding::F16 => cast_slice::<_, f16>(&line.0)[column * LANES + lane].to_f32(),
                    Encoding::Bf16 => bf16::from_bits((line.0[lane] >> (16 * column)) as u16).to_f32(),
                    Encoding::Ternary => (line.0[lane] >> ternary_shift(column) & 3) as f32 - 1.0,
                };
            }
        }
    }
}

/// The bit of a word at which a line's `column` has its code.
#[inline(always)]
pub fn ternary_shift(column: usize) -> u32 {
    (column % 4 * 8 + column / 4 * 2) as u32
}

struct Entry {
    shape: Shape,
    first_line: usize,
    has_spare_code: bool,
}

/// A plan's matrices, end to end in one region.
pub struct Weights {
    region: Region,
    entries: Vec<Entry>,
}

impl Weights {
    pub fn none() -> Result<Self> {
        Ok(Self { region: Region::new(0, Pages::Small)?, entries: Vec::new() })
    }

    /// Packs `matrices` on all threads, unless they need more than `available_bytes`.
    pub fn load(pool: &mut Pool, matrices: &[Matrix], available_bytes: u64) -> Result<Self> {
        let shapes = matrices.iter().map(|it| Shape::new(it.layout, it.rows, it.cols)).collect::<Result<Vec<_>>>()?;
        let bytes = shapes.iter().map(|shape| shape.bytes()).fold(0, u64::saturating_add);
        // The mapping would succeed, and the system would kill the process as it filled.
        if bytes > available_bytes {
            let [needed, available] = [bytes, available_bytes].map(|bytes| bytes / 1_000_000);
            return Err(Error::OutOfMemory(format!("the weights need {needed} MB, but {available} MB are available")));
        }
        let mut weights = Self { region: Region::new(bytes, Pages::Huge)?, entries: Vec::new() };
        let mut first_line = 0;
        for (matrix, shape) in matrices.iter().zip(shapes) {
            let lines = &mut cast_slice_mut(&mut weights.region)[first_line..][..shape.lines()];
            let (mut has_spare_code, by_column) = (false, |lane, col| col * LANES + lane);
            match shape.encoding {
                _ if lines.is_empty() => {}
                Encoding::F32 => pack_dense::<u32>(pool, matrix, lines, by_column)?,
                // Pairs of columns move as words, unless the rows end in half of one.
                Encoding::Bf16 if shape.cols.is_multiple_of(2) => pack_dense::<u32>(pool, matrix, lines, by_column)?,
                Encoding::F16 => pack_dense::<u16>(pool, matrix, lines, by_column)?,
                Encoding::Bf16 => {
                    pack_dense::<u16>(pool, matrix, lines, |lane, col| (col / 2 * LANES + lane) * 2 + col % 2)?;
                }
                Encoding::Ternary => has_spare_code = pack_ternary(pool, matrix, lines)?,
            }
            weights.entries.push(Entry { shape, first_line, has_spare_code });
            first_line += shape.lines();
        }
        Ok(weights)
    }

    pub fn get(&self, weight: Weight) -> Result<Packed<'_>> {
        let shape = Shape::new(weight.layout, weight.rows, weight.cols)?;
        let entry = self.entries.get(weight.id).filter(|entry| entry.shape == shape);
        let entry = entry.ok_or_else(|| Error::Invalid(format!("matrix {} is not loaded as {shape:?}", weight.id)))?;
        let lines = &self.lines()[entry.first_line..][..shape.lines()];
        Ok(Packed { shape, has_spare_code: entry.has_spare_code, lines })
    }

    /// Every line of every matrix.
    pub fn lines(&self) -> &[Line] {
        cast_slice(&self.region)
    }
}

/// Reads the `rows` rows of a source in slices of whole panels, and calls `pack` with each one's first row and bytes.
fn for_slices(pool: &mut Pool, matrix: &Matrix, rows: usize, pack: impl Fn(usize, &[u8]) + Sync) -> Result<()> {
    let row_bytes = matrix.layout.bytes(1, matrix.cols) as usize;
    let slice_rows = SLICE_BYTES.div_ceil(row_bytes).next_multiple_of(LANES);
    let failure = OnceLock::new();
    pool.run_with_scratch(rows.div_ceil(slice_rows), [slice_rows * row_bytes / 4], |slice, [scratch]| {
        let first = slice * slice_rows;
        let bytes = &mut cast_slice_mut(scratch)[..slice_rows.min(rows - first) * row_bytes];
        if failure.get().is_none() {
            match matrix.data.read_at(first as u64 * row_bytes as u64, bytes) {
                Ok(()) => pack(first, bytes),
                Err(error) => _ = failure.set(error),
            }
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

/// `place` gives the index in its panel of the element in a lane and a column.
fn pack_dense<T: Pod + Send>(
    pool: &mut Pool,
    matrix: &Matrix,
    lines: &mut [Line],
    place: impl Fn(usize, usize) -> usize + Sync,
) -> Result<()> {
    /// Few enough that their lines stay in the first-level cache while each lane is filled.
    const COLUMNS_AT_ONCE: usize = 128;
    let cols = matrix.layout.bytes(1, matrix.cols) as usize / size_of::<T>();
    let panel_len = LANES * cols.next_multiple_of(4 / size_of::<T>());
    let packed = Disjoint::new(cast_slice_mut::<_, T>(lines));
    for_slices(pool, matrix, matrix.rows, |first_row, bytes| {
        for (panel, rows) in (first_row / LANES..).zip(cast_slice::<_, T>(bytes).chunks(LANES * cols)) {
            // SAFETY: each panel lies in one slice.
            let panel = unsafe { packed.part(panel * panel_len, panel_len) };
            for start in (0..cols).step_by(COLUMNS_AT_ONCE) {
                for (lane, row) in rows.chunks(cols).enumerate() {
                    for col in start..cols.min(start + COLUMNS_AT_ONCE) {
                        panel[place(lane, col)] = row[col];
                    }
                }
            }
        }
    })
}

/// Returns whether the matrix has the spare code.
fn pack_ternary(pool: &mut Pool, matrix: &Matrix, lines: &mut [Line]) -> Result<bool> {
    let (quarter, panel_words) = (matrix.rows.div_ceil(4), matrix.cols.div_ceil(16) * LANES);
    let (words, has_spare_code) = (Disjoint::new(cast_slice_mut::<_, u32>(lines)), AtomicBool::new(false));
    for_slices(pool, matrix, quarter, |first_row, bytes| {
        let mut both_bits = 0;
        for (source_row, bytes) in (first_row..).zip(bytes.chunks(matrix.cols)) {
            for (row, shift) in (source_row..matrix.rows).step_by(quarter).zip([0, 2, 4, 6]) {
                let first_word = row / LANES * panel_words + row % LANES;
                for (line, columns) in bytes.chunks(16).enumerate() {
                    let fours: [u32; 4] = bytemuck::cast(padded(columns, 0));
                    let word = (0..4).fold(0, |word, i| word | (fours[i] >> shift & CODE_MASK) << (2 * i));
                    both_bits |= word & word >> 1;
                    // SAFETY: the word belongs to `row`, which comes from one row of the source.
                    unsafe { words.part(first_word + line * LANES, 1)[0] = word };
                }
            }
        }
        has_spare_code.fetch_or(both_bits & 0x5555_5555 != 0, Relaxed);
    })?;
    Ok(has_spare_code.into_inner())
}
