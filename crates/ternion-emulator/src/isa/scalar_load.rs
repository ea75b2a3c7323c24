//! Loads into scalar registers.

use super::syntax::Statement;
use super::uniform::Scalar;
use super::value::Kind;
use super::{Action, Fault, Shared, action};
use crate::gpu::wave::Wave;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    match name.strip_prefix("s_load_")? {
        "u8" => load_part(s, |byte: u8| byte.into()),
        "i8" => load_part(s, |byte: i8| byte as u32),
        "u16" => load_part(s, |half: u16| half.into()),
        "i16" => load_part(s, |half: i16| half as u32),
        loaded => load(s, loaded.strip_prefix('b')?.parse::<usize>().ok()? / 32),
    }
}

/// The sum of its parts.
struct Address {
    base: usize,
    /// A register is unsigned, and a constant is signed.
    index: Scalar,
    offset: i64,
}

impl Address {
    fn take(s: &mut Statement) -> Option<Self> {
        for cache_policy in ["glc", "dlc"] {
            s.flag(cache_policy);
        }
        Some(Self {
            base: s.operand()?.sgpr()?,
            index: Scalar::take(s, Kind::Bits32)?,
            offset: s.number_or("offset", 0)?,
        })
    }

    #[inline(always)]
    fn aligned(&self, wave: &Wave, alignment: u64) -> Result<u64, Fault> {
        let index = match self.index {
            Scalar::Register(register) => i64::from(wave.sgprs[register]),
            Scalar::Constant(bits) => i64::from(bits as i32),
        };
        let address = wave.pair(self.base).wrapping_add_signed(index + self.offset);
        if !address.is_multiple_of(alignment) {
            return Err(
                format!("{address:#x} is not a multiple of {alignment}, and the hardware would round it down").into()
            );
        }
        Ok(address)
    }
}

fn load(s: &mut Statement, words: usize) -> Option<Action> {
    let destination = s.operand()?.sgpr()?;
    let address = Address::take(s)?;
    action(move |wave| {
        let address = address.aligned(wave, 4)?;
        let bytes = 4 * words as u64;
        // The compiler widens a load of 1 or 2 bytes to a word, and one of 3 aligned words to 4.
        let slack = if words == 4 && address % 16 == 0 { 4 } else { 3 };
        if !wave.can_reach(address, bytes - slack) {
            return Err(wave.memory.describe_miss(address, bytes).into());
        }
        for (word, register) in wave.sgprs[destination..][..words].iter_mut().enumerate() {
            // SAFETY: the bytes are in an allocation, but for slack that alignment keeps in the same page.
            *register = unsafe { (address as *const u32).add(word).read_volatile() };
        }
        Ok(())
    })
}

/// gfx12's loads of less than a word.
fn load_part<T>(s: &mut Statement, extend: impl Fn(T) -> u32 + Shared) -> Option<Action> {
    let destination = s.operand()?.sgpr()?;
    let address = Address::take(s)?;
    action(move |wave| {
        let bytes = size_of::<T>() as u64;
        let address = address.aligned(wave, bytes)?;
        if !wave.can_reach(address, bytes) {
            return Err(wave.memory.describe_miss(address, bytes).into());
        }
        // SAFETY: the address is aligned and in an allocation, and `T` is an integer.
        wave.sgprs[destination] = extend(unsafe { (address as *const T).read_volatile() });
        Ok(())
    })
}
