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
//! | FP8 | 4 | halves `r` and `16 + r`: see [`fp8`] |
//! | affine | 32 in every `bits` lines | word `r`: see [`affine`] |
//!
//! Zero bits fill the last line of a panel, and the panels up to a multiple of [`PANEL_GROUP`]. The experts of a
//! stack follow one another, each packed like a matrix of its own. A GPU that borrows a matrix reads these panels too,
//! by `repacking.rs` of `ternion-gpu-common`.

pub mod affine;
pub mod fp8;
mod pack;
mod screen;

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ternion_plan::{Affine, DType, Error, Fp8, Layout, Lent, Loan, Matrix, Result, Weight};

pub use screen::{Norms, Screen};

use crate::pool::Pool;
use crate::region::{Pages, Region};
use crate::simd::{LANES, Line, Simd};

/// The most panels that a kernel works on at once.
pub const PANEL_GROUP: usize = 4;
/// The lowest two bits of each byte of a word.
pub const CODE_MASK: u32 = 0x0303_0303;

/// How a matrix's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Ternary,
    Affine(Affine),
    Fp8(Fp8),
}

impl Encoding {
    /// `None` for integers.
    fn dense(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::Bf16),
            DType::I8 | DType::U32 => None,
        }
    }

    /// Unpacks the row in one lane of a panel.
    fn unpack_row(self, cols: usize, panel: &[Line], lane: usize, out: &mut [f32]) {
        let word = |line: usize| panel[line].0[lane];
        let columns = out.iter_mut().enumerate();
        match self {
            Self::F32 => columns.for_each(|(col, out)| *out = f32::from_bits(word(col))),
            Self::F16 => columns.for_each(|(col, out)| *out = cast_slice::<_, f16>(panel)[col * LANES + lane].to_f32()),
            Self::Bf16 => {
                columns.for_each(|(col, out)| *out = bf16::from_bits((word(col / 2) >> (col % 2 * 16)) as u16).to_f32())
            }
            Self::Ternary => {
                columns.for_each(|(col, out)| *out = (word(col / 16) >> ternary_shift(col % 16) & 3) as f32 - 1.0)
            }
            Self::Affine(format) => affine::unpack_row(format, panel, lane, out),
            Self::Fp8(_) => fp8::unpack_row(cols, panel, lane, out),
        }
    }
}

/// The dimensions of a packed matrix, or of a stack of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    pub encoding: Encoding,
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
}

impl MatrixShape {
    fn new(layout: Layout, experts: usize, rows: usize, cols: usize) -> Result<Self> {
        let encoding = match layout {
            _ if experts == 0 => None,
            Layout::Dense(dtype) => Encoding::dense(dtype),
            Layout::Ternary(_) => (experts == 1).then_some(Encoding::Ternary),
            Layout::Affine(format) => format.fits(cols).then_some(Encoding::Affine(format)),
            Layout::Fp8(format) => Some(Encoding::Fp8(format)),
        };
        let unfit = || Error::Weights(format!("{experts} by {rows} by {cols} weights cannot be {layout}"));
        Ok(Self { encoding: encoding.ok_or_else(unfit)?, experts, rows, cols })
    }

    pub fn of(weight: Weight) -> Result<Self> {
        Self::new(weight.layout, weight.experts, weight.rows, weight.cols)
    }

    /// Of each expert.
    pub fn panels(self) -> usize {
        self.rows.div_ceil(LANES).next_multiple_of(PANEL_GROUP)
    }

    pub fn panel_lines(self) -> usize {
        match self.encoding {
            Encoding::F32 => self.cols,
            Encoding::F16 | Encoding::Bf16 => self.cols.div_ceil(2),
            Encoding::Ternary => self.cols.div_ceil(16),
            Encoding::Affine(format) => affine::panel_lines(format, self.cols),
            Encoding::Fp8(format) => self.cols.div_ceil(fp8::LINE_COLS) + format.scales(self.cols),
        }
    }

    pub fn bytes(self) -> u64 {
        let factors = [self.experts, self.panels(), self.panel_lines(), size_of::<Line>()];
        factors.into_iter().fold(1, |bytes, factor| bytes.saturating_mul(factor as u64))
    }

    fn lines(self) -> usize {
        self.experts * self.panels() * self.panel_lines()
    }
}

/// A packed matrix, or a stack of them.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub shape: MatrixShape,
    /// Whether it is ternary and has the spare code 3, with which narrow sums overflow sooner.
    pub has_spare_code: bool,
    /// Whether it is a [`Screen`], whose codes have at most [`Simd::CODE_BITS`] bits.
    pub is_screen: bool,
    /// [`MatrixShape::panel_lines`], which is too slow to work out for each panel.
    panel_lines: usize,
    lines: &'a [Line],
}

