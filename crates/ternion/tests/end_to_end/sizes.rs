//! What each format takes in memory, in the CPU's packing and in that of the GPUs, against what it takes on disk.

use ternion_cpu::CpuBackend;
use ternion_gpu_common::packing;
use ternion_models::{Checkpoint, record};
use ternion_plan::{Backend, Graph, Layout, Matrix, Weight};

use crate::support::data;

const MOST_GROWTH: f64 = 1.15;
/// Each type, with the weights and the bytes of a block.
const GGUF_TYPES: [(&str, usize, usize); 26] = [
    ("Q4_0", 32, 18),
    ("Q4_1", 32, 20),
    ("Q5_0", 32, 22),
    ("Q5_1", 32, 24),
    ("Q8_0", 32, 34),
    ("Q2_K", 256, 84),
    ("Q3_K", 256, 110),
    ("Q4_K", 256, 144),
    ("Q5_K", 256, 176),
    ("Q6_K", 256, 210),
    ("IQ4_NL", 32, 18),
    ("IQ4_XS", 256, 136),
    ("MXFP4", 32, 17),
    ("NVFP4", 64, 36),
    ("IQ1_S", 256, 50),
    ("IQ1_M", 256, 56),
    ("IQ2_XXS", 256, 66),
    ("IQ2_XS", 256, 74),
    ("IQ2_S", 256, 82),
    ("IQ3_XXS", 256, 98),
    ("IQ3_S", 256, 110),
    ("TQ1_0", 256, 54),
    ("TQ2_0", 256, 66),
    ("Q1_0", 128, 18),
    ("Q2_0", 64, 18),
    ("Q2_0_G128", 128, 34),
];

/// The bits for each weight in the larger of the two packings, were `matrix` to have rows of `cols`.
fn bits_in_memory(matrix: &Matrix, cols: usize) -> f64 {
    let weight: Weight = Graph::default().weight(Matrix { experts: 1, rows: 1024, cols, ..matrix.clone() });
    let bytes = CpuBackend::new(Some(1), None).unwrap().packed_bytes(weight).max(packing::bytes(weight));
    8.0 * bytes as f64 / (weight.rows * cols) as f64
}

#[test]
fn gguf_types_take_little_more_than_on_disk() {
    for (kind, weights, bytes) in GGUF_TYPES {
        let file = data("gguf-blocks").join(if kind == "Q2_0_G128" { "older.gguf" } else { "types.gguf" });
        let matrix = Checkpoint::open(&file).unwrap().weights.embedding(kind, 3, 512).unwrap();
        let growth = if ["Q4_0", "Q5_0", "Q8_0"].contains(&kind) { 1.0 } else { MOST_GROWTH };
        // Digits in base three are kept as two bits, which decode faster.
        let most = if kind == "TQ1_0" { 2.25 } else { growth * 8.0 * bytes as f64 / weights as f64 };
        // The second is the width of gpt-oss.
        for cols in if kind == "MXFP4" { &[4096, 2880, 2848][..] } else { &[4096] } {
            let bits = bits_in_memory(&matrix, *cols);
            assert!(bits <= most, "{kind} takes {bits} bits in rows of {cols}");
        }
    }
}

#[test]
fn packings_of_safetensors_take_little_more_than_on_disk() {
    // Each has the bits that a group of so many bits and columns stores beside its codes.
    let scale_and_zero: fn(usize, usize) -> usize = |bits, _| 16 + bits;
    let packings = [
        ("awq", scale_and_zero),
        ("gptq-act-order", scale_and_zero),
        ("gptq-v2", scale_and_zero),
        ("compressed-integers", |bits, group| if group == 32 { 16 + bits } else { 16 }),
        ("gpt-oss-mxfp4", |_, _| 8),
        ("mlx-mxfp4", |_, _| 8),
        ("mlx-nvfp4-mxfp8", |_, _| 8),
        ("nvfp4-modelopt", |_, _| 8),
        ("compressed-floats", |_, _| 8),
        ("mlx-mixed", |_, _| 32),
        ("mlx-bonsai2", |_, _| 32),
        ("ternary-experts", |_, _| 0),
        ("llama-ternary", |_, _| 0),
        ("fp8-blocks", |_, _| 0),
    ];
    for (name, beside_codes) in packings {
        let checkpoint = Checkpoint::open(&data(name)).unwrap();
        let plan = record(&checkpoint.config, &*checkpoint.weights).unwrap();
        let mut packed = 0;
        for matrix in plan.graph.matrices() {
            let stored = match matrix.layout {
                Layout::Dense(_) => continue,
                Layout::Ternary(_) => 2.0,
                Layout::Fp8(_) => 8.0,
                Layout::Affine(it) => it.bits as f64 + beside_codes(it.bits, it.group) as f64 / it.group as f64,
            };
            let bits = bits_in_memory(matrix, 4096);
            assert!(
                bits <= MOST_GROWTH * stored,
                "{} of {name} takes {bits} bits, and {stored} on disk",
                matrix.layout
            );
            packed += 1;
        }
        assert!(packed > 0, "{name}");
    }
}
