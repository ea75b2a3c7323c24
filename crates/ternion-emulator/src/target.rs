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

    /// The waves that a SIMD holds at once, on average, of workgroups that each have `waves` and `lds_bytes`. Four SIMDs
    /// share an LDS. The sizes are those of [`TARGETS`]: some smaller RDNA GPUs have a third fewer registers.
    pub fn resident_waves(self, lanes: u32, registers: u32, waves: u32, lds_bytes: u32) -> f64 {
        let (file, granule, all_lds) = match self {
            Self::Gfx9 => (512, 8, 64 << 10),
            Self::Gfx11 | Self::Gfx12 => (1536 * 32 / lanes, 24 * 32 / lanes, 128 << 10),
        };
        let by_registers = (file / registers.next_multiple_of(granule)).min(self.most_waves_per_simd());
        let workgroups = (4 * by_registers / waves).min(all_lds / lds_bytes.max(1));
        f64::from(workgroups * waves) / 4.0
    }
}

#[test]
fn registers_or_lds_limit_the_resident_waves() {
    let rdna = |registers, lds_bytes| Generation::Gfx11.resident_waves(32, registers, 4, lds_bytes);
    assert_eq!([rdna(96, 0), rdna(104, 0), rdna(256, 0), rdna(24, 40 << 10)], [16.0, 12.0, 5.0, 3.0]);
    assert_eq!([64, 128, 136].map(|registers| Generation::Gfx9.resident_waves(64, registers, 4, 0)), [8.0, 4.0, 3.0]);
}
