//! The addresses of vector memory instructions, and the check that every active lane's is in bounds.

use super::Fault;
use super::syntax::{Operand, Place, Statement};
use crate::gpu::lds::Access;
use crate::gpu::memory::{APERTURE_BYTES, LDS_APERTURE, SCRATCH_APERTURE};
use crate::gpu::wave::{Lanes, Wave, each_lane, lanes_of};
use crate::simd::{bounds, select, sign_mask};

#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Global,
    Lds,
    Scratch,
    /// Any of the others, by aperture.
    Flat,
}

impl Space {
    /// The space that an instruction's name begins with, and the rest of the name.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        let prefixes =
            [("global_", Self::Global), ("ds_", Self::Lds), ("scratch_", Self::Scratch), ("flat_", Self::Flat)];
        prefixes.into_iter().find_map(|(prefix, space)| Some((space, name.strip_prefix(prefix)?)))
    }
}

/// The sum of its parts.
#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    access: Access,
    vector: Option<usize>,
    scalar: Option<usize>,
    offset: i64,
}

/// Where in the host's memory each lane's access goes.
pub type Pointers = [u64; 32];

impl Address {
    /// The vector part comes before any data operands, and the scalar part after them.
    pub fn take(s: &mut Statement, space: Space, access: Access, vector: Operand) -> Option<Self> {
        let register = |operand: Operand, number: Option<usize>| {
            (number.is_some() || operand.place == Place::Nothing).then_some(number)
        };
        let scalar = if matches!(space, Space::Global | Space::Scratch) { s.operand()? } else { Place::Nothing.into() };
        for cache_policy in ["glc", "slc", "dlc"] {
            s.flag(cache_policy);
        }
        let vector = register(vector, vector.vgpr())?;
        let scalar = register(scalar, scalar.sgpr())?;
        Some(Self { space, access, vector, scalar, offset: s.number_or("offset", 0)? })
    }

