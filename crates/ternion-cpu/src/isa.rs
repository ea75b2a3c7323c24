//! The instruction sets that the kernels are compiled for.

use std::fmt;
use std::str::FromStr;

use ternion_plan::Error;

use crate::simd::Target;

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// The next, with the int8 and bf16 products of AMX: Sapphire Rapids and later, under Linux.
    Amx,
    /// The next, with products of bf16 pairs: Cooper Lake, Zen 4 and later.
    Avx512Bf16,
    /// AVX-512 (F, BW, DQ and VL) with VNNI: Cascade Lake, Zen 4 and later.
    Avx512Vnni,
    /// The next, with VNNI's dot products: Alder Lake and later laptops and desktops.
    AvxVnni,
    /// AVX2 with FMA and F16C: Haswell, Zen and later.
    Avx2,
    /// The next, with int8 matrix products: Cortex-A510 and A710, Neoverse V1 and N2, Apple M2, and later.
    NeonI8mm,
    /// NEON with dot products: Cortex-A55 and A75, Neoverse, Apple M1, and later.
    NeonDot,
    /// NEON alone, as on the Cortex-A53 and A72.
    Neon,
    /// What every processor of the build's target has, such as SSE2.
    Portable,
}

impl Isa {
    /// Every set, from the fastest.
    pub const ALL: [Self; 9] = [
        Self::Amx,
        Self::Avx512Bf16,
        Self::Avx512Vnni,
        Self::AvxVnni,
        Self::Avx2,
        Self::NeonI8mm,
        Self::NeonDot,
        Self::Neon,
        Self::Portable,
    ];

    /// The name that it is parsed from, and that ends its kernels' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::NeonI8mm => "neon-i8mm",
            Self::NeonDot => "neon-dotprod",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// Whether this processor has it.
    pub fn is_available(self) -> bool {
        Target::detect(self).is_some()
    }

    /// The fastest that this processor has.
    pub(crate) fn best() -> Self {
        Self::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Self::Portable)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("unknown instruction set `{name}`; choose one of {known}"))
        })
    }
}
