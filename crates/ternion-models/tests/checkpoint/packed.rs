//! Affine matrices, read from MLX's tensors or quantized while loading, and matrices made of the rows of others.

use std::path::Path;

use serde_json::json;
use ternion_formats::rows::select_rows;
use ternion_formats::{Quantizer, Weights};
use ternion_models::{Bits, Checkpoint, RandomFormat, RandomWeights};
use ternion_plan::DType::{BF16, F16, F32};
use ternion_plan::{InputPrecision, Layout, Matrix, WeightSource};

use crate::fixture::{Folder, Tensor, assert_slices_agree, experts, floats, raw, refused, values};

const BLOCK: &str = "model.layers.0.block_sparse_moe";

fn open(tensors: &[Tensor]) -> Box<dyn Weights> {
    let packing = json!({"bits": 4, "group_size": 32});
    let keys = json!({"model_type": "mixtral", "hidden_size": 32, "head_dim": 2, "quantization": packing});
    Folder::new(keys, tensors).open().unwrap().weights
}

/// A row of 32 columns, whose codes are `byte` over and over.
fn affine_row(module: &str, bits: usize, byte: u8) -> Vec<Tensor> {
    vec![
        raw(&format!("{module}.weight"), "U32", &[1, bits], &vec![byte; 4 * bits]),
        floats(&format!("{module}.scales"), BF16, &[1, 1], &[0.5]),
        floats(&format!("{module}.biases"), BF16, &[1, 1], &[-1.0]),
    ]
}

#[test]
fn eight_bits_are_the_bytes_that_mlx_gives_and_four_are_nearer_than_its() {
    let mlx = Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data/mx-quantize"))
        .unwrap()
        .weights;
    for dtype in ["float32", "float16", "bfloat16"] {
        for cols in [128, 96] {
            let name = format!("{dtype}.{cols}");
            let both = |bits: Bits| {
                let ours = Quantizer::new(&*mlx, bits, false).embedding(&name, 11, cols).unwrap();
                [ours, mlx.embedding(&format!("{name}.{}", bits as usize), 11, cols).unwrap()]
            };
            let [ours, theirs] = both(Bits::Eight);
            assert_eq!((ours.layout, ours.read().unwrap()), (theirs.layout, theirs.read().unwrap()), "{name}");
            assert_slices_agree(&ours);
            assert_slices_agree(&theirs);

            let floats = values(&mlx.embedding(&name, 11, cols).unwrap());
            let [ours, theirs] = both(Bits::Four).map(|matrix| {
                let squares = Vec::from_iter(values(&matrix).iter().zip(&floats).map(|(a, b)| (a - b).powi(2)));
                Vec::from_iter(squares.chunks(cols).map(|row| row.iter().sum::<f64>()))
            });
            // The first four rows are noise, and the last three are constants. The sixth has outliers, so both take the same
            // grid, and differ by how its terms round.
            assert!(
                (0..4).all(|row| ours[row] < theirs[row]) && ours[5] < 1.1 * theirs[5],
                "{name}: {ours:?} {theirs:?}"
            );
            assert!(ours.iter().all(|error| error.is_finite()) && ours[8..] == [0.0; 3], "{name}: {ours:?}");
        }
    }
}

#[test]
fn a_matrix_gets_its_width_by_its_part_in_the_model() {
    let random = RandomWeights::new(RandomFormat::Bf16, RandomFormat::Bf16);
    for (bits, tied_head, expected) in [
        (Bits::Four, false, [4, 6, 5, 4, 4, 4, 5, 4, 4, 5]),
        (Bits::Four, true, [6, 6, 5, 4, 4, 4, 5, 4, 4, 5]),
        (Bits::Six, false, [6, 8, 6, 6, 6, 6, 6, 6, 6, 6]),
    ] {
        let source = Quantizer::new(&random, bits, tied_head);
        let mut matrices = vec![source.embedding("model.embed_tokens", 8, 64).unwrap()];
        let modules = ["lm_head", "self_attn.v_proj", "mixer.in_proj"];
        matrices.extend(modules.map(|module| source.projection(module, 8, 64, false).unwrap().matrix));
        matrices.extend(source.feed_forward("mlp", 64, 64, false).unwrap().map(|it| it.matrix));
        matrices.extend(experts(&source, "mlp", [2, 64, 64]).unwrap());
        let widths = matrices.iter().map(|it| if let Layout::Affine(affine) = it.layout { affine.bits } else { 0 });
        assert_eq!(Vec::from_iter(widths), expected);
    }
}

#[test]
fn quantizing_never_hides_a_weight_that_is_not_finite() {
    for weight in [f64::NAN, f64::NEG_INFINITY] {
        let checkpoint = open(&[floats("table.weight", F32, &[1, 32], &[&[0.5; 31][..], &[weight]].concat())]);
        let matrix = Quantizer::new(&*checkpoint, Bits::Four, false).embedding("table", 1, 32).unwrap();
        refused(matrix.read(), &["`table`", "not finite"]);
    }
}

