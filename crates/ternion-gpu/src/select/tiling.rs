//! The tiles of a product on NVIDIA's tensor cores.

use std::ops::RangeInclusive;

use ternion_gpu_common::packing::{self, padded};
use ternion_plan::{Layout, RowClass, Weight};

use super::Selector;
use super::product::{Narrow, Product, Route};
use crate::target::MatrixUnits;

/// For aligning the stages, for their barriers, and for what the driver keeps with each block.
const SPARE_SHARED_BYTES: usize = 2560;

/// The tokens that a block takes together, and the steps that it does so in, by their tokens.
pub struct Band {
    pub tile: usize,
    pub tokens: RangeInclusive<usize>,
}

/// The tiles of tokens that a product with no experts chooses from in each step.
pub fn tiles(units: MatrixUnits, class: RowClass) -> &'static [usize] {
    match units {
        MatrixUnits::MatrixCores => &[64],
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups if class == RowClass::Few => &[16],
        MatrixUnits::TensorCores => &[32, 64, 128],
        MatrixUnits::Warpgroups => &[32, 64, 128, 256],
    }
}

/// The bands of a mixture's steps. A token takes `chosen` of `experts` matrices, so each matrix meets only some.
pub fn bands(units: MatrixUnits, [chosen, experts]: [usize; 2]) -> Vec<Band> {
    // Each tile, and the most tokens that a matrix may expect for it to be the choice.
    let tiles: &[(usize, usize)] = match units {
        MatrixUnits::MatrixCores => &[(64, 0)],
        MatrixUnits::TensorCores => &[(16, 10), (64, 0)],
        MatrixUnits::Warpgroups => &[(16, 6), (32, 20), (64, 44), (128, 0)],
    };
    let mut least = 0;
    let band = |(index, &(tile, expected)): (usize, &(usize, usize))| {
        let most = if index + 1 == tiles.len() { usize::MAX } else { expected * experts / chosen };
        Band { tile, tokens: std::mem::replace(&mut least, most.saturating_add(1))..=most }
    };
    tiles.iter().enumerate().map(band).collect()
}

/// The bytes of a span of columns, as `gemm_stage.cuh` has them.
#[derive(Clone, Copy)]
pub struct Span {
    pub cols: usize,
    pub token_bytes: usize,
    pub code_bytes: usize,
    pub scaling_bytes: usize,
    /// Whether each step has sums of its own, which take as many registers again.
    pub has_own_sums: bool,
}

impl Span {
    pub fn new(layout: Layout, narrow: Narrow) -> Self {
        let (cols, code_bytes, scaling_bytes) = match layout {
            Layout::Dense(dtype) => (128 / dtype.size(), 128, 0),
            Layout::Ternary(_) => (128, 32, 0),
            Layout::Affine(affine) => (128, 16 * affine.bits, packing::stage_bytes(affine) - 16 * affine.bits),
            Layout::Fp8(fp8) => (128, 128, if fp8.blocked { size_of::<f32>() } else { 0 }),
        };
        let has_own_sums = narrow == Narrow::Halves || narrow == Narrow::E4m3 && scaling_bytes > 0;
        Self { cols, token_bytes: cols * narrow.size(), code_bytes, scaling_bytes, has_own_sums }
    }
}

/// How a kernel divides its work. `gemm_stage.cuh` and the kernels say what each means.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tokens: usize,
    pub row_fragments: usize,
    pub row_warps: usize,
    pub token_warps: usize,
    pub depth: usize,
    pub cluster: usize,
    pub resident: usize,
    /// Fewer than fit leave room for the next kernel, which starts to fetch its weights meanwhile.
    pub most_stages: usize,
}

impl Tiling {
    pub fn new(selector: &Selector, product: Product<'_>, span: Span, warpgroups: bool, tokens: usize) -> Self {
        let usual = Self {
            tokens,
            row_fragments: 1,
            row_warps: 8,
            token_warps: 1,
            depth: 1,
            cluster: 1,
            resident: 1,
            most_stages: 8,
        };
        let is_grouped = matches!(product.route, Route::Grouped(_));
        let layout = product.linear.layout();
        let is_affine = matches!(layout, Layout::Affine(_));
        let is_packed = span.code_bytes < span.token_bytes;
        if !warpgroups {
            let wanted = match tokens {
                // Experts with few tokens each make many short tiles, and one's start and end hide behind the others.
                16 if is_grouped => Self { resident: 3, ..usual },
                ..=32 => Self { resident: 2, ..usual },
                _ if span.has_own_sums => usual,
                // Each warp takes all the tokens, so that no weight is unpacked twice.
                _ if span.scaling_bytes > 0 || tokens == 64 => {
                    Self { row_fragments: 2, row_warps: 4, resident: 2, ..usual }
                }
                _ => Self { row_fragments: 4, row_warps: 2, token_warps: 2, resident: 2, ..usual },
            };
            let fitting = (1..=wanted.resident).rev().map(|resident| Self { resident, ..wanted });
            return fitting.into_iter().find(|it| it.stages(span, selector.target.shared_bytes) >= 2).unwrap_or(usual);
        }
        // The copy engine takes about as long for a short run of a row as for a whole line.
        let deep = Self { depth: if span.code_bytes <= 64 { 2 } else { 1 }, ..usual };
        match tokens {
            ..=32 if is_grouped => Self { resident: 2, ..deep },
            ..=64 if is_grouped => deep,
            // Few tokens give few tiles, and smaller ones leave less to be shared out by steps.
            ..=16 if is_affine => Self { resident: 2, most_stages: 3, ..deep },
            ..=64 if is_affine => Self { row_warps: 4, resident: 2, most_stages: 3, ..deep },
            32 | 64 if matches!(layout, Layout::Dense(_)) => Self { row_warps: 4, ..deep },
            ..=64 => deep,
            128 if is_grouped && is_packed => Self { row_fragments: 2, ..usual },
            128 if is_grouped => usual,
            128 => Self { cluster: if is_packed { 1 } else { 2 }, ..usual },
            _ if matches!(layout, Layout::Ternary(_)) => Self { tokens: 128, row_fragments: 2, cluster: 2, ..deep },
            _ if span.has_own_sums => Self { tokens: 192, cluster: 2, ..usual },
            _ if usual.stages(span, selector.target.shared_bytes) < 3 => Self { tokens: 192, cluster: 2, ..usual },
            _ => Self { cluster: 2, ..usual },
        }
    }

    pub fn slots(self) -> usize {
        16 * self.row_fragments * self.row_warps
    }

    pub fn warps(self) -> usize {
        self.row_warps * self.token_warps
    }

    pub fn steps(self, span: Span, weight: Weight) -> usize {
        padded(weight.cols).div_ceil(self.depth * span.cols)
    }

    pub fn slot_scaling_bytes(self, span: Span) -> usize {
        if span.scaling_bytes == 12 { 32 } else { (self.depth * span.scaling_bytes).next_multiple_of(16) }
    }

    pub fn stage_bytes(self, span: Span) -> usize {
        let slot_bytes = self.depth * span.code_bytes + self.slot_scaling_bytes(span);
        (self.depth * span.token_bytes * self.tokens + slot_bytes * self.slots()).next_multiple_of(1024)
    }

    pub fn stages(self, span: Span, shared_bytes: usize) -> usize {
        ((shared_bytes / self.resident - SPARE_SHARED_BYTES) / self.stage_bytes(span)).min(self.most_stages)
    }
}
