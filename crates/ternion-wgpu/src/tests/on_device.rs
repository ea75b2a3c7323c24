//! Tests on the first Vulkan device, which may be a software renderer.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ternion_engine::{Blueprint, Engine, Limits, Request, Workload};
use ternion_models::Checkpoint;
use ternion_plan::verify::{self, Case};
use ternion_plan::{Address, Backend, BasicOp, Error, FusedOp, NoFuse, Op};

use super::APPLE;
use crate::device::Gpu;
use crate::features::Features;
use crate::launch::Binding;
use crate::program::Slicing;
use crate::select::Selector;
use crate::watchdog::Speed;
use crate::{Api, WgpuBackend};

fn backend_with(change: impl FnOnce(Features) -> Features) -> WgpuBackend {
    let mut device = Gpu::open(Api::Vulkan, 0).unwrap();
    device.features = change(device.features);
    WgpuBackend::on(device).unwrap()
}

fn assert_pass(backend: &mut WgpuBackend, cases: impl IntoIterator<Item = Case>) {
    // No plan has an op that is made only on request, since this back end asks for none.
    for case in cases.into_iter().filter(|case| !case.op.is_by_request()) {
        verify::check_kernel(backend, &case).unwrap_or_else(|why| panic!("{} ({}): {why}", case.op, case.label));
    }
}

/// An engine that has begun a long answer.
fn decoding_engine() -> (Engine, Arc<Gpu>) {
    let backend = WgpuBackend::open(Api::Vulkan, 0).unwrap();
    let device = backend.device.clone();
    let checkpoint =
        Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/story-bitnet").as_ref()).unwrap();
    let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
    let workload = Workload::Batch(1);
    let no_fuse = NoFuse::default();
    let limits = Limits {
        model_context: 64,
        context: None,
        workload,
        step_tokens: 32,
        max_memory: None,
        free_memory: None,
        tower: Default::default(),
        no_fuse,
    };
    let blueprint = Blueprint::new(plan, &backend, limits).unwrap();
    let mut engine = Engine::load(Box::new(backend), blueprint).unwrap();
    engine.submit(Request { prompt: vec![5, 6, 7], max_tokens: 40, ..Request::default() }).unwrap();
    (0..3).for_each(|_| engine.step(&mut Vec::new()).unwrap());
    (engine, device)
}

#[test]
#[ignore = "needs Vulkan"]
fn the_plain_variants_are_right() {
    assert_pass(&mut backend_with(Features::plain), verify::quick_table());
}

/// Like Metal, this tells the shaders only that a subgroup has 4 to 64 threads.
#[test]
#[ignore = "needs Vulkan"]
fn metals_variants_are_right() {
    let as_metal = |own: Features| Features { matrix_side: own.matrix_side, binding_bytes: own.binding_bytes, ..APPLE };
    assert_pass(&mut backend_with(as_metal), verify::quick_table());
}

#[test]
#[ignore = "needs Vulkan"]
fn matrices_and_values_that_exceed_a_binding_are_split() {
    let mut backend = backend_with(|own| Features { binding_bytes: 1 << 16, ..own });
    let features = backend.device.features;
    // The first case of each op for each way to be split, among those that fit at all.
    let mut seen = HashSet::new();
    let is_new = |case: &Case| {
        let Some((launches, _)) = Selector::choices(features, case.class(), &case.op).next() else { return false };
        let Ok(slicing) = Slicing::new(&launches, case.class(), case.sizes, features.binding_bytes) else {
            return false;
        };
        let mut bindings = launches.iter().flat_map(|launch| &launch.bindings);
        let split = [bindings.any(|it| matches!(it, Binding::Weights(piece) if piece.index > 0)), slicing.slices() > 1];
        let family = case.op.to_string().split(' ').next().map(str::to_owned);
        split.contains(&true) && slicing.slices() < 100 && seen.insert((family, case.class(), split))
    };
    let cases = Vec::from_iter(verify::table().into_iter().filter(is_new));
    let names: HashSet<_> = cases.iter().map(|case| case.op.name()).collect();
    for name in ["embed", "linear", "quantized_linear", "bitlinear_matmul", "moe", "layer_norm_vjp", "sample"] {
        assert!(names.contains(name), "no case of {name} is split");
    }
    assert_pass(&mut backend, cases);
}

#[test]
#[ignore = "needs Vulkan"]
fn a_decode_step_is_one_submission() {
    let (mut engine, device) = decoding_engine();
    let before = device.submissions.load(Ordering::Relaxed);
    (0..10).for_each(|_| engine.step(&mut Vec::new()).unwrap());
    assert!(!engine.is_idle());
    assert_eq!(device.submissions.load(Ordering::Relaxed) - before, 10);
}

/// So slow that nearly every workgroup is submitted by itself.
const CRAWLING: Speed = Speed { multiply_adds: 1e3, multiply_adds_on_matrices: 1e3, bytes: 1e3 };

#[test]
#[ignore = "needs Vulkan"]
fn every_shader_is_right_when_its_workgroups_are_submitted_apart() {
    let [whole, apart] = [Speed::DISCRETE, CRAWLING].map(|speed| {
        let mut backend = backend_with(|own| Features { speed, ..own });
        assert_pass(&mut backend, verify::quick_table());
        backend.device.submissions.load(Ordering::Relaxed)
    });
    assert!(apart > whole, "{apart} submissions, and otherwise {whole}");
}

