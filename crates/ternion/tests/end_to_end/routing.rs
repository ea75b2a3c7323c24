//! Fallbacks and refusals, on a back end that offers less than the CPU does; and that the case table can fail.

use ternion::{BackendKind, ErrorKind, Model};
use ternion_engine::{Blueprint, Engine, Limits, Workload};
use ternion_models::Checkpoint;
use ternion_plan::verify::{self, Form, Outcome};
use ternion_plan::{Backend, NoFuse, RowClass, Stage};

use crate::limited::Limited;
use crate::support::{Errors, STORY, data, ids, json, limits, numbers};

fn blueprint(backend: &dyn Backend, no_fuse: NoFuse) -> ternion_engine::Result<Blueprint> {
    let checkpoint = Checkpoint::open(STORY.as_ref()).unwrap();
    let limits = Limits {
        model_context: 512,
        context: None,
        workload: Workload::Batch(1),
        step_tokens: 100,
        max_memory: None,
        free_memory: None,
        tower: Default::default(),
        no_fuse,
    };
    Blueprint::new(ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap(), backend, limits)
}

/// The ops of one layer in decode, given that two come before the six layers.
fn decode_layer(blueprint: &Blueprint) -> Vec<&'static str> {
    let body = blueprint.programs.iter().find(|program| (program.stage, program.class) == (Stage::Body, RowClass::One));
    let names: Vec<_> = body.unwrap().steps[2..].iter().map(|step| step.op.name()).collect();
    let attentions: Vec<_> = (0..names.len()).filter(|&at| names[at] == "attention").collect();
    names.chunks(attentions[2] - attentions[1]).nth(2).unwrap().to_vec()
}

#[test]
fn a_back_end_with_only_the_basic_ops_gives_the_references_answers() {
    let backend = Limited::new(|op| !op.is_fused());
    let blueprint = blueprint(&backend, NoFuse::default()).unwrap();
    let steps = || blueprint.programs.iter().flat_map(|program| &program.steps);
    for fused in ["bitlinear_matmul", "linear", "gate", "rope_append", "attention", "sample"] {
        assert!(steps().any(|step| step.fallback_of == Some(fused)), "{fused}");
    }
    let expected = &json(data("story-bitnet.json"))["score"];
    let scores =
        Engine::load(Box::new(backend), blueprint).unwrap().score(&ids(&expected["tokens"]), 512, drop).unwrap();
    let errors = Errors::between(&scores.logprobs, &numbers(&expected["logprobs"]));
    assert!(errors.are_within(Errors::with_mean(expected["tolerance"].as_f64().unwrap())), "{errors:?}");
}

#[test]
fn long_steps_give_way_when_memory_is_short() {
    let checkpoint = Checkpoint::open(STORY.as_ref()).unwrap();
    let backend = Limited::new(|_| true);
    let working = |step_tokens, budget| {
        let max_memory = Some(budget);
        let no_fuse = NoFuse::default();
        let limits = Limits {
            model_context: 4096,
            context: None,
            workload: Workload::Batch(1),
            step_tokens,
            max_memory,
            free_memory: None,
            tower: Default::default(),
            no_fuse,
        };
        let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
        Blueprint::new(plan, &backend, limits).unwrap().memory.working
    };
    assert!(working(2048, 1_000_000_000) > 3 * working(512, 1_000_000_000));
    assert_eq!(working(2048, 30_000_000), working(512, 30_000_000));
}

#[test]
fn a_device_with_small_bindings_gets_a_shorter_context_and_refuses_too_large_a_batch() {
    let checkpoint = Checkpoint::open(STORY.as_ref()).unwrap();
    let mut backend = Limited::new(|_| true);
    backend.largest_value = 1 << 18;
    let fit = |workload| {
        let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
        Blueprint::new(plan, &backend, Limits { context: None, ..limits(workload, 4096, 512) })
    };
    // Each of six layers has two stores.
    assert_eq!(fit(Workload::Batch(1)).unwrap().memory.cache, 12 << 18);
    assert!(fit(Workload::Service { sequences: None }).is_ok());
    let refusal = fit(Workload::Service { sequences: Some(64) }).err().unwrap().to_string();
    assert!(refusal.contains("of 64 sequences at once; use a smaller batch"), "{refusal}");
}

#[test]
fn a_missing_basic_op_is_refused_at_load_with_its_name_and_the_back_ends() {
    let backend = Limited::new(|op| !op.is_fused() && op.name() != "plain_attention");
    let refusal = blueprint(&backend, NoFuse::default()).err().unwrap().to_string();
    assert!(refusal.starts_with("the vulkan back end cannot run `plain_attention f32[512]"), "{refusal}");
}

#[test]
fn a_decode_layer_takes_five_kernels_and_a_declined_merge_stays_apart() {
    const PRODUCT: &str = "bitlinear_matmul";
    let whole = blueprint(&Limited::new(|_| true), NoFuse::default()).unwrap();
    assert_eq!(decode_layer(&whole), [PRODUCT, "attention", PRODUCT, PRODUCT, PRODUCT]);

    let unmerged = Limited::new(|op| op.to_string().split(' ').next() == Some(op.name()));
    let layer = decode_layer(&blueprint(&unmerged, NoFuse::default()).unwrap());
    assert_eq!(layer[..6], ["add_rms_norm", PRODUCT, "rope_append", "attention", "rms_norm", PRODUCT]);
    assert_eq!(layer[6..], ["add_rms_norm", PRODUCT, "gate", "rms_norm", PRODUCT]);
}

#[test]
fn a_kind_that_this_system_lacks_says_so_and_is_not_swapped_for_its_sibling() {
    let kind = if cfg!(target_vendor = "apple") { BackendKind::Vulkan } else { BackendKind::Metal };
    let refusal = Model::builder(STORY).device(kind).load().err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Device);
    let refusal = refusal.to_string();
    assert!(
        refusal.starts_with(&format!("{kind} is unavailable: ")) && refusal.contains("Apple's systems"),
        "{refusal}"
    );
    assert_eq!(Model::builder(STORY).device(BackendKind::Cpu).load().unwrap().device().kind(), BackendKind::Cpu);
}

#[test]
fn the_case_table_fails_a_back_end_that_writes_nothing_and_counts_declined_kernels_as_skipped() {
    let mut idle = Limited::new(|op| !op.is_fused());
    idle.executes = false;
    for case in verify::table().iter().filter(|case| (1..10).contains(&case.sizes.tokens)) {
        for (form, outcome) in verify::check(&mut idle, case) {
            let declined = form == Form::Kernel && case.op.is_fused() && !case.op.has_parts();
            let as_expected =
                if declined { outcome == Outcome::Skipped } else { matches!(outcome, Outcome::Failed(_)) };
            assert!(as_expected, "{} {form} ({}): {outcome:?}", case.op.name(), case.label);
        }
    }
}