#[test]
fn an_incomplete_affine_matrix_is_named() {
    for (index, replacement, message) in [
        (1, None, "`table.scales` is missing"),
        (2, None, "`table.biases` is missing"),
        (0, Some(floats("table.weight", BF16, &[1, 32], &[0.0; 32])), "`table.weight` is BF16, but must be U32"),
        (0, Some(raw("table.weight", "U32", &[], &[0; 4])), "`table.weight` has shape []"),
        (1, Some(raw("table.scales", "U8", &[1, 2], &[127; 2])), "32 columns, which is no multiple of 64"),
        (2, Some(floats("table.biases", F16, &[1, 1], &[0.0])), "`table.biases` is F16, but its scales are BF16"),
        (2, Some(floats("table.biases", BF16, &[1, 2], &[0.0; 2])), "`table.biases` has shape [1, 2]"),
    ] {
        let mut tensors = affine_row("table", 4, 0);
        tensors.splice(index..=index, replacement);
        refused(open(&tensors).embedding("table", 1, 32), &[message]);
    }
    let seven_bits: Vec<_> = [affine_row("table", 7, 0), affine_row("other", 4, 0)].into_iter().flatten().collect();
    refused(open(&seven_bits).embedding("table", 1, 32), &["`table.weight`", "none of the bit widths"]);
    let undeclared = Folder::new(json!({}), &affine_row("table", 4, 0)).open().unwrap().weights;
    refused(undeclared.embedding("table", 1, 32), &["`table.weight` is packed"]);
}

#[test]
fn a_matrix_of_another_width_is_no_excuse_for_the_wrong_bits() {
    // Over the hidden size, these 128 columns of 4 bits in groups of 64 would be 8 bits in groups of 32.
    let matrix = |module: &str, groups: usize| {
        let numbers = |part| floats(&format!("{module}.{part}"), BF16, &[1, groups], &vec![1.0; groups]);
        let codes = raw(&format!("{module}.weight"), "U32", &[1, 8 * groups], &vec![0; 32 * groups]);
        [codes, numbers("scales"), numbers("biases")]
    };
    let tensors: Vec<_> = [matrix("table", 1), matrix("mlp.down_proj", 2)].into_iter().flatten().collect();
    let keys = json!({"hidden_size": 64, "quantization": {"bits": 8, "group_size": 32}});
    let checkpoint = Folder::new(keys, &tensors).open().unwrap().weights;
    refused(checkpoint.embedding("table", 1, 64), &["`table.weight`", "with `bits` at 8"]);
}

#[test]
fn mlx_bitnet_has_ternary_layers_and_an_affine_table() {
    let mut tensors = affine_row("lm_head", 4, 0x33);
    tensors.extend([raw("up.weight", "U8", &[1, 1], &[0xa4]), floats("up.weight_scale", BF16, &[1], &[4.0])]);
    let block = json!({"bits": 4, "group_size": 32, "quantization_mode": "offline"});
    let keys = json!({"model_type": "bitnet", "tie_word_embeddings": true, "quantization_config": block});
    let checkpoint = Folder::new(keys, &tensors).open().unwrap().weights;
    assert_eq!(values(&checkpoint.embedding("model.embed_tokens", 1, 32).unwrap()), [0.5; 32]);
    let up = checkpoint.projection("up", 4, 1, false).unwrap();
    assert_eq!((values(&up.matrix), up.precision), (vec![-4.0, 0.0, 4.0, 4.0], InputPrecision::Int8));
}

#[test]
fn experts_stored_one_by_one_must_be_alike() {
    let experts = |second_bits| {
        let expert = |index, bits, byte| {
            let name = |part| format!("{BLOCK}.experts.{index}.{part}");
            let down = floats(&name("w2.weight"), F32, &[32, 1], &[f64::from(index); 32]);
            [affine_row(&name("w1"), bits, byte), affine_row(&name("w3"), bits, 0), vec![down]]
        };
        let tensors: Vec<_> =
            [expert(0, 4, 0x11), expert(1, second_bits, 0x44)].into_iter().flatten().flatten().collect();
        crate::fixture::experts(&*open(&tensors), BLOCK, [2, 32, 1])
    };
    let expected = [[-0.5, 1.0], [-1.0, -1.0], [0.0, 1.0]].map(|rows| rows.map(|value| [value; 32]).concat());
    assert_eq!(experts(4).unwrap().each_ref().map(values), expected);
    refused(experts(8), &["experts.1.w1.weight` is 8bit/32, but the layer's first expert is 4bit/32"]);

    let name = |part| format!("{BLOCK}.experts.0.gate_proj.{part}");
    let ternary = open(&[raw(&name("weight"), "U8", &[1, 1], &[0]), floats(&name("weight_scale"), F32, &[1], &[1.0])]);
    refused(crate::fixture::experts(&*ternary, BLOCK, [1, 1, 4]), &["gate_proj.weight`", "has a `weight_scale`"]);
}