#[test]
#[ignore = "needs Vulkan"]
fn work_is_timed_across_submissions() {
    // The measurement reads 1 MiB, which then takes several submissions.
    let speed = Speed { bytes: 1e5, ..CRAWLING };
    let mut backend = backend_with(|own| Features { speed, binding_bytes: 1 << 20, ..own });
    let bytes_per_second = backend.read_bandwidth().unwrap();
    assert!(bytes_per_second.is_finite() && bytes_per_second > 0.0);
    assert!(backend.device.submissions.load(Ordering::Relaxed) > 50);
}

fn attention_cases() -> impl Iterator<Item = Case> {
    // One head may be a single workgroup, which cannot be cut.
    let has_heads = |op: &Op| matches!(op, Op::Fused(FusedOp::Attention { attention: it, .. }) | Op::Basic(BasicOp::PlainAttention(it)) if it.heads() > 1);
    verify::quick_table().into_iter().filter(move |case| has_heads(&case.op))
}

#[test]
#[ignore = "needs Vulkan"]
fn attention_over_a_long_context_is_spread_over_submissions() {
    let mut backend = backend_with(|own| own);
    for mut case in attention_cases() {
        let (Op::Fused(FusedOp::Attention { attention, .. }) | Op::Basic(BasicOp::PlainAttention(attention))) =
            &mut case.op
        else {
            unreachable!()
        };
        (attention.window, attention.selection) = (None, None);
        // The step claims a context that it does not have, so the device has little to do all the same.
        let [short, long] = [case.sizes.longest, 1 << 30].map(|longest| {
            case.sizes.longest = longest;
            let before = backend.device.submissions.load(Ordering::Relaxed);
            verify::check_kernel(&mut backend, &case).unwrap();
            backend.device.submissions.load(Ordering::Relaxed) - before
        });
        assert!(long > short, "{} ({}) takes {long} submissions", case.op, case.label);
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn a_shader_that_does_not_compile_gives_way_to_a_plainer_one() {
    // WGSL has no cooperative matrices of this size.
    let mut backend = backend_with(|own| Features { matrix_side: Some(32), ..own });
    for (tuned, plain) in [("gemm", "gemv"), ("matrix_attention", "tiled_attention")] {
        let runs = |backend: &WgpuBackend, case: &Case, shader| {
            backend.kernel(&case.op, case.class()).is_some_and(|kernel| kernel.contains(shader))
        };
        let case = verify::quick_table().into_iter().find(|case| runs(&backend, case, tuned)).unwrap();
        verify::check_kernel(&mut backend, &case).unwrap();
        assert!(runs(&backend, &case, plain) && !runs(&backend, &case, tuned));
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn threads_may_open_use_and_close_devices_at_once() {
    let come_and_go = || {
        for case in verify::quick_table().into_iter().take(12) {
            assert_pass(&mut backend_with(|own| own), [case]);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(come_and_go))));
}

#[test]
#[ignore = "needs Vulkan"]
fn a_lost_device_is_an_error() {
    let (mut engine, device) = decoding_engine();
    device.raw.destroy();
    let error = (0..3).find_map(|_| engine.step(&mut Vec::new()).err()).unwrap().to_string();
    assert!(error.starts_with("vulkan: ") && error.contains("was lost"), "{error}");
    assert!(engine.backend().clear().is_err());
}

#[test]
#[ignore = "needs Vulkan"]
fn a_read_whose_commands_never_ran_is_an_error_and_not_an_old_result() {
    let mut backend = backend_with(|own| own);
    let (place, mut word) = (Address { buffer: backend.allocate(4).unwrap(), offset: 0 }, [0; 4]);
    backend.write(place, b"word").unwrap();
    let ticket = backend.start_read(place, 4).unwrap();
    backend.finish_read(ticket, &mut word).unwrap();
    assert_eq!(&word, b"word");

    let ticket = backend.start_read(place, 4).unwrap();
    *backend.queue.encoder() = backend.device.raw.create_command_encoder(&Default::default());
    assert!(backend.finish_read(ticket, &mut word).unwrap_err().to_string().contains("abandoned its work"));
}

#[test]
#[ignore = "needs Vulkan"]
fn the_budget_counts_all_that_is_allocated() {
    let (mut engine, _) = decoding_engine();
    let planned = engine.memory().total();
    let peak = engine.backend().peak_memory();
    // Buffers and matrices are padded, and a step's inputs are not counted.
    assert!(peak.abs_diff(planned) < 32 << 10, "{peak} bytes, where {planned} were planned");
}

/// Scores that leap from block to block make `matrix_attention.wgsl` rescale its sums.
#[test]
#[ignore = "needs Vulkan"]
fn attention_follows_steep_scores() {
    let steepened = |mut case: Case| {
        let Op::Fused(FusedOp::Attention { attention, incoming }) = &mut case.op else { return None };
        // Any steeper, and rounding the queries to `f16`, which the op allows, would move the results too far. It already
        // would for the many queries of a step that are normed and turned first.
        attention.scale *= 4.0;
        (incoming.is_none() || case.sizes.tokens == 1).then_some(case)
    };
    assert_pass(&mut backend_with(|own| own), verify::quick_table().into_iter().filter_map(steepened));
}

#[test]
#[ignore = "needs Vulkan"]
fn too_large_a_buffer_is_an_error_that_leaves_the_device_usable() {
    let mut backend = backend_with(|own| own);
    for bytes in [1 << 50, u64::MAX] {
        assert!(matches!(backend.allocate(bytes), Err(Error::OutOfMemory(_))));
    }
    assert_pass(&mut backend, verify::quick_table().into_iter().take(1));
}
