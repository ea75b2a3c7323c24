//! What can be checked about the choice of kernels with no GPU and no compiler.

use std::collections::{BTreeSet, HashSet};

use ternion_gpu_common::Key;
use ternion_models::{Bits, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{
    BasicOp, DType, FusedOp, InputPrecision, Layout, Linear, Norm, NormInput, NormKind, NormVjp, Op, RowClass, Rows,
    Sizes, Stage, TernaryScale, Value, Weight, verify,
};

use super::{
    ADA, GFX942, GFX1151, GFX1201, HOPPER, TURING, amd, case_launches, model_launches, model_ops, nvidia,
    screen_launches,
};
use crate::select::{Selector, kernel_name};
use crate::source::kernel_file;

/// `UPDATE_EXPECT=1 cargo test` accepts a change.
#[test]
fn each_target_chooses_the_kernels_of_its_snapshot() {
    for (name, target) in [("sm_75", TURING), ("sm_90", HOPPER), ("gfx1151", GFX1151), ("gfx942", GFX942)] {
        let launches = RowClass::ALL.into_iter().flat_map(|class| model_launches(target, class));
        let lines: String = launches.map(|(line, _)| line + "\n").collect();
        let path = format!("{}/tests/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
        expect_test::expect_file![path].assert_eq(&lines);
    }
}

#[test]
fn only_a_target_that_is_known_to_have_matrix_instructions_is_given_them() {
    let on_matrices = |target| {
        let is_tuned =
            |entry: &str| entry.starts_with("gemm") || ["tiled", "matrix_core"].iter().any(|it| entry.ends_with(it));
        model_launches(target, RowClass::Many).iter().any(|(_, launch)| is_tuned(launch.entry))
    };
    let processors = [0x1153, 0x1200, 0x1036, 0x1170, 0x1250, 0x1310];
    assert_eq!(processors.map(|it| on_matrices(amd(it, 32, 20))), [true, true, false, false, false, false]);
    let wide = [0x942, 0x950, 0x90a, 0x906, 0x1151];
    assert_eq!(wide.map(|it| on_matrices(amd(it, 64, 20))), [true, true, false, false, false]);
    assert_eq!([100, 121, 75, 130].map(|it| on_matrices(nvidia(it, 48, 99))), [true, true, false, false]);
}

#[test]
fn every_published_shape_prefills_on_amds_matrix_instructions() {
    let sizes = Sizes { tokens: 512, sequences: 1, longest: 512, ..Sizes::default() };
    let formats = [RandomFormat::Affine(Bits::Four), RandomFormat::Fp8, RandomFormat::Bf16];
    let shapes = ModelConfig::PRESETS.iter().flat_map(|&name| formats.map(|format| (name, format)));
    for (name, format) in shapes.chain([("bitnet-2b", RandomFormat::Ternary)]) {
        for target in [GFX1151, GFX1201, GFX942] {
            let selector = Selector::new(target, RowClass::Many, sizes);
            let weights = RandomWeights::new(format, RandomFormat::Bf16);
            let mut entries = BTreeSet::new();
            for op in model_ops(selector, name, weights, Stage::Head as usize).1 {
                let launches = selector.launches(&op).unwrap().into_iter();
                let running = launches.filter(|launch| launch.grid(&sizes).unwrap().is_some());
                entries.extend(running.map(|launch| launch.entry));
            }
            entries.retain(|entry| entry.contains("gem") || entry.contains("attention"));
            let expected = ["attention_matrix_core", "gemm_matrix_core"];
            assert_eq!(Vec::from_iter(entries), expected, "{name} in {format:?} on {target:?}");
        }
    }
}

#[test]
fn behind_hoppers_kernels_stand_amperes_and_then_plain_ones() {
    let is_prefill = |case: &verify::Case| case.op.name() == "attention" && case.class() == RowClass::Many;
    let case = verify::quick_table().into_iter().find(is_prefill).unwrap();
    let choices = Selector::new(HOPPER, case.class(), case.sizes).choices(&case.op);
    let entries = Vec::from_iter(choices.map(|launches| launches[0].entry));
    assert_eq!(entries, ["attention_warpgroup", "attention_tiled", "attention_split"]);
}

#[test]
fn every_case_has_kernels_that_take_its_arguments_and_stay_within_the_limits() {
    for target in [TURING, ADA, HOPPER, GFX1151, GFX942] {
        for (launch, sizes) in case_launches(target, verify::table()) {
            launch.grid(&sizes).unwrap();
            crate::signature::check(&launch).unwrap();
            assert!(launch.threads <= 1024 && launch.threads.is_multiple_of(32), "{}", launch.entry);
            assert!(launch.shared_bytes <= target.shared_bytes, "{} on {target:?}", launch.entry);
        }
        screen_launches(target).iter().for_each(|launch| crate::signature::check(launch).unwrap());
    }
}

#[test]
fn changing_any_inputs_dtype_changes_the_cache_key() {
    let value = |id, dtype| Value { id, rows: Rows::Tokens, width: 256, dtype };
    let out = value(1, DType::F32);
    let norm = Norm { weight: value(2, DType::F32), eps: 1e-5 };
    let ternary = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });
    let weights = DType::FLOATS.map(Layout::Dense).into_iter().chain([ternary]).map(|layout| Weight {
        id: 0,
        experts: 1,
        scale: 1.0,
        rows: 256,
        cols: 256,
        layout,
    });
    let linear = |x, weight, precision| {
        FusedOp::Linear(Linear { norm: Some(norm), precision, ..Linear::bare(x, weight, out) }).into()
    };
    // Within a family the ops differ only in the types of their inputs. All other inputs have one possible type.
    let mut families: [Vec<Op>; 8] = Default::default();
    for weight in weights {
        families[0].push(
            BasicOp::Embed { table: weight, tokens: value(0, DType::U32), sampled: value(3, DType::U32), out }.into(),
        );
        families[1].push(BasicOp::MatMul { x: value(0, DType::I8), weight, out }.into());
        for x in DType::FLOATS.map(|dtype| value(0, dtype)) {
            families[1].push(BasicOp::MatMul { x, weight, out }.into());
            families[2].push(linear(x, weight, InputPrecision::Float));
            if weight.layout == ternary {
                families[3].push(linear(x, weight, InputPrecision::Int8));
                families[4].push(BasicOp::RmsNorm { x, norm, out }.into());
                families[5].push(BasicOp::Quantize { x, codes: value(3, DType::I8), steps: out }.into());
            }
        }
    }
    for types in 0..27 {
        let [x, weight, other] = [1, 3, 9].map(|place| value(place, DType::FLOATS[types / place % 3]));
        let input = NormInput { kind: NormKind::Layer, x, weight: Some(weight), eps: 1e-5 };
        families[6].push(FusedOp::Normalize { input, bias: Some(other), out }.into());
        families[7].push(FusedOp::NormVjp(NormVjp { input, grad: other, dx: out, dweight: None, dbias: None }).into());
    }
    for (class, family) in
        RowClass::ALL.into_iter().flat_map(|class| families.iter().map(move |family| (class, family)))
    {
        let mut seen = HashSet::new();
        for op in family {
            let launches = Selector::new(HOPPER, class, Sizes::default()).launches(op).unwrap();
            let keys: Vec<Key> = launches
                .iter()
                .map(|launch| Key::new(&launch.source.text(kernel_file!("cuda.cuh")), &[], "13.0"))
                .collect();
            assert!(seen.insert(keys), "{op} for {class:?} has the keys of other types");
        }
    }
}

#[test]
fn the_self_check_meets_every_kernel_that_an_op_can_be_given() {
    let choices = |target, cases: &[verify::Case]| -> BTreeSet<(&str, String)> {
        let kernel = |case: &verify::Case| Selector::new(target, case.class(), case.sizes).launches(&case.op);
        cases.iter().filter_map(|case| Some((case.op.name(), kernel_name(&kernel(case)?)))).collect()
    };
    let all = verify::table();
    let quick = verify::quick_table();
    for target in [GFX1151, GFX942] {
        let all = choices(target, &all);
        let quick = choices(target, &quick);
        assert!(quick.is_superset(&all), "it misses {:?}", Vec::from_iter(all.difference(&quick)));
    }
}
