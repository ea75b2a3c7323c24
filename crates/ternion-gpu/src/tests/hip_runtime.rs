//! Launch limits, memory and kernels that do not compile, against AMD's real runtime. These need an AMD GPU, or `tools/on-emulated-amd`.

use ternion_engine::{Blueprint, Engine, Event, Limits, Request, Workload};
use ternion_gpu_common::DiskCache;
use ternion_models::Checkpoint;
use ternion_plan::{Backend, NoFuse, Result, Sizes, verify};

use crate::compiler::Compiler;
use crate::driver::{Geometry, Graph, Module, Parameters};
use crate::launch::Launch;
use crate::select::read_all;
use crate::{GpuBackend, rocm};

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn our_grid_limit_is_the_runtimes_and_a_refused_launch_leaves_no_graph() {
    let (context, toolchain) = rocm::open(0).unwrap();
    let Launch { source, entry, .. } = read_all(context.target, 0, 0);
    let mut module = None;
    let load = |(_, binary): (&_, Result<Vec<u8>>)| {
        // SAFETY: the binary is fresh from the compiler.
        unsafe { Module::load(&context, &binary?) }.map(|loaded| module = Some(loaded))
    };
    Compiler { toolchain, cache: DiskCache::in_folder(None) }.compile_all(vec![&source], load).unwrap();
    let function = module.as_ref().unwrap().function(entry, 0, false).unwrap();
    let launch = |grid: [usize; 2]| -> Result<()> {
        let geometry = Geometry { grid: grid.map(|blocks| blocks as u32), threads: 256, ..Geometry::default() };
        // SAFETY: the kernel takes two pointers and a count, and with a count of zero it follows neither.
        unsafe { context.launch(function, &geometry, Parameters { bytes: &[0; 24], starts: &[0, 8, 16] }) }
    };

    for (grid, allowed) in [([(1 << 24) - 1, 1], true), ([1 << 12, 65_535], true), ([1 << 24, 1], false)] {
        let ours = Launch::new(source.clone(), entry, 256, vec![], move |_| grid).grid(&Sizes::default());
        // A recording checks the launch without running its billions of threads.
        let recorded = Graph::record(&context, || launch([1, 1]).and(launch(grid)));
        assert_eq!([ours.is_ok(), recorded.is_ok()], [allowed; 2], "{grid:?}");
    }
    assert!(launch([1 << 24, 1]).is_err());
    launch([2, 1]).and_then(|()| context.synchronize()).expect("a refusal leaves the stream usable");
}

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn more_rows_than_the_runtime_has_blocks_for_are_all_computed() {
    let case = verify::large_table().swap_remove(0);
    assert!(case.sizes.tokens > 1 << 24);
    let mut backend = GpuBackend::rocm(0).unwrap();
    assert!(backend.kernel(&case.op, case.class()).is_some());
    verify::check_kernel(&mut backend, &case).unwrap();
}

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn an_apus_memory_is_the_hosts() {
    let backend = GpuBackend::rocm(0).unwrap();
    let target = &backend.compiler.toolchain.target;
    assert_eq!(backend.uses_host_memory(), target.starts_with("gfx115"), "{target}");
}

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn the_cpus_weights_of_every_layout_are_repacked() {
    let graph = verify::lendable_matrices();
    let mut cpu = ternion_cpu::CpuBackend::new(Some(1), None).unwrap();
    cpu.load(graph.matrices()).unwrap();
    let mut backend = GpuBackend::rocm(0).unwrap();
    backend.load(graph.matrices()).unwrap();
    // Borrowing checks each matrix of the last layer.
    let layers = [Vec::from_iter(graph.weights().take(2)), graph.weights().skip(2).collect()];
    backend.borrow(cpu.lend(&layers).unwrap()).unwrap();
    assert!(backend.peak_memory() > backend.loan_terms(&layers).unwrap().bytes);
}

/// Makes a kernel's source malformed.
fn spoil(backend: &mut GpuBackend, entry: &str) {
    backend.compiler.cache = DiskCache::in_folder(None);
    backend.compiler.toolchain.options.push(format!("-D{entry}=+"));
}

fn first_case_on(backend: &GpuBackend, entry: &str) -> verify::Case {
    let runs = |case: &verify::Case| backend.kernel(&case.op, case.class()).is_some_and(|name| name.ends_with(entry));
    verify::quick_table().into_iter().find(runs).unwrap()
}

#[test]
#[ignore = "needs an AMD GPU with matrix cores, real or emulated"]
fn a_kernel_that_does_not_compile_gives_way_to_a_plainer_one_or_to_the_fallback() {
    let mut backend = GpuBackend::rocm(0).unwrap();
    ["gemm_matrix_core", "attention_split", "attention_plain"].iter().for_each(|entry| spoil(&mut backend, entry));

    let product = first_case_on(&backend, "gemm_matrix_core");
    verify::check_kernel(&mut backend, &product).unwrap();
    let plainer = backend.kernel(&product.op, product.class()).unwrap();
    assert!(!plainer.contains("matrix_core"), "{plainer}");

    let fused = first_case_on(&backend, "attention_split");
    backend.anticipate(&[(&fused.op, fused.class())]).unwrap();
    assert_eq!(backend.kernel(&fused.op, fused.class()), None);

    let basic = first_case_on(&backend, "attention_plain");
    let error = backend.anticipate(&[(&basic.op, basic.class())]).unwrap_err().to_string();
    assert!(error.contains("cannot compile attention_plain.cu"), "{error}");
}

/// The token of a prefill and that of a decode step, with their log-probabilities. Neither is near a tie.
fn first_tokens(backend: GpuBackend) -> Vec<(u32, f32)> {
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
    let prompt = Vec::from_iter(300..310);
    engine.submit(Request { prompt, max_tokens: 2, logprobs: Some(0), ..Request::default() }).unwrap();
    let mut events = Vec::new();
    while !engine.is_idle() {
        engine.step(&mut events).unwrap();
    }
    events
        .into_iter()
        .filter_map(|(_, event)| if let Event::Token(token, it) = event { Some((token, it?.logprob)) } else { None })
        .collect()
}

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn a_model_writes_the_same_when_its_tuned_kernels_do_not_compile() {
    let expected = first_tokens(GpuBackend::rocm(0).unwrap());
    let mut backend = GpuBackend::rocm(0).unwrap();
    ["gemm_matrix_core", "attention_split"].iter().for_each(|entry| spoil(&mut backend, entry));
    let found = first_tokens(backend);
    assert_eq!([expected.len(), found.len()], [2, 2]);
    let agree = |(a, b): (&(u32, f32), &(u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 0.05;
    assert!(found.iter().zip(&expected).all(agree), "{found:?} against {expected:?}");
}