#[test]
fn ternary_experts_have_the_values_of_such_projections() {
    let module = |expert: usize, part: &str| format!("{BLOCK}.experts.{expert}.{part}");
    let open = |block, inner: usize| {
        let mut tensors = Vec::new();
        for (expert, (part, [rows, cols])) in (0..2)
            .flat_map(|it| [("w1", [inner, 128]), ("w3", [inner, 128]), ("w2", [128, inner])].map(|part| (it, part)))
        {
            let byte =
                |at: usize| (0..4).map(|quarter| (((at * at / 7 + quarter + expert) % 3) << (2 * quarter)) as u8).sum();
            let (name, bytes) = (module(expert, part), Vec::from_iter((0..rows / 4 * cols).map(byte)));
            tensors.push(raw(&format!("{name}.weight"), "U8", &[rows / 4, cols], &bytes));
            tensors.push(floats(&format!("{name}.weight_scale"), BF16, &[1], &[3.0 + 4.0 * expert as f64]));
        }
        let keys = json!({"model_type": "mixtral", "hidden_size": 128, "head_dim": 2, "quantization_config": block});
        Folder::new(keys, &tensors).open().unwrap().weights
    };
    for class in ["bitlinear", "autobitlinear"] {
        let weights = open(json!({"quant_method": "bitnet", "linear_class": class}), 96);
        for (stack, part) in experts(&*weights, BLOCK, [2, 128, 96]).unwrap().iter().zip(["w1", "w3", "w2"]) {
            let alone = |expert| weights.projection(&module(expert, part), stack.rows, stack.cols, false).unwrap();
            // The stack has the reciprocal of a scale in f32.
            let expected = (0..2).flat_map(|expert| values(&alone(expert).matrix)).map(|it| f64::from(it as f32));
            assert_eq!(values(stack), Vec::from_iter(expected), "{class}, {part}");
            assert_slices_agree(stack);
        }
    }
    let normed = open(json!({"quant_method": "bitnet", "use_rms_norm": true}), 96);
    refused(experts(&*normed, BLOCK, [2, 128, 96]), &["experts.0.w1.weight`", "`use_rms_norm`"]);
    let ragged = open(json!({"quant_method": "bitnet"}), 40);
    refused(experts(&*ragged, BLOCK, [2, 128, 40]), &["experts.0.w2.weight`", "40 columns"]);
}

#[test]
fn fused_experts_are_found_under_their_new_names() {
    let checkpoint = open(&[
        floats("layers.0.mlp.gate.weight", F32, &[2, 1], &[7.0, 8.0]),
        floats("layers.0.mlp.experts.gate_up_proj", F32, &[2, 2, 1], &[1.0, 2.0, 3.0, 4.0]),
        floats("layers.0.mlp.experts.down_proj", F32, &[2, 1, 1], &[5.0, 6.0]),
    ]);
    assert_eq!(values(&checkpoint.router(&format!("{BLOCK}.gate"), 2, 1).unwrap()), [7.0, 8.0]);
    let stacks = crate::fixture::experts(&*checkpoint, BLOCK, [2, 1, 1]).unwrap();
    assert_eq!(stacks.each_ref().map(values), [[1.0, 3.0], [2.0, 4.0], [5.0, 6.0]]);
}

#[test]
fn rows_can_be_selected_in_every_layout() {
    let ranges = [17..22, 0..3, 9..9, 8..14];
    for format in [RandomFormat::Ternary, RandomFormat::Affine(Bits::Four), RandomFormat::Bf16] {
        let whole = RandomWeights::new(format, format).projection("layer", 22, 64, true).unwrap();
        let part = select_rows(&whole, &ranges);
        let pick =
            |all: &[f64], width: usize| ranges.clone().map(|rows| all[rows.start * width..rows.end * width].to_vec());
        assert_eq!(values(&part.matrix), pick(&values(&whole.matrix), 64).concat());
        let biases = |bias: Option<Vec<f32>>| bias.unwrap().into_iter().map(f64::from).collect::<Vec<_>>();
        assert_eq!(biases(part.bias), pick(&biases(whole.bias), 1).concat());
        assert_slices_agree(&part.matrix);
    }
}

#[test]
fn a_matrix_of_many_runs_is_read_whole() {
    let random = RandomWeights::new(RandomFormat::Bf16, RandomFormat::Bf16);
    let [float, quantized]: [Matrix; 2] = [&random as &dyn WeightSource, &Quantizer::new(&random, Bits::Four, false)]
        .map(|it| it.router("gate", 300, 1024).unwrap());
    assert!(matches!(quantized.layout, Layout::Affine(affine) if affine.bits == 8));
    // Half a step, and a bf16's rounding of the scale, are each about 1/256 of the range.
    let float = values(&float);
    let quantized = values(&quantized);
    let range = 2.0 * float.iter().copied().fold(0.0, f64::max);
    assert!(float.iter().zip(quantized).all(|(float, quantized)| (float - quantized).abs() < range / 128.0));
}
