//! The table, by family of ops.

mod attention;
mod experts;
mod extras;
mod heads;
mod inputs;
mod latent;
mod norms;
mod products;
mod recurrent;
mod rowwise;
mod runs;
mod sampling;
mod selection;

pub use self::heads::{quick_shortcuts, shortcuts};
use super::Case;
use crate::{Affine, DType, Fp8, Layout};

/// More rows than a GPU grid may have along its second or third axis.
const PAST_GRID: usize = 66_000;

/// The commonest of the affine layouts.
const FOUR_BITS: Layout = Layout::Affine(Affine::plain(4, 64, DType::BF16));

/// Every bit width with every group size. The types of the scales take turns, so that each meets all of both.
fn affine_layouts() -> impl Iterator<Item = Layout> {
    (0..Affine::BITS.len() * Affine::GROUPS.len()).map(|index| {
        let width = index / Affine::GROUPS.len();
        let size = index % Affine::GROUPS.len();
        Layout::Affine(Affine::plain(Affine::BITS[width], Affine::GROUPS[size], DType::FLOATS[(width + size) % 3]))
    })
}

/// The layouts that are not plain. Rows of a multiple of 256 columns fit them all.
fn special_layouts() -> impl Iterator<Item = Layout> {
    let others = [Affine::with_zero_points(4, 64, DType::F16), Affine::trits(128)];
    Affine::SPECIAL.into_iter().chain(others).map(Layout::Affine)
}

/// Those that are not plain either, but whose rows may be any multiple of 32 columns.
const NARROW_LAYOUTS: [Layout; 4] = [
    Layout::Affine(Affine::centred(4)),
    Layout::Affine(Affine::MXFP4),
    Layout::Affine(Affine::with_zero_points(8, 32, DType::BF16)),
    Layout::Affine(Affine::trits(32)),
];

/// Both kinds of scales, with inputs that may be rounded to E4M3 and with those that may not.
const FP8_LAYOUTS: [Layout; 4] = [
    Layout::Fp8(Fp8 { blocked: false, rounds_input: true }),
    Layout::Fp8(Fp8 { blocked: true, rounds_input: true }),
    Layout::Fp8(Fp8 { blocked: false, rounds_input: false }),
    Layout::Fp8(Fp8 { blocked: true, rounds_input: false }),
];

/// Every case of ordinary size.
pub fn table() -> Vec<Case> {
    let families = [
        rowwise::cases,
        norms::cases,
        products::cases,
        extras::cases,
        experts::cases,
        attention::cases,
        latent::cases,
        selection::cases,
        runs::cases,
        recurrent::cases,
        sampling::cases,
    ];
    families.iter().flat_map(|cases| cases()).collect()
}

/// A few small cases, which still reach every op in each class of rows that may have its own kernel.
pub fn quick_table() -> Vec<Case> {
    let families = [
        rowwise::quick,
        norms::quick,
        products::quick,
        extras::quick,
        experts::quick,
        attention::quick,
        latent::quick,
        selection::quick,
        runs::quick,
        recurrent::quick,
        sampling::quick,
    ];
    families.iter().flat_map(|cases| cases()).collect()
}

/// Cases of more than 2^24 rows. An `F32` cannot count them, and HIP cannot give each a block of 256 threads.
pub fn large_table() -> Vec<Case> {
    norms::large()
}

/// The products, experts, attention and scans of well-known models, at their real sizes.
pub fn model_table() -> Vec<Case> {
    [
        products::at_model_shapes,
        experts::at_model_shapes,
        attention::at_model_shapes,
        latent::at_model_shapes,
        selection::at_model_shapes,
        recurrent::at_model_shapes,
    ]
    .iter()
    .flat_map(|cases| cases())
    .collect()
}
