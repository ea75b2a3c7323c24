//! What an adapter offers the shaders. Each feature is optional, and has a plain path beside it.

use std::ops::BitOr;

use ternion_gpu_common::setting;
use ternion_plan::{Error, Result};
use wgpu::{Adapter, CooperativeScalarType, DeviceType};

use crate::Api;
use crate::watchdog::Speed;

/// Lists features to do without, separated by commas, or says `all`.
const WITHOUT_VARIABLE: &str = "TERNION_WGPU_WITHOUT";
/// Lowers the most bytes in one binding.
const BINDING_VARIABLE: &str = "TERNION_WGPU_BINDING_BYTES";

/// No shader has a larger workgroup, unless [`Features::most_threads`] allows it.
pub const THREADS: usize = 256;
/// No shader has more workgroup memory, unless [`Features::shared_bytes`] allows it.
pub const SHARED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Features {
    pub api: Api,
    /// The least size of a subgroup and the most, if shaders may use them.
    pub subgroups: Option<[usize; 2]>,
    /// Whether there is `f16`.
    pub half: bool,
    /// Whether there is `u16`.
    pub short: bool,
    /// Whether dot products of packed bytes are faster than those of floats.
    pub packed_dot: bool,
    /// The side of the cooperative matrices that multiply `f16` into `f32`.
    pub matrix_side: Option<usize>,
    /// In a workgroup.
    pub most_threads: usize,
    /// Likewise.
    pub shared_bytes: usize,
    /// About how many workgroups keep the device busy. wgpu does not count its cores, so this goes by its type.
    pub enough_groups: usize,
    /// That of the slowest device of its type.
    pub speed: Speed,
    /// The most bytes in one binding.
    pub binding_bytes: u64,
}

impl Features {
    /// Those of `adapter`, less what the environment takes away.
    pub fn of(api: Api, adapter: &Adapter) -> Result<Self> {
        let info = adapter.get_info();
        let limits = adapter.limits();
        let has = |feature| adapter.features().contains(feature);
        let sizes = [info.subgroup_min_size, info.subgroup_max_size].map(|size| size as usize);
        let matrices = adapter.cooperative_matrix_properties();
        let has_side = |side: &usize| {
            matrices.iter().any(|it| {
                [it.m_size, it.n_size, it.k_size] == [*side as u32; 3]
                    && (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let most_threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let mut features = Self {
            api,
            subgroups: (has(wgpu::Features::SUBGROUP) && 4 <= sizes[0] && sizes[1] <= 128).then_some(sizes),
            half: has(wgpu::Features::SHADER_F16),
            short: has(wgpu::Features::SHADER_I16),
            // Apple's GPUs have no such instruction.
            packed_dot: api == Api::Vulkan,
            matrix_side: [16, 8]
                .into_iter()
                .find(has_side)
                .filter(|_| has(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX)),
            most_threads: 1 << most_threads.min(1024).ilog2(),
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            enough_groups: match info.device_type {
                DeviceType::Cpu => 4,
                DeviceType::IntegratedGpu => 192,
                DeviceType::DiscreteGpu | DeviceType::VirtualGpu | DeviceType::Other => 512,
            },
            speed: if info.device_type == DeviceType::DiscreteGpu { Speed::DISCRETE } else { Speed::INTEGRATED },
            binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31),
        };
        if let Some(names) = setting(WITHOUT_VARIABLE) {
            names.to_string_lossy().split(',').try_for_each(|name| features.remove(name.trim()))?;
        }
        if let Some(bytes) = setting(BINDING_VARIABLE) {
            let bytes = bytes.to_string_lossy().parse::<u64>().ok().filter(|&bytes| bytes >= 1 << 16);
            let invalid = || Error::Invalid(format!("{BINDING_VARIABLE} must be a number of bytes, at least 65536"));
            features.binding_bytes = features.binding_bytes.min(bytes.ok_or_else(invalid)?);
        }
        features.binding_bytes -= features.binding_bytes % ternion_plan::ALIGNMENT;
        let suits = |side: &usize| features.subgroups.is_some_and(|[_, most]| (*side..=64).contains(&most));
        features.matrix_side = features.matrix_side.filter(|side| features.half && suits(side));
        Ok(features)
    }

    fn remove(&mut self, name: &str) -> Result<()> {
        match name {
            "subgroups" => self.subgroups = None,
            "f16" => (self.half, self.short) = (false, false),
            "dot" => self.packed_dot = false,
            "matrices" => self.matrix_side = None,
            "all" => *self = self.plain(),
            _ => {
                let known = "subgroups, f16, dot, matrices or all";
                return Err(Error::Invalid(format!("{WITHOUT_VARIABLE}: `{name}` is not one of {known}")));
            }
        }
        Ok(())
    }

    /// With nothing that is optional.
    pub fn plain(self) -> Self {
        let most_threads = THREADS;
        let packed_dot = false;
        Self { subgroups: None, half: false, short: false, packed_dot, matrix_side: None, most_threads, ..self }
    }

    /// Enough for `count` subgroups, however large they turn out to be. Small ones get help with staging.
    pub fn threads_for_subgroups(self, count: usize) -> usize {
        count * self.subgroups.map_or(1, |[_, most]| most).max(32)
    }

    /// The threads for a row that one workgroup must take alone. Small subgroups need more memory to reduce in.
    pub fn wide_threads(self) -> usize {
        self.most_threads.min(THREADS * self.subgroups.map_or(1, |[least, _]| least))
    }

    /// What wgpu must be asked for.
    pub fn required(self) -> wgpu::Features {
        let wanted = [
            (true, wgpu::Features::IMMEDIATES),
            (self.subgroups.is_some(), wgpu::Features::SUBGROUP),
            (self.half, wgpu::Features::SHADER_F16),
            (self.short, wgpu::Features::SHADER_I16),
            (self.matrix_side.is_some(), wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
        ];
        wanted
            .into_iter()
            .filter_map(|(wanted, feature)| wanted.then_some(feature))
            .fold(wgpu::Features::empty(), BitOr::bitor)
    }

    /// For a bug report.
    pub fn describe(self) -> String {
        let parts = [
            self.subgroups.map(|[least, most]| format!("subgroups of {least} to {most}")),
            self.half.then(|| "f16".into()),
            self.short.then(|| "u16".into()),
            self.packed_dot.then(|| "packed dot products".into()),
            self.matrix_side.map(|side| format!("{side}x{side} matrices")),
            Some(format!("bindings of {} KiB", self.binding_bytes >> 10)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}
