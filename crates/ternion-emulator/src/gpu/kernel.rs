//! A kernel, as its descriptor defines it.

use super::disassembler::disassemble;
use super::memory::MemoryMap;
use super::program::Program;
use super::symbols::{field, kernel_name};
use super::wave::{TTMP7, TTMP9, VGPRS, VectorRegisters};
use crate::target::Generation;

/// ROCr's copy and fill kernels are bare machine code, with no names of their own.
const UNNAMED: &str = "(a copy or fill of ROCr's)";
/// Rounding to nearest even, with denormals kept.
const DEFAULT_FLOAT_MODE: u64 = 0xf0;

/// What a wave finds in its first scalar registers.
#[derive(Clone, Copy)]
pub enum Preloaded {
    PacketAddress,
    ArgumentAddress,
    DispatchId,
    ScratchBytes,
    WorkgroupId(usize),
    /// Along y and z, in 16 bits each.
    PackedWorkgroupIds,
}

pub struct Kernel {
    pub name: String,
    pub entry: u64,
    /// One for wave32, and two for wave64.
    pub halves: usize,
    pub registers: VectorRegisters,
    /// With the first register of each.
    pub preloaded: Vec<(usize, Preloaded)>,
    pub program: Program,
}

impl Kernel {
    pub fn load(memory: &MemoryMap, descriptor: u64, generation: Generation) -> Result<Self, String> {
        let Some(code) = memory.find(descriptor, 64).cloned() else {
            return Err(format!("a kernel's descriptor is missing: {}", memory.describe_miss(descriptor, 64)));
        };
        // SAFETY: the map vouches for the range, and the runtime leaves a code object alone once it is loaded. The
        // driver drops the kernel when that memory is freed.
        let image = unsafe { std::slice::from_raw_parts(code.start as *const u8, (code.end - code.start) as usize) };
        let start = code.start;
        let offset = descriptor - code.start;
        let read = |at, bytes| field(image, offset + at, bytes).expect("the descriptor is in the image");
        let resources3 = read(44, 4);
        let resources1 = read(48, 4);
        let resources2 = read(52, 4);
        let properties = read(56, 2);

        let name = kernel_name(image, offset).unwrap_or(UNNAMED).to_owned();
        let halves = if properties >> 10 & 1 == 1 { 1 } else { 2 };
        let kernel = Self {
            entry: descriptor.wrapping_add(read(16, 8)),
            halves,
            registers: vector_registers(generation, halves, resources1, resources3),
            preloaded: preloaded(generation, properties, resources2),
            program: Program::new(code, generation, move |address| {
                disassemble(&image[(address - start) as usize..], halves)
            }),
            name,
        };
        if resources1 >> 12 & 0xff != DEFAULT_FLOAT_MODE && !kernel.belongs_to_runtime() {
            return Err(format!("kernel {} asks for a rounding or denormal mode that is not modelled", kernel.name));
        }
        Ok(kernel)
    }

    pub fn belongs_to_runtime(&self) -> bool {
        self.name == UNNAMED || self.name.starts_with("__amd_rocclr_")
    }
}

fn vector_registers(generation: Generation, halves: usize, resources1: u64, resources3: u64) -> VectorRegisters {
    let granules = (resources1 as usize & 63) + 1;
    if generation != Generation::Gfx9 {
        return VectorRegisters { plain: (granules * 8 / halves).min(VGPRS), accumulators: 0 };
    }
    // One allocation holds both kinds, and the accumulators start at an offset in it.
    let plain = ((resources3 as usize & 63) + 1) * 4;
    VectorRegisters { plain, accumulators: (granules * 8).saturating_sub(plain).min(VGPRS) }
}

fn preloaded(generation: Generation, properties: u64, resources2: u64) -> Vec<(usize, Preloaded)> {
    // By their bits in the properties, with their sizes. A scratch buffer's descriptor, the queue's address and the
    // flat scratch base are left as poison: code for these targets has no need of them.
    let user_values = [
        (4, None),
        (2, Some(Preloaded::PacketAddress)),
        (2, None),
        (2, Some(Preloaded::ArgumentAddress)),
        (2, Some(Preloaded::DispatchId)),
        (2, None),
        (1, Some(Preloaded::ScratchBytes)),
    ];
    let mut values = Vec::new();
    let mut register = 0;
    for (bit, (size, value)) in user_values.into_iter().enumerate() {
        if properties >> bit & 1 == 1 {
            values.extend(value.map(|value| (register, value)));
            register += size;
        }
    }
    if generation == Generation::Gfx12 {
        values.extend([(TTMP9, Preloaded::WorkgroupId(0)), (TTMP7, Preloaded::PackedWorkgroupIds)]);
        return values;
    }
    let first_system_register = resources2 as usize >> 1 & 31;
    let axes = (0..3).filter(|axis| resources2 >> (7 + axis) & 1 == 1);
    values.extend((first_system_register..).zip(axes.map(Preloaded::WorkgroupId)));
    values
}
