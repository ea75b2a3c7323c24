//! The addresses of vector memory instructions, and the check that every active lane's is in bounds.

use super::Fault;
use super::syntax::{Operand, Place, Statement};
use crate::gpu::memory::{APERTURE_BYTES, LDS_APERTURE, SCRATCH_APERTURE};
use crate::gpu::wave::{Wave, each_lane, lanes_of};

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
    vector: Option<usize>,
    scalar: Option<usize>,
    offset: i64,
}

/// Where in the host's memory each lane's access goes.
pub type Pointers = [u64; 32];

impl Address {
    /// The vector part comes before any data operands, and the scalar part after them.
    pub fn take(s: &mut Statement, space: Space, vector: Operand) -> Option<Self> {
        let register = |operand: Operand, number: Option<usize>| {
            (number.is_some() || operand.place == Place::Nothing).then_some(number)
        };
        let scalar = if matches!(space, Space::Global | Space::Scratch) { s.operand()? } else { Place::Nothing.into() };
        for cache_policy in ["glc", "slc", "dlc"] {
            s.flag(cache_policy);
        }
        let (vector, scalar) = (register(vector, vector.vgpr())?, register(scalar, scalar.sgpr())?);
        Some(Self { space, vector, scalar, offset: s.number_or("offset", 0)? })
    }

    pub fn moved_by(self, bytes: i64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// For a half with an active lane. Every pointer is valid for `bytes`: inactive lanes get an active lane's.
    #[inline(always)]
    pub fn resolve(&self, wave: &mut Wave, half: usize, bytes: u64) -> Result<Pointers, Fault> {
        let exec = wave.exec(half);
        let mut addresses = self.addresses(wave, half);
        let first = addresses[exec.trailing_zeros() as usize % 32];
        if exec != u32::MAX {
            addresses = each_lane(|lane| if exec >> lane & 1 == 1 { addresses[lane] } else { first });
        }
        // Nearly always, one range holds them all.
        let (range, base) = match self.space {
            Space::Lds => (0..wave.lds_bytes, wave.lds.as_mut_ptr() as u64),
            Space::Global | Space::Flat if first < LDS_APERTURE => (wave.memory.find(first, bytes).unwrap_or(0..0), 0),
            Space::Global | Space::Flat | Space::Scratch => (0..0, 0),
        };
        // An address is in range if neither its distance from the start nor that from the last place is negative.
        let last = range.end.wrapping_sub(bytes);
        let signs = addresses.iter().fold(0, |signs, at| signs | at.wrapping_sub(range.start) | last.wrapping_sub(*at));
        if (signs | last) >> 63 == 0 {
            return Ok(each_lane(|lane| base + addresses[lane]));
        }
        self.resolve_each(wave, half, &addresses, bytes)
    }

    #[inline(always)]
    fn addresses(&self, wave: &Wave, half: usize) -> [u64; 32] {
        let word = |index| self.vector.map_or(&[0; 32], |register| &wave.vgprs[half][register + index]);
        let low = word(0);
        if matches!(self.space, Space::Lds | Space::Scratch) {
            let base = self.scalar.map_or(0, |register| wave.sgprs[register]).wrapping_add(self.offset as u32);
            return each_lane(|lane| base.wrapping_add(low[lane]).into());
        }
        let (base, high) = self.scalar.map_or_else(|| (0, word(1)), |register| (wave.pair(register), &[0; 32]));
        let base = base.wrapping_add_signed(self.offset);
        each_lane(|lane| base.wrapping_add(u64::from(low[lane]) | u64::from(high[lane]) << 32))
    }

    #[inline(never)]
    fn resolve_each(&self, wave: &mut Wave, half: usize, addresses: &[u64; 32], bytes: u64) -> Result<Pointers, Fault> {
        let mut pointers = None;
        for lane in lanes_of(wave.exec(half)) {
            let number = 32 * half + lane;
            let pointer = locate(wave, self.space, number, addresses[lane], bytes)
                .map_err(|miss| format!("in lane {number}, {miss}"))?;
            pointers.get_or_insert([pointer; 32])[lane] = pointer;
        }
        Ok(pointers.expect("a lane is active"))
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
        Space::Global | Space::Flat => wave.memory.find(address, bytes).map(|_| address),
        Space::Lds => within("LDS", wave.lds.as_mut_ptr(), wave.lds_bytes),
        Space::Scratch => {
            let words = wave.scratch.len() / (32 * wave.halves);
            within("scratch", wave.scratch.as_mut_ptr().wrapping_add(lane * words), 4 * words as u64)
        }
    }
}
