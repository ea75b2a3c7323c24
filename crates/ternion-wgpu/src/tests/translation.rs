//! Every variant that `verify` reaches is valid, fits in a workgroup, and can be said in Metal Shading Language.

use std::collections::{BTreeMap, HashMap, HashSet};

use naga::back::msl;
use naga::valid::{ValidationFlags, Validator};
use ternion_gpu_common::in_parallel;
use ternion_models::ModelConfig;
use ternion_plan::verify::{self, Case};
use ternion_plan::{DType, RowClass, Rows, Value};

use super::barriers::steered_barriers;
use super::selection::model_ops;
use super::{APPLE, INTEL, NVIDIA, RDNA3, VEGA};
use crate::Api;
use crate::device::BINDINGS;
use crate::features::Features;
use crate::select::{Selector, read_all};
use crate::shader::Shader;

fn variants(cases: &[Case], features: Features) -> HashSet<Shader> {
    let choices = cases.iter().flat_map(|case| Selector::choices(features, case.class(), &case.op));
    let bandwidth = read_all(features, Value { id: 0, rows: Rows::One, width: 4, dtype: DType::U32 });
    choices.flat_map(|(launches, _)| launches).chain([bandwidth]).map(|launch| launch.shader).collect()
}

fn translate(shader: &Shader, features: Features) -> Result<(), String> {
    // Vulkan promises 128 bytes of immediates, and the prelude has two words of its own.
    if shader.args.len() > 30 {
        return Err(format!("it has {} arguments", shader.args.len()));
    }
    let threads = shader.settings["THREADS"].as_usize().unwrap();
    if threads > features.most_threads || shader.buffers.len() > BINDINGS as usize {
        return Err(format!("it has {threads} threads and {} buffers", shader.buffers.len()));
    }
    // The prelude refuses a workgroup that is not made of whole subgroups.
    if features.subgroups.is_some_and(|[_, most]| !threads.is_multiple_of(most)) {
        return Err(format!("its {threads} threads leave a subgroup part empty"));
    }
    let text = shader.text().map_err(|why| why.to_string())?;
    let module = naga::front::wgsl::parse_str(&text).map_err(|why| why.emit_to_string(&text))?;
    let info = Validator::new(ValidationFlags::all(), msl::supported_capabilities()).validate(&module);
    let info = info.map_err(|why| why.emit_to_string(&text))?;

    let shared = module.global_variables.iter().filter(|(handle, variable)| {
        variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
    });
    let sizes = Vec::from_iter(shared.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()) as usize));
    if shader.settings.contains_key("SIDE") && sizes.iter().any(|size| !size.is_multiple_of(16)) {
        return Err(format!("workgroup variables of {sizes:?} bytes may misalign its matrices"));
    }
    let bytes: usize = sizes.iter().map(|size| size.next_multiple_of(16)).sum();
    if bytes > features.shared_bytes {
        return Err(format!("it has {bytes} bytes of workgroup memory"));
    }
    if features.api == Api::Metal {
        let steered = steered_barriers(&module);
        if !steered.is_empty() {
            return Err(format!(
                "workgroup memory decides whether {} reaches the barriers of {steered:?}",
                shader.file
            ));
        }
    }
    let options = msl::Options { lang_version: (2, 3), zero_initialize_workgroup_memory: false, ..Default::default() };
    let (_, entries) =
        msl::write_string(&module, &info, &options, &Default::default()).map_err(|why| why.to_string())?;
    entries.entry_point_names[0].as_ref().map(drop).map_err(|why| why.to_string())
}

/// A variant is held to the last of the `devices` that would use it, so the smallest comes last.
fn translate_all(devices: &[Features], variants: impl Fn(Features) -> HashSet<Shader>) -> HashSet<Shader> {
    let of_device = |&features: &Features| variants(features).into_iter().map(move |shader| (shader, features));
    let shaders: HashMap<_, _> = devices.iter().flat_map(of_device).collect();
    let mut faults = BTreeMap::new();
    let note = |(shader, result): (&Shader, Result<(), String>)| {
        faults.extend(result.err().map(|why| (shader.file, format!("{why}\n{:?}", shader.settings))));
        Ok(())
    };
    in_parallel(shaders.iter().collect(), |(shader, &features)| Ok((shader, translate(shader, features))), note)
        .unwrap();
    assert!(faults.is_empty(), "{}", Vec::from_iter(faults.into_values()).join("\n\n"));
    shaders.into_keys().collect()
}

#[test]
fn a_variant_of_each_shader_translates_to_metal() {
    let cases = verify::quick_table();
    let shaders = translate_all(&[RDNA3, NVIDIA, APPLE], |features| variants(&cases, features));
    let used: HashSet<_> = shaders.iter().map(|shader| shader.file).collect();
    let entries = crate::shader::FILES.iter().filter(|(_, text)| text.contains("fn run()"));
    assert_eq!(used, entries.map(|&(name, _)| name).collect());
}

/// The control for Metal's check, since Vulkan's variants keep the branches that save time.
#[test]
fn workgroup_memory_steers_the_barriers_of_two_shaders_on_vulkan() {
    let is_steered =
        |shader: &Shader| !steered_barriers(&naga::front::wgsl::parse_str(&shader.text().unwrap()).unwrap()).is_empty();
    let steered = variants(&verify::quick_table(), NVIDIA).into_iter().filter(is_steered).map(|shader| shader.file);
    assert_eq!(HashSet::from_iter(steered), HashSet::from(["matrix_attention", "sample"]));
}

#[test]
#[ignore = "slow"]
fn every_variant_translates_to_metal() {
    let cases = verify::table();
    let shaders = translate_all(&[RDNA3, NVIDIA, APPLE], |features| variants(&cases, features));
    println!("{} variants were translated to Metal Shading Language", shaders.len());
}

#[test]
#[ignore = "slow"]
fn the_shaders_of_real_models_fit_each_vendors_limits() {
    let of_models = |features| {
        let launches = RowClass::ALL.into_iter().flat_map(|class| {
            let ops = model_ops(features, class, ModelConfig::PRESETS);
            ops.into_iter().flat_map(move |(_, op)| Selector::choices(features, class, &op).next().unwrap().0)
        });
        launches.map(|launch| launch.shader).collect()
    };
    let shaders = translate_all(&[VEGA, RDNA3, INTEL, NVIDIA, APPLE], of_models);
    println!("{} variants of real models fit RADV, ANV, NVIDIA's driver and Metal", shaders.len());
}
