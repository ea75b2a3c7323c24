//! The driver's description of the machine in sysfs: node 0 is the host, and node 1 the GPU.

use std::path::PathBuf;

use crate::process::stop;
use crate::settings::SETTINGS;
use crate::target::Generation;

pub const ROOT: &str = "/sys/devices/virtual/kfd/kfd/topology";
pub const GPU_ID: u32 = 4242;
pub const MEMORY_BYTES: u64 = 8 << 30;

const FIRST_SIMD_ID: u32 = 0x8000_1000;
const AQL_DOORBELLS: u32 = 2 << 12;
/// An MI300 has ECC on its registers, and code is compiled differently for that.
const SRAM_ECC: u32 = 1 << 26;
/// With this, pinned host memory keeps its address on the device.
const SVM_API: u32 = 1 << 27;

/// The contents of a file below the root.
pub fn file(name: &str) -> Option<String> {
    let memory = |heap| format!("heap_type {heap}, size_in_bytes {MEMORY_BYTES}, flags 0, width 256, mem_clk_max 1000");
    let link = |from, to| format!("type 2, node_from {from}, node_to {to}, weight 20, flags 1");
    let lines = match name {
        "/generation_id" => "1".into(),
        "/system_properties" => "platform_oem 0, platform_id 0, platform_rev 0".into(),
        "/nodes/0/gpu_id" => "0".into(),
        "/nodes/0/properties" => {
            "cpu_cores_count 1, simd_count 0, mem_banks_count 1, caches_count 0, io_links_count 1, p2p_links_count 0, \
             cpu_core_id_base 0"
                .into()
        }
        "/nodes/0/mem_banks/0/properties" => memory(0),
        "/nodes/0/io_links/0/properties" => link(0, 1),
        "/nodes/1/gpu_id" => GPU_ID.to_string(),
        "/nodes/1/properties" => gpu_properties(),
        "/nodes/1/caches/0/properties" => {
            format!("processor_id_low {FIRST_SIMD_ID}, level 1, size 32, cache_line_size 128, type 9")
        }
        "/nodes/1/mem_banks/0/properties" => memory(2),
        "/nodes/1/io_links/0/properties" => link(1, 0),
        _ => return None,
    };
    Some(lines.replace(", ", "\n") + "\n")
}

fn gpu_properties() -> String {
    let generation = SETTINGS.target.generation;
    let simds_per_unit = generation.simds_per_compute_unit();
    let simds = SETTINGS.compute_units * simds_per_unit;
    let units_per_array = SETTINGS.compute_units / 2;
    let waves = generation.most_waves_per_simd();
    let lanes = generation.wave_size();
    let version = SETTINGS.target.version;
    let capability = AQL_DOORBELLS | SVM_API | if generation == Generation::Gfx9 { SRAM_ECC } else { 0 };
    format!(
        "cpu_cores_count 0, simd_count {simds}, mem_banks_count 1, caches_count 1, io_links_count 1, \
         p2p_links_count 0, simd_id_base {FIRST_SIMD_ID}, max_waves_per_simd {waves}, lds_size_in_kb 64, \
         wave_front_size {lanes}, array_count 2, simd_arrays_per_engine 2, cu_per_simd_array {units_per_array}, \
         simd_per_cu {simds_per_unit}, max_slots_scratch_cu 32, gfx_target_version {version}, vendor_id 4098, \
         device_id 5510, location_id 256, drm_render_minor 128, num_sdma_engines 1, num_sdma_queues_per_engine 2, \
         num_cp_queues 8, max_engine_clk_fcompute 2900, fw_version 500, capability {capability}, sdma_fw_version 20, \
         num_xcc 1"
    )
}

/// A folder with an empty one for each node, which ROCr lists in order to count them. All runs share it.
pub fn node_folder() -> PathBuf {
    // SAFETY: `getuid` has no preconditions.
    let folder = std::env::temp_dir().join(format!("ternion-emulator-nodes-{}", unsafe { libc::getuid() }));
    for node in ["0", "1"] {
        std::fs::create_dir_all(folder.join(node))
            .unwrap_or_else(|error| stop(format!("cannot create {}: {error}", folder.display())));
    }
    folder
}
