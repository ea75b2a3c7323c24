//! What can be checked about the kernels with no GPU.

use std::collections::{BTreeSet, HashSet};

use ternion_checkpoint::{ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{
    BackendKind, DType, Finish, InputPrecision, Layout, Linear, NoFuse, Segment, TernaryScale, Weight, fallback,
    lower_for, verify,
};

use super::*;
use crate::cache::{DiskCache, Key};
use crate::compiler::{Compiler, options};
use crate::cuda::Nvrtc;

const TURING: Target = Target { capability: 75, multiprocessors: 40, shared_bytes: 64 << 10 };
const AMPERE: Target = Target { capability: 80, multiprocessors: 108, shared_bytes: 163 << 10 };
const ADA: Target = Target { capability: 89, multiprocessors: 24, shared_bytes: 99 << 10 };
const HOPPER: Target = Target { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10 };

/// The launches of every case and of its fallback, each with its step.
fn table_launches(target: Target) -> Vec<(Launch, Sizes)> {
    let mut all = Vec::new();
    for mut case in verify::table() {
        let selector = Selector { target, class: case.class(), capacity: case.sizes };
        for op in fallback(&mut case.graph, &case.op).iter().chain([&case.op]) {
            let launches = selector.launches(op).unwrap_or_else(|| panic!("{op} is declined ({})", case.label));
            all.extend(launches.into_iter().map(|launch| (launch, case.sizes)));
        }
    }
    all
}

/// The distinct launches of two real models, each with a line that describes it.
fn model_launches(target: Target, class: RowClass) -> Vec<(String, Launch)> {
    let mut all: Vec<(String, Launch)> = Vec::new();
    for (name, format) in [("bitnet-2b", RandomFormat::Ternary), ("llama-1b", RandomFormat::Bf16)] {
        let weights = RandomWeights::new(format, RandomFormat::Bf16);
        let mut plan = ternion_models::record(&ModelConfig::preset(name).unwrap(), &weights).unwrap();
        let selector = Selector { target, class, capacity: Sizes::default() };
        let offered = |op: &Op| selector.launches(op).map(|_| String::new());
        let steps =
            lower_for(&mut plan.graph, &plan.stages.concat(), class, BackendKind::Cuda, offered, NoFuse::default());
        for step in steps.unwrap() {
            for launch in selector.launches(&step.op).unwrap() {
                let line = format!("{name} {class:?}: {}: {} {}", step.op, launch.entry, launch.source.definitions());
                if all.iter().all(|(seen, _)| *seen != line) {
                    all.push((line, launch));
                }
            }
        }
    }
    all
}

/// `UPDATE_EXPECT=1 cargo test` accepts a change.
#[test]
fn each_target_chooses_the_kernels_of_its_snapshot() {
    for target in [TURING, HOPPER] {
        let launches = RowClass::ALL.into_iter().flat_map(|class| model_launches(target, class));
        let lines: String = launches.map(|(line, _)| line + "\n").collect();
        let path = format!("{}/tests/snapshots/{}.txt", env!("CARGO_MANIFEST_DIR"), target.architecture());
        expect_test::expect_file![path].assert_eq(&lines);
    }
}

#[test]
fn every_case_has_kernels_that_stay_within_the_limits() {
    for target in [TURING, ADA, HOPPER] {
        for (launch, sizes) in table_launches(target) {
            launch.grid(&sizes).unwrap();
            assert!(launch.threads <= 1024 && launch.threads.is_multiple_of(WARP), "{}", launch.entry);
            assert!(launch.shared_bytes <= target.shared_bytes, "{} on {target:?}", launch.entry);
        }
    }
}

#[test]
fn changing_any_inputs_dtype_changes_the_cache_key() {
    let value = |id, dtype| Value { id, rows: Rows::Tokens, width: 256, dtype };
    let (out, norm) = (value(1, DType::F32), Norm { weight: value(2, DType::F32), eps: 1e-5 });
    let ternary = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });
    let weights = DType::FLOATS.map(Layout::Dense).into_iter().chain([ternary]).map(|layout| Weight {
        id: 0,
        rows: 256,
        cols: 256,
        layout,
    });
    let linear = |x, weight, precision| {
        let (segments, finish) = (vec![Segment { weight, bias: None }], Finish::Store(vec![out]));
        Op::Linear(Linear { x, norm: Some(norm), precision, segments, finish })
    };
    // Within a family the ops differ only in the types of their inputs. All other inputs have one possible type.
    let mut families: [Vec<Op>; 6] = Default::default();
    for weight in weights {
        families[0].push(Op::Embed { table: weight, tokens: value(0, DType::U32), sampled: value(3, DType::U32), out });
        families[1].push(Op::MatMul { x: value(0, DType::I8), weight, out });
        for x in DType::FLOATS.map(|dtype| value(0, dtype)) {
            families[1].push(Op::MatMul { x, weight, out });
            families[2].push(linear(x, weight, InputPrecision::Float));
            if weight.layout == ternary {
                families[3].push(linear(x, weight, InputPrecision::Int8));
                families[4].push(Op::RmsNorm { x, norm, out });
                families[5].push(Op::Quantize { x, codes: value(3, DType::I8), steps: out });
            }
        }
    }
    for (class, family) in
        RowClass::ALL.into_iter().flat_map(|class| families.iter().map(move |family| (class, family)))
    {
        let mut seen = HashSet::new();
        for op in family {
            let launches = Selector { target: HOPPER, class, capacity: Sizes::default() }.launches(op).unwrap();
            let keys: Vec<Key> =
                launches.iter().map(|launch| Key::new(&launch.source.text(), &options(HOPPER), "13.0")).collect();
            assert!(seen.insert(keys), "{op} for {class:?} has the keys of other types");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_sm_80_and_sm_90() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
    let files = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files: BTreeSet<String> = files.filter(|name| name.ends_with(".cu")).collect();
    for target in [HOPPER, AMPERE] {
        let launches = table_launches(target).into_iter().map(|(launch, _)| launch).chain([read_all(target, 0, 0)]);
        let sources: HashSet<Source> = launches.map(|launch| launch.source).collect();
        let compiler = Compiler::new(Nvrtc::find(13_000).unwrap(), target, DiskCache::standard()).unwrap();
        let mut compiled = BTreeSet::new();
        let take = |(source, binary): (&Source, Vec<u8>)| {
            assert!(binary.starts_with(b"\x7fELF"), "{}", source.name());
            compiled.insert(source.name().to_owned());
            Ok(())
        };
        compiler.compile_all(sources.iter().collect(), take).unwrap();
        assert_eq!(compiled, files);
        println!("{} specializations compiled for {}", sources.len(), target.architecture());
    }
}
