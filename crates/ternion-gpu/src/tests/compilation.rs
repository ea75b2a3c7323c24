//! Compiles the kernels with the vendors' real compilers, which need no GPU.

use std::collections::{BTreeSet, HashSet};

use ternion_gpu_common::DiskCache;
use ternion_plan::{Result, RowClass, verify};

use super::chains::model_chains;
use super::runs::run_launches;
use super::{
    AMPERE, GFX942, GFX1100, GFX1151, GFX1201, HOPPER, TURING, amd, case_launches, model_launches, screen_launches,
};
use crate::compiler::{Compiler, Toolchain};
use crate::cuda::Nvrtc;
use crate::rocm::{Hip, processor_number};
use crate::select::{copy_source, read_all};
use crate::source::Source;
use crate::target::Target;

const NVIDIA_ONLY: &[&str] = &[
    "attention_tiled.cu",
    "attention_warpgroup.cu",
    "gemm.cu",
    "gemm_warpgroup.cu",
    "latent_attention.cu",
    "ring_gemv.cu",
    "scan_chunked.cu",
];
/// On tensor cores, the ring takes its place.
const FP8_GEMV: &str = "fp8_gemv.cu";
const AMD_ONLY: &[&str] = &["attention_matrix_core.cu", "gemm_matrix_core.cu"];

/// Compiles what `cases` and real models need, which must draw on every kernel file but those `absent`.
fn compile(toolchain: Toolchain, target: Target, cases: Vec<verify::Case>, absent: &[&str]) -> Vec<(Source, Vec<u8>)> {
    let of_cases = case_launches(target, cases).into_iter().map(|(launch, _)| launch);
    let of_models = RowClass::ALL.into_iter().flat_map(|class| model_launches(target, class)).map(|(_, launch)| launch);
    let chained = [("llama-8b", 8), ("qwen3-30b-a3b", 1), ("gpt-oss-20b", 2)];
    let chains = chained.into_iter().flat_map(|(name, rows)| model_chains(target, name, rows)).map(|(_, it)| it);
    let runs = run_launches(target, RowClass::One);
    let launches = of_cases.chain(of_models).chain(chains).chain(runs).chain(screen_launches(target));
    let launches = launches.chain([read_all(target, 0, 0)]);
    let sources: HashSet<Source> =
        launches.map(|launch| launch.source).chain([copy_source(), crate::borrower::source()]).collect();
    let compiler = Compiler { toolchain, cache: DiskCache::standard() };
    let mut compiled = Vec::new();
    let take = |(source, binary): (&Source, Result<Vec<u8>>)| {
        let binary = binary?;
        assert!(binary.starts_with(b"\x7fELF"), "{}", source.name());
        compiled.push((source.clone(), binary));
        Ok(())
    };
    compiler.compile_all(sources.iter().collect(), take).unwrap();

    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
    let files = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files: BTreeSet<String> = files.filter(|name| name.ends_with(".cu") && !absent.contains(&&**name)).collect();
    assert_eq!(compiled.iter().map(|(source, _)| source.name().to_owned()).collect::<BTreeSet<_>>(), files);
    println!("{} specializations compiled for {}", compiled.len(), compiler.toolchain.target);
    compiled
}

/// Whether a kernel in an AMD code object spills registers or has a stack. Its metadata is MessagePack, in which a
/// zero byte after a key is the number zero.
fn spills(code: &[u8]) -> bool {
    [".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"].into_iter().any(|key| {
        let entries = code.windows(key.len() + 1).filter(|entry| entry.starts_with(key.as_bytes()));
        entries.map(|entry| entry[key.len()]).max().expect("the metadata has this key") != 0
    })
}

