//! Each variant of a shader, compiled once.

use std::collections::{HashMap, HashSet};

use ternion_gpu_common::in_parallel;
use ternion_plan::Result;
use wgpu::{BindGroupLayout, BindGroupLayoutEntry, BindingType, BufferBindingType, ComputePipeline};

use crate::device::Device;
use crate::shader::{Shader, View};

#[derive(Clone)]
pub struct Pipeline {
    pub raw: ComputePipeline,
    pub layout: BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(HashMap<Shader, Pipeline>);

impl Pipelines {
    /// Compiles those of `shaders` that are new, on all cores.
    pub fn prepare<'a>(&mut self, device: &Device, shaders: impl Iterator<Item = &'a Shader>) -> Result<()> {
        let new: HashSet<_> = shaders.filter(|shader| !self.0.contains_key(shader)).collect();
        in_parallel(
            new.into_iter().collect(),
            |shader| Ok((shader, compile(device, shader)?)),
            |(shader, pipeline)| {
                self.0.insert(shader.clone(), pipeline);
                Ok(())
            },
        )
    }

    pub fn get(&self, shader: &Shader) -> &Pipeline {
        &self.0[shader]
    }
}

fn compile(device: &Device, shader: &Shader) -> Result<Pipeline> {
    let (label, source) = (Some(shader.file), wgpu::ShaderSource::Wgsl(shader.text()?.into()));
    let entry = |(binding, &(_, view)): (u32, &(&str, View))| BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: BindingType::Buffer {
            // Values share buffers, and one dispatch cannot have a buffer in both ways.
            ty: BufferBindingType::Storage { read_only: view == View::Weights },
            has_dynamic_offset: false,
            min_binding_size: wgpu::BufferSize::new(16),
        },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(&shader.buffers).map(entry).collect();
    device.scoped(|device| {
        // SAFETY: the shaders keep their own indices in bounds and their loops finite, which `verify` tests with
        // guards around every value.
        let module = unsafe {
            let descriptor = wgpu::ShaderModuleDescriptor { label, source };
            device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let whole_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            // The count of workgroups comes first.
            immediate_size: 4 * (1 + shader.args.len() as u32),
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&whole_layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { raw, layout }
    })
}