impl<'a> Packed<'a> {
    /// One matrix of the stack.
    pub fn expert(self, index: usize) -> Self {
        let len = self.shape.panels() * self.panel_lines;
        Self { shape: MatrixShape { experts: 1, ..self.shape }, lines: &self.lines[index * len..][..len], ..self }
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &'a [Line] {
        &self.lines[index * self.panel_lines..][..self.panel_lines]
    }

    /// Unpacks one row, without the matrix's scale.
    pub fn row(&self, row: usize, out: &mut [f32]) {
        let len = out.len().min(self.shape.cols);
        self.shape.encoding.unpack_row(self.shape.cols, self.panel(row / LANES), row % LANES, &mut out[..len]);
    }
}

/// The bit of a word at which a line's `column` has its code.
#[inline(always)]
pub fn ternary_shift(column: usize) -> u32 {
    (column % 4 * 8 + column / 4 * 2) as u32
}

struct Entry {
    shape: MatrixShape,
    first_line: usize,
    has_spare_code: bool,
    screen: Option<Screen>,
}

/// A plan's matrices, end to end in one region.
pub struct Weights {
    region: Arc<Region>,
    entries: Vec<Entry>,
}

impl Weights {
    pub fn none() -> Result<Self> {
        Ok(Self { region: Region::new(0, Pages::Small)?.into(), entries: Vec::new() })
    }

    /// Packs `matrices` on all threads, unless they need more than `available_bytes`.
    pub fn load(pool: &mut Pool, matrices: &[Matrix], available_bytes: u64) -> Result<Self> {
        let shapes = matrices
            .iter()
            .map(|it| MatrixShape::new(it.layout, it.experts, it.rows, it.cols))
            .collect::<Result<Vec<_>>>()?;
        let bytes = shapes.iter().map(|shape| shape.bytes()).fold(0, u64::saturating_add);
        // The mapping would succeed, and the system would kill the process as it filled.
        if bytes > available_bytes {
            let [needed, available] = [bytes, available_bytes].map(|bytes| bytes / 1_000_000);
            return Err(Error::OutOfMemory(format!("the weights need {needed} MB, but {available} MB are available")));
        }
        let mut region = Region::new(bytes, Pages::Huge)?;
        let mut entries = Vec::new();
        let mut first_line = 0;
        for (matrix, shape) in matrices.iter().zip(shapes) {
            let lines = &mut cast_slice_mut(&mut region)[first_line..][..shape.lines()];
            pool.placement().spread(cast_slice(lines));
            let has_spare_code = pack::pack(pool, matrix, shape, lines)?;
            entries.push(Entry { shape, first_line, has_spare_code, screen: None });
            first_line += shape.lines();
        }
        Ok(Self { region: region.into(), entries })
    }

    pub fn get(&self, weight: Weight) -> Result<Packed<'_>> {
        let shape = MatrixShape::of(weight)?;
        let entry = self.entries.get(weight.id).filter(|entry| entry.shape == shape);
        let entry = entry.ok_or_else(|| Error::Invalid(format!("matrix {} is not loaded as {shape:?}", weight.id)))?;
        let lines = &self.lines()[entry.first_line..][..shape.lines()];
        Ok(Packed {
            shape,
            has_spare_code: entry.has_spare_code,
            is_screen: false,
            panel_lines: shape.panel_lines(),
            lines,
        })
    }

    pub fn lend(&self, layers: &[Vec<Weight>]) -> Result<Loan> {
        let lend = |&weight: &Weight| {
            let length = size_of_val(self.get(weight)?.lines);
            let start = self.entries[weight.id].first_line * size_of::<Line>();
            Ok(Lent { weight, bytes: start..start + length })
        };
        let layers = layers.iter().map(|layer| layer.iter().map(lend).collect()).collect::<Result<_>>()?;
        Ok(Loan { memory: self.region.clone(), layers })
    }

    /// Gives `head` a screen, unless it has one.
    pub fn add_screen<S: Simd>(&mut self, s: S, pool: &mut Pool, head: Weight) -> Result<()> {
        let matrix = self.get(head)?;
        if let Some(format) = Screen::format(matrix.shape).filter(|_| self.screen(head).is_err()) {
            self.entries[head.id].screen = Some(Screen::new(s, pool, matrix, format)?);
        }
        Ok(())
    }

    pub fn screen(&self, head: Weight) -> Result<&Screen> {
        let screen = self.entries.get(head.id).and_then(|entry| entry.screen.as_ref());
        screen.ok_or_else(|| Error::Invalid(format!("matrix {} has no screen", head.id)))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &[Line]> {
        self.entries.iter().map(|entry| &self.lines()[entry.first_line..][..entry.shape.lines()])
    }

    /// Every line of every matrix.
    pub fn lines(&self) -> &[Line] {
        cast_slice(&self.region)
    }
}