fn compiles_and_no_models_kernel_spills(name: &str, target: Target, absent: &[&str]) {
    let toolchain = Hip::get().unwrap().toolchain(name, target.family).unwrap();
    let compiled = compile(toolchain, target, verify::quick_table(), absent);
    let launches = RowClass::ALL.into_iter().flat_map(|class| model_launches(target, class));
    let code = |source: &Source| &compiled.iter().find(|(compiled, _)| compiled == source).unwrap().1;
    let spilling: Vec<_> = launches.filter(|(_, launch)| spills(code(&launch.source))).map(|(line, _)| line).collect();
    assert!(spilling.is_empty(), "these spill on {name}:\n{}", spilling.join("\n"));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel_for_sm_80_and_sm_90() {
    // A sample of the table brings in more types and shapes. Hopper takes another kernel for the widest heads.
    let sample = verify::table().into_iter().enumerate();
    let sample = sample.filter(|(index, case)| index % 23 == 0 || case.label.contains("heads of 256"));
    let cases = verify::quick_table().into_iter().chain(sample.map(|(_, case)| case)).collect();
    let toolchain = |capability| Nvrtc::find(13_000).unwrap().toolchain(capability).unwrap();
    compile(toolchain(90), HOPPER, cases, &[AMD_ONLY, &["gemm.cu", FP8_GEMV]].concat());
    compile(
        toolchain(80),
        AMPERE,
        verify::quick_table(),
        &[AMD_ONLY, &["attention_warpgroup.cu", "gemm_warpgroup.cu", FP8_GEMV]].concat(),
    );

    let mut older = case_launches(TURING, verify::quick_table()).into_iter().map(|(launch, _)| launch.source);
    let source = older.find(|source| source.name() == FP8_GEMV).unwrap();
    let compiler = Compiler { toolchain: toolchain(75), cache: DiskCache::standard() };
    compiler.compile_all(vec![&source], |(_, binary)| binary.map(drop)).unwrap();
}

/// `.ci/oldest-nvrtc` runs this with 12.0, whose assembler knows fewer forms of Hopper's instructions.
#[test]
#[ignore = "needs NVRTC"]
fn any_nvrtc_compiles_each_kind_of_kernel_for_hopper() {
    let toolchain = Nvrtc::find(13_000).unwrap().toolchain(90).unwrap();
    let compiler = Compiler { toolchain, cache: DiskCache::standard() };
    // Each type of weight has its own matrix instruction.
    let kind = |source: &Source| {
        let weight = source.definitions().split(' ').find(|it| it.starts_with("WEIGHT=")).map(str::to_owned);
        (source.name(), weight)
    };
    let mut seen = HashSet::new();
    for (launch, _) in case_launches(HOPPER, verify::quick_table()) {
        if seen.insert(kind(&launch.source)) {
            compiler.compile(&launch.source).unwrap();
        }
    }
    assert!(seen.contains(&("gemm_warpgroup.cu", Some("WEIGHT=ternary".into()))));
}

#[test]
#[ignore = "needs HIP"]
fn hiprtc_compiles_every_kernel_for_gfx11() {
    compiles_and_no_models_kernel_spills("gfx1151", GFX1151, NVIDIA_ONLY);
    compiles_and_no_models_kernel_spills("gfx1100", GFX1100, NVIDIA_ONLY);
}

#[test]
#[ignore = "needs HIP"]
fn hiprtc_compiles_every_kernel_for_gfx1201_and_gfx942() {
    compiles_and_no_models_kernel_spills("gfx1201", GFX1201, NVIDIA_ONLY);
    compiles_and_no_models_kernel_spills("gfx942:sramecc+:xnack-", GFX942, NVIDIA_ONLY);
}

/// A wrong choice of instructions would abort this test. HIP 6 knows only the first four.
#[test]
#[ignore = "needs HIP"]
fn hiprtc_compiles_prefill_for_the_relatives_of_those_targets() {
    let mut known = 0;
    for name in ["gfx90a", "gfx1103", "gfx1152", "gfx1200", "gfx950", "gfx1153", "gfx1170", "gfx1250"] {
        let target = amd(processor_number(name).unwrap(), if name.starts_with("gfx9") { 64 } else { 32 }, 20);
        let Ok(toolchain) = Hip::get().unwrap().toolchain(name, target.family) else { continue };
        let compiler = Compiler { toolchain, cache: DiskCache::standard() };
        let mut seen = HashSet::new();
        for (_, launch) in model_launches(target, RowClass::Many) {
            if ["gem", "attention"].iter().any(|it| launch.entry.contains(it)) && seen.insert(launch.entry) {
                compiler.compile(&launch.source).unwrap();
            }
        }
        println!("{name} compiles {seen:?}");
        known += 1;
    }
    assert!(known >= 4);
}

#[test]
#[ignore = "needs HIP"]
fn hiprtc_reports_the_spills_of_a_kernel_that_is_denied_registers() {
    let Toolchain { rtc, options, platform, .. } = Hip::get().unwrap().toolchain("gfx1151", GFX1151.family).unwrap();
    let mut launches = model_launches(GFX1151, RowClass::One).into_iter().map(|(_, launch)| launch);
    let text = launches.find(|launch| launch.entry == "attention_split").unwrap().source.text(platform);
    let starved = text.replace(") attention_split(", ") __attribute__((amdgpu_num_vgpr(24))) attention_split(");
    assert_eq!([text, starved].map(|text| spills(&rtc.compile("k.cu", &text, &options).unwrap())), [false, true]);
}

#[test]
#[ignore = "needs HIP"]
fn hiprtc_is_never_asked_for_a_target_that_it_does_not_know() {
    for name in ["gfx1999", "gfx9fe:xnack-", "gfx803"] {
        let family = amd(processor_number(name).unwrap(), 64, 1).family;
        let refusal = Hip::get().unwrap().toolchain(name, family).err().unwrap().to_string();
        assert!(refusal.contains(name.split(':').next().unwrap()), "{refusal}");
    }
}
