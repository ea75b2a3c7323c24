//! Vector loads and stores. A race between workgroups is a race between host threads, and is the kernel's own.

use super::address::{Address, Pointers, Space};
use super::syntax::Statement;
use super::{Action, Shared, action};
use crate::gpu::lds::Access;
use crate::gpu::wave::{Wave, each_lane, lanes_of};
use crate::simd::load_quads;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    let (space, operation) = Space::of(name)?;
    // The 16-bit forms keep the register's other half.
    let low = |old: u32, half: u16| old & !0xffff | u32::from(half);
    let high = |old: u32, half: u16| old & 0xffff | u32::from(half) << 16;
    match operation {
        "load_u8" => load_part(s, space, |_, byte: u8| byte.into()),
        "load_i8" => load_part(s, space, |_, byte: i8| byte as u32),
        "load_u16" => load_part(s, space, |_, half: u16| half.into()),
        "load_i16" => load_part(s, space, |_, half: i16| half as u32),
        "load_d16_u8" | "load_u8_d16" => load_part(s, space, move |old, byte: u8| low(old, byte.into())),
        "load_d16_i8" | "load_i8_d16" => load_part(s, space, move |old, byte: i8| low(old, byte as u16)),
        "load_d16_b16" | "load_u16_d16" => load_part(s, space, low),
        "load_d16_hi_u8" | "load_u8_d16_hi" => load_part(s, space, move |old, byte: u8| high(old, byte.into())),
        "load_d16_hi_i8" | "load_i8_d16_hi" => load_part(s, space, move |old, byte: i8| high(old, byte as u16)),
        "load_d16_hi_b16" | "load_u16_d16_hi" => load_part(s, space, high),
        "load_b32" => load::<1>(s, space),
        "load_b64" => load::<2>(s, space),
        "load_b96" => load::<3>(s, space),
        "load_b128" => load::<4>(s, space),
        "load_2addr_b32" => load_two::<1>(s, 4),
        "load_2addr_b64" => load_two::<2>(s, 8),
        "load_2addr_stride64_b32" => load_two::<1>(s, 4 * 64),
        "load_2addr_stride64_b64" => load_two::<2>(s, 8 * 64),
        "store_b8" => store(s, space, |[word]| word as u8),
        "store_b16" => store(s, space, |[word]| word as u16),
        "store_d16_hi_b8" | "store_b8_d16_hi" => store(s, space, |[word]| (word >> 16) as u8),
        "store_d16_hi_b16" | "store_b16_d16_hi" => store(s, space, |[word]| (word >> 16) as u16),
        "store_b32" => store(s, space, |words: [u32; 1]| words),
        "store_b64" => store(s, space, |words: [u32; 2]| words),
        "store_b96" => store(s, space, |words: [u32; 3]| words),
        "store_b128" => store(s, space, |words: [u32; 4]| words),
        "store_2addr_b32" => store_two::<1>(s, 4),
        "store_2addr_b64" => store_two::<2>(s, 8),
        "store_2addr_stride64_b32" => store_two::<1>(s, 4 * 64),
        "store_2addr_stride64_b64" => store_two::<2>(s, 8 * 64),
        _ => None,
    }
}

/// An action that runs `body` for each half with an active lane.
pub fn for_active_halves(body: impl Fn(&mut Wave, usize) -> Result<(), super::Fault> + Shared) -> Option<Action> {
    action(
        #[inline(always)]
        move |wave| {
            for half in 0..wave.halves {
                if wave.exec(half) != 0 {
                    body(wave, half)?;
                }
            }
            Ok(())
        },
    )
}

fn load_operands(s: &mut Statement, space: Space) -> Option<(usize, Address)> {
    let destination = s.vgpr()?;
    let vector = s.operand()?;
    Some((destination, Address::take(s, space, Access::Read, vector)?))
}

/// `merge` takes what the register held and what was loaded.
fn load_part<T>(s: &mut Statement, space: Space, merge: impl Fn(u32, T) -> u32 + Shared) -> Option<Action> {
    let (destination, address) = load_operands(s, space)?;
    for_active_halves(
        #[inline(always)]
        move |wave, half| {
            let pointers = &mut [0; 32];
            address.resolve(wave, half, size_of::<T>() as u64, pointers)?;
            let old = &wave.vgprs[half][destination];
            // SAFETY: the pointers are valid for a `T`, which is an integer.
            let values = each_lane(|lane| merge(old[lane], unsafe { (pointers[lane] as *const T).read_unaligned() }));
            wave.write(half, destination, &values);
            Ok(())
        },
    )
}

