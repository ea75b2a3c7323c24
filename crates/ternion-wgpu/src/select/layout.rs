//! What `weights.wgsl` is told of how a matrix is stored.

use ternion_gpu_common::packing;
use ternion_plan::{Factors, Form, Lattice, Layout, Weight};

use crate::launch::{Binding, Launch};
use crate::shader::View;

/// The quads of columns in a chunk, which is what one thread reads at once.
pub fn chunk_quads(layout: Layout) -> usize {
    match layout {
        Layout::Dense(_) => 2,
        Layout::Fp8(_) => 4,
        Layout::Affine(_) => 8,
        Layout::Ternary(_) => 16,
    }
}

/// The runs of columns in a chunk, each of which has one scale.
pub fn runs(layout: Layout) -> usize {
    if let Layout::Affine(affine) = layout { affine.unit_groups() } else { 1 }
}

/// Whether weights are whole numbers, with a scale and a bias.
pub fn is_coded(layout: Layout) -> bool {
    !matches!(layout, Layout::Dense(_) | Layout::Fp8(_))
}

/// The chunks in a packed row.
pub fn chunks(weight: Weight) -> usize {
    packing::padded(weight.cols) / 4 / chunk_quads(weight.layout)
}

impl Launch {
    /// Describes matrices that are laid out like `weight`.
    pub(super) fn reading(self, weight: Weight) -> Self {
        let Weight { layout, cols, .. } = weight;
        let launch = self
            .set("QUADS", chunk_quads(layout))
            .set("RUNS", runs(layout))
            .set("lattice", false)
            .set("is_coded", is_coded(layout))
            .word("row_vectors", packing::row_bytes(layout, cols) / 16);
        let affine = match layout {
            Layout::Dense(dtype) => return launch.set("layout", dtype.to_string()),
            Layout::Ternary(_) => return launch.set("layout", "ternary").set("table", false),
            Layout::Fp8(fp8) => {
                let launch = launch.set("layout", "fp8").set("is_blocked", fp8.blocked);
                return launch.word("code_vectors", packing::padded(cols) / 16);
            }
            Layout::Affine(affine) => affine,
        };
        let factors = match affine.form {
            Form::Plain | Form::Iq4Nl | Form::Lattice(_) => "",
            Form::ZeroPoint => "zero_point",
            Form::Trits => "about_one",
            Form::Iq4Xs => "signed_by_unit",
            Form::Centred | Form::Mxfp4 => "two_scales",
            Form::Nested(Factors::Bytes) => "bytes",
            Form::Nested(Factors::Signed) => "signed",
            Form::Nested(Factors::Nibbles) => "nibbles",
            Form::Nvfp4 => "floats",
        };
        let launch = if let Form::Lattice(lattice) = affine.form { launch.with_lattice(lattice) } else { launch };
        let (scaling_cols, scaling_bytes) = packing::scaling(affine);
        launch
            .set("layout", "affine")
            .set("BITS", affine.bits)
            .set("LOW_BITS", 1usize << affine.bits.ilog2())
            .set("SCALING_CHUNKS", scaling_cols / 32)
            .set("SCALING_WORDS", scaling_bytes / 4)
            .set("scales", affine.scales.to_string())
            .set("factors", factors)
            .set("table", minijinja::Value::from_iter(affine.table().into_iter().flat_map(|table| table.entries())))
            .word("code_vectors", packing::code_bytes(affine, cols) / 16)
    }

    fn with_lattice(self, lattice: Lattice) -> Self {
        self.bind("points", View::Array("u32"), Binding::Points(lattice))
            .set("lattice", true)
            .set("POINT_QUADS", lattice.width() / 4)
            .set("INDEX_BITS", lattice.high_bits())
            .set("SECOND_FACTOR_PLACE", lattice.factor_place(1))
            .set("SIGNS_PLACE", lattice.signs_place())
            .set("STEPS_IN_ONE", lattice.step().recip() as usize)
    }
}
