//! Launch limits, against AMD's real runtime. These need an AMD GPU, or `tools/on-emulated-amd`.

use ternion_gpu_common::DiskCache;
use ternion_plan::{Backend, Result, Sizes, verify};

use crate::compiler::Compiler;
use crate::driver::{Geometry, Graph, Module};
use crate::launch::Launch;
use crate::select::read_all;
use crate::{GpuBackend, rocm};

#[test]
#[ignore = "needs an AMD GPU, real or emulated"]
fn our_grid_limit_is_the_runtimes_and_a_refused_launch_leaves_no_graph() {
    let (context, toolchain) = rocm::open(0).unwrap();
    let Launch { source, entry, .. } = read_all(context.target, 0, 0);
    let mut module = None;
    let load = |(_, binary): (&_, Vec<u8>)| {
        // SAFETY: the binary is fresh from the compiler.
        unsafe { Module::load(&context, &binary) }.map(|loaded| module = Some(loaded))
    };
    Compiler { toolchain, cache: DiskCache::in_folder(None) }.compile_all(vec![&source], load).unwrap();
    let function = module.as_ref().unwrap().function(entry, 0).unwrap();
    let launch = |grid: [usize; 2]| -> Result<()> {
        let geometry =
            Geometry { grid: grid.map(|blocks| blocks as u32), threads: 256, shared_bytes: 0, overlaps: false };
        // SAFETY: the kernel takes two pointers and a count, and with a count of zero it follows neither.
        unsafe { context.launch(function, &geometry, &[0; 24]) }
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