/// # Safety
/// Every pointer is valid for `WORDS` words.
#[inline(always)]
unsafe fn read_words<const WORDS: usize>(wave: &mut Wave, half: usize, destination: usize, pointers: &Pointers) {
    if WORDS == 4 {
        // SAFETY: the caller's promise.
        for (word, values) in unsafe { load_quads(pointers) }.iter().enumerate() {
            wave.write(half, destination + word, values);
        }
        return;
    }
    for word in 0..WORDS {
        // SAFETY: the caller's promise.
        let values = each_lane(|lane| unsafe { (pointers[lane] as *const u32).add(word).read_unaligned() });
        wave.write(half, destination + word, &values);
    }
}

fn load<const WORDS: usize>(s: &mut Statement, space: Space) -> Option<Action> {
    let (destination, address) = load_operands(s, space)?;
    for_active_halves(
        #[inline(always)]
        move |wave, half| {
            let pointers = &mut [0; 32];
            address.resolve(wave, half, 4 * WORDS as u64, pointers)?;
            // SAFETY: they were resolved for that size.
            unsafe { read_words::<WORDS>(wave, half, destination, pointers) };
            Ok(())
        },
    )
}

/// The two addresses of an LDS instruction whose offsets count in `unit` bytes.
fn two_addresses(s: &mut Statement, base: Address, unit: i64) -> Option<[Address; 2]> {
    let offsets = [s.number_or("offset0", 0)?, s.number_or("offset1", 0)?];
    Some(offsets.map(|offset| base.moved_by(offset * unit)))
}

fn load_two<const WORDS: usize>(s: &mut Statement, unit: i64) -> Option<Action> {
    let (destination, base) = load_operands(s, Space::Lds)?;
    let [first, second] = two_addresses(s, base, unit)?;
    for_active_halves(
        #[inline(always)]
        move |wave, half| {
            // Both come first, since the address may be among the destinations.
            let pointers = &mut [[0; 32]; 2];
            first.resolve(wave, half, 4 * WORDS as u64, &mut pointers[0])?;
            second.resolve(wave, half, 4 * WORDS as u64, &mut pointers[1])?;
            // SAFETY: they were resolved for that size.
            unsafe {
                read_words::<WORDS>(wave, half, destination, &pointers[0]);
                read_words::<WORDS>(wave, half, destination + WORDS, &pointers[1]);
            }
            Ok(())
        },
    )
}

/// `part` takes a lane's registers to what is stored.
fn store_at<const WORDS: usize, T>(
    address: Address,
    source: usize,
    part: impl Fn([u32; WORDS]) -> T + Shared,
) -> Option<Action> {
    for_active_halves(
        #[inline(always)]
        move |wave, half| {
            let pointers = &mut [0; 32];
            address.resolve(wave, half, size_of::<T>() as u64, pointers)?;
            let registers = &wave.vgprs[half][source..][..WORDS];
            for lane in lanes_of(wave.exec(half)) {
                let value = part(std::array::from_fn(|word| registers[word][lane]));
                // SAFETY: the pointers are valid for a `T`.
                unsafe { (pointers[lane] as *mut T).write_unaligned(value) };
            }
            Ok(())
        },
    )
}

fn store<const WORDS: usize, T>(
    s: &mut Statement,
    space: Space,
    part: impl Fn([u32; WORDS]) -> T + Shared,
) -> Option<Action> {
    let vector = s.operand()?;
    let source = s.vgpr()?;
    store_at(Address::take(s, space, Access::Write, vector)?, source, part)
}

fn store_two<const WORDS: usize>(s: &mut Statement, unit: i64) -> Option<Action> {
    let vector = s.operand()?;
    let sources = [s.vgpr()?, s.vgpr()?];
    let base = Address::take(s, Space::Lds, Access::Write, vector)?;
    let addresses = two_addresses(s, base, unit)?;
    let [first, second] = [0, 1].map(|index| store_at(addresses[index], sources[index], |words: [u32; WORDS]| words));
    let first = first?;
    let second = second?;
    action(move |wave| first(wave).and_then(|()| second(wave)))
}