    pub fn moved_by(self, bytes: i64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// For a half with an active lane. Every pointer is valid for `bytes`: inactive lanes get an active lane's.
    #[inline(always)]
    pub fn resolve(&self, wave: &mut Wave, half: usize, bytes: u64, pointers: &mut Pointers) -> Result<(), Fault> {
        // SAFETY: addresses are resolved only by actions, and there are none without AVX2.
        unsafe { self.resolve_together(wave, half, bytes, pointers) }?;
        if matches!(self.space, Space::Lds | Space::Flat) {
            // SAFETY: likewise.
            unsafe { self.check_for_races(wave, bytes, pointers) }?;
        }
        if let Some(counts) = wave.counts.as_mut().filter(|_| self.access == Access::Read && self.space != Space::Lds) {
            counts.add_load(&wave.memory, *pointers, bytes);
        }
        Ok(())
    }

    #[target_feature(enable = "avx2")]
    #[inline(never)]
    fn check_for_races(&self, wave: &mut Wave, bytes: u64, pointers: &Pointers) -> Result<(), Fault> {
        if wave.barriers_signalled != wave.barriers_passed {
            return Err(String::from("the use of LDS between a barrier's signal and its wait is not modelled").into());
        }
        Ok(match bytes {
            1 => wave.lds.record::<1>(self.access, pointers),
            2 => wave.lds.record::<2>(self.access, pointers),
            4 => wave.lds.record::<4>(self.access, pointers),
            8 => wave.lds.record::<8>(self.access, pointers),
            12 => wave.lds.record::<12>(self.access, pointers),
            16 => wave.lds.record::<16>(self.access, pointers),
            _ => unreachable!("no instruction moves {bytes} bytes for a lane"),
        }?)
    }

    #[target_feature(enable = "avx2,bmi1")]
    #[inline(never)]
    fn resolve_together(&self, wave: &mut Wave, half: usize, bytes: u64, pointers: &mut Pointers) -> Result<(), Fault> {
        let exec = wave.exec(half);
        let first = exec.trailing_zeros() as usize % 32;
        let (base, mut low, high) = self.parts(wave, half);
        let base = base.wrapping_add(u64::from(high[first]) << 32);
        if exec != u32::MAX {
            low = select(exec, &low, &[low[first]; 32]);
        }
        let (least, most) = bounds(&low);
        let differing = exec & sign_mask(&each_lane(|lane| u32::from(high[lane] != high[first]).wrapping_neg()));

        // Nearly always the lanes differ only in their low words, and one range holds them all.
        let start = base.wrapping_add(least.into());
        let span = u64::from(most - least) + bytes;
        let base = match self.space {
            Space::Lds if start + span <= wave.lds.bytes() => wave.lds.start() as u64,
            Space::Global | Space::Flat if differing == 0 && wave.can_reach(start, span) => base,
            Space::Global | Space::Flat | Space::Lds | Space::Scratch => {
                return self.resolve_each(wave, half, bytes, pointers);
            }
        };
        *pointers = each_lane(|lane| base.wrapping_add(low[lane].into()));
        Ok(())
    }

    /// What all lanes have in common, and the low and high words that each adds to it.
    #[inline(always)]
    fn parts<'a>(&self, wave: &'a Wave, half: usize) -> (u64, Lanes, &'a Lanes) {
        let word = |index| self.vector.map_or(&[0; 32], |register| &wave.vgprs[half][register + index]);
        let low = word(0);
        // The sum wraps at 32 bits in LDS and scratch, so there it is done here.
        let (base, added, high) = match (self.space, self.scalar) {
            (Space::Lds | Space::Scratch, None) => (0, self.offset as u32, &[0; 32]),
            (Space::Lds | Space::Scratch, Some(register)) => {
                (0, wave.sgprs[register].wrapping_add(self.offset as u32), &[0; 32])
            }
            (Space::Global | Space::Flat, None) => (self.offset as u64, 0, word(1)),
            (Space::Global | Space::Flat, Some(register)) => {
                (wave.pair(register).wrapping_add_signed(self.offset), 0, &[0; 32])
            }
        };
        (base, each_lane(|lane| low[lane].wrapping_add(added)), high)
    }

    #[inline(never)]
    fn resolve_each(&self, wave: &mut Wave, half: usize, bytes: u64, pointers: &mut Pointers) -> Result<(), Fault> {
        let (base, low, &high) = self.parts(wave, half);
        for (count, lane) in lanes_of(wave.exec(half)).enumerate() {
            let number = 32 * half + lane;
            let address = base.wrapping_add(u64::from(low[lane]) | u64::from(high[lane]) << 32);
            let pointer =
                locate(wave, self.space, number, address, bytes).map_err(|miss| format!("in lane {number}, {miss}"))?;
            if count == 0 {
                pointers.fill(pointer);
            }
            pointers[lane] = pointer;
        }
        Ok(())
    }
}

fn locate(wave: &mut Wave, space: Space, lane: usize, address: u64, bytes: u64) -> Result<u64, String> {
    let within = |name: &str, base: *mut u32, size: u64| match address + bytes <= size {
        true => Ok(base as u64 + address),
        false => Err(format!("{bytes} bytes at {address:#x} are outside the {size} bytes of {name}")),
    };
    let offset = address % APERTURE_BYTES;
    match space {
        Space::Flat if address - offset == LDS_APERTURE => locate(wave, Space::Lds, lane, offset, bytes),
        Space::Flat if address - offset == SCRATCH_APERTURE => locate(wave, Space::Scratch, lane, offset, bytes),
        Space::Global | Space::Flat if wave.can_reach(address, bytes) => Ok(address),
        Space::Global | Space::Flat => Err(wave.memory.describe_miss(address, bytes)),
        Space::Lds => within("LDS", wave.lds.start(), wave.lds.bytes()),
        Space::Scratch => {
            let words = wave.scratch.len() / (32 * wave.halves);
            within("scratch", wave.scratch.as_mut_ptr().wrapping_add(lane * words), 4 * words as u64)
        }
    }
}
