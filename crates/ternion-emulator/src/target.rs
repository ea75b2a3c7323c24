//! The GPUs that can be emulated.

/// An instruction set. gfx11's names are the interpreter's own, and the others are translated to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    /// CDNA 3, whose waves always have 64 lanes.
    Gfx9,
    /// RDNA 3 and 3.5.
    Gfx11,
    /// RDNA 4.
    Gfx12,
}

pub struct Target {
    pub name: &'static str,
    /// Major, minor and stepping, with two decimal digits each.
    pub version: u32,
    pub generation: Generation,
    pub is_apu: bool,
}

pub const TARGETS: [Target; 4] = [
    Target { name: "gfx1151", version: 11_05_01, generation: Generation::Gfx11, is_apu: true },
    Target { name: "gfx1100", version: 11_00_00, generation: Generation::Gfx11, is_apu: false },
    Target { name: "gfx1201", version: 12_00_01, generation: Generation::Gfx12, is_apu: false },
    Target { name: "gfx942", version: 9_04_02, generation: Generation::Gfx9, is_apu: false },
];

impl Generation {
    /// The lanes of a wave, unless a kernel is compiled for others.
    pub fn wave_size(self) -> u32 {
        if self == Self::Gfx9 { 64 } else { 32 }
    }

    pub fn simds_per_compute_unit(self) -> u32 {
        if self == Self::Gfx9 { 4 } else { 2 }
    }

    pub fn most_waves_per_simd(self) -> u32 {
        if self == Self::Gfx9 { 8 } else { 16 }
    }
}
