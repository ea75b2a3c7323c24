//! Each variant of a shader, compiled once.

use std::collections::{HashMap, HashSet};

use ternion_gpu_common::in_parallel;
use ternion_plan::{Error, Result};
use wgpu::{BindGroupLayout, BindGroupLayoutEntry, BindingType, BufferBindingType, ComputePipeline};

use crate::device::Gpu;
use crate::shader::{Shader, View};

#[derive(Clone)]
pub struct Pipeline {
    pub raw: ComputePipeline,
    pub layout: BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(HashMap<Shader, Pipeline>);

impl Pipelines {
    /// Compiles those of `shaders` that are new, on all cores. Returns those that wgpu or the driver refuses.
    pub fn prepare(&mut self, device: &Gpu, shaders: Vec<&Shader>) -> Result<HashMap<Shader, Error>> {
        let new: HashSet<_> = shaders.into_iter().filter(|shader| !self.0.contains_key(shader)).collect();
        let mut refused = HashMap::new();
        let take = |(shader, compiled): (&Shader, Result<Pipeline>)| {
            match compiled {
                Ok(pipeline) => _ = self.0.insert(shader.clone(), pipeline),
                Err(why @ Error::OutOfMemory(_)) => return Err(why),
                Err(why) => _ = refused.insert(shader.clone(), why),
            }
            Ok(())
        };
        in_parallel(new.into_iter().collect(), |shader| Ok((shader, compile(device, shader))), take)?;
        // A lost device refuses everything, which says nothing about the shaders.
        device.check().map(|()| refused)
    }

    pub fn get(&self, shader: &Shader) -> &Pipeline {
        &self.0[shader]
    }
}

fn compile(device: &Gpu, shader: &Shader) -> Result<Pipeline> {
    let label = Some(shader.file);
    let source = wgpu::ShaderSource::Wgsl(shader.text()?.into());
    let entry = |(binding, &(_, view)): (u32, &(&str, View))| BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: BindingType::Buffer {
            // Values share buffers, and one dispatch cannot have a buffer in both ways.
            ty: BufferBindingType::Storage { read_only: view == View::Weights && !shader.pins_loads() },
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
            // The count of workgroups and the first of them come first.
            immediate_size: 4 * (2 + shader.args.len() as u32),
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
