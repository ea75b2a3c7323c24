//! Targets and launches that the tests share.

mod chains;
mod compilation;
mod hip_runtime;
mod runs;
mod selection;

use ternion_models::{Bits, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::verify::{self, Case};
use ternion_plan::{BackendKind, Graph, NoFuse, Op, RowClass, Sizes, Stage, lower_for};

use crate::launch::Launch;
use crate::select::{Screen, Selector};
use crate::target::{Family, Target};

const fn nvidia(capability: u32, multiprocessors: usize, shared_kib: usize) -> Target {
    Target { family: Family::Nvidia { capability }, multiprocessors, shared_bytes: shared_kib << 10 }
}

const fn amd(processor: u32, wave: u32, multiprocessors: usize) -> Target {
    Target { family: Family::Amd { processor, wave }, multiprocessors, shared_bytes: 64 << 10 }
}

const TURING: Target = nvidia(75, 40, 64);
const AMPERE: Target = nvidia(80, 108, 163);
const ADA: Target = nvidia(89, 24, 99);
const HOPPER: Target = nvidia(90, 132, 227);
const GFX1151: Target = amd(0x1151, 32, 20);
const GFX1100: Target = amd(0x1100, 32, 48);
const GFX1201: Target = amd(0x1201, 32, 32);
const GFX942: Target = amd(0x942, 64, 304);

/// The launches of these cases and of their fallbacks, each with its step.
fn case_launches(target: Target, cases: Vec<Case>) -> Vec<(Launch, Sizes)> {
    let mut all = Vec::new();
    for case in cases {
        let selector = Selector::new(target, case.class(), case.sizes);
        for op in case
            .all_ops()
            .iter()
            .filter(|op| !(op.is_by_request() || op.has_parts()) || selector.launches(op).is_some())
        {
            let launches = selector.launches(op).unwrap_or_else(|| panic!("{op} is declined ({})", case.label));
            all.extend(launches.into_iter().map(|launch| (launch, case.sizes)));
        }
    }
    all
}

/// Those of the screened head in each of its quick cases.
fn screen_launches(target: Target) -> Vec<Launch> {
    let of_case = |case: Case| {
        let (screen, selector) =
            (Screen::find(&case.program()).unwrap(), Selector::new(target, case.class(), case.sizes));
        screen
            .launches(selector, selector.launches(&screen.estimating()).unwrap())
            .into_iter()
            .chain([screen.making([0; 2])])
    };
    verify::quick_shortcuts().into_iter().flat_map(of_case).collect()
}

/// The lowered ops of the first so many `stages` of a real model.
fn model_ops(selector: Selector, name: &str, weights: RandomWeights, stages: usize) -> (Graph, Vec<Op>) {
    let kind = match selector.target.family {
        Family::Nvidia { .. } => BackendKind::Cuda,
        Family::Amd { .. } => BackendKind::Rocm,
    };
    let mut plan = ternion_models::record(&ModelConfig::preset(name).unwrap(), &weights).unwrap();
    let offered = |op: &Op| selector.launches(op).map(|_| String::new());
    let ops = plan.stages[..stages].concat();
    let steps = lower_for(&mut plan.graph, &ops, selector.class, kind, offered, NoFuse::default()).unwrap();
    (plan.graph, steps.into_iter().map(|step| step.op).collect())
}

/// The distinct launches of real models, each with a line that describes it.
fn model_launches(target: Target, class: RowClass) -> Vec<(String, Launch)> {
    let mut all: Vec<(String, Launch)> = Vec::new();
    let bf16 = RandomFormat::Bf16;
    let four_bits = RandomFormat::Affine(Bits::Four);
    let models = [
        ("bitnet-2b", RandomFormat::Ternary, bf16),
        ("llama-1b", bf16, bf16),
        ("llama-8b", four_bits, four_bits),
        ("llama-8b", RandomFormat::Fp8, bf16),
        ("qwen3-30b-a3b", four_bits, four_bits),
        ("gemma4-26b-a4b", four_bits, four_bits),
        ("glm-4.7-flash", four_bits, four_bits),
        ("gpt-oss-20b", four_bits, four_bits),
    ];
    for (name, body, head) in models {
        let selector = Selector::new(target, class, Sizes::default());
        for op in model_ops(selector, name, RandomWeights::new(body, head), Stage::Shortcut as usize).1 {
            for launch in selector.launches(&op).unwrap() {
                let line = format!("{name} {class:?}: {op}: {} {}", launch.entry, launch.source.definitions());
                if all.iter().all(|(seen, _)| *seen != line) {
                    all.push((line, launch));
                }
            }
        }
    }
    all
}
