//! Atomic operations on global memory and LDS. Workgroups run on several threads, so they are the host's atomics.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Action;
use super::address::{Address, Space};
use super::float::{max, min};
use super::load_store::for_active_halves;
use super::syntax::Statement;
use super::value::Value;
use crate::gpu::lds::Access;
use crate::gpu::wave::lanes_of;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    let (space, operation) = Space::of(name)?;
    let (operation, returns) = match space {
        Space::Lds => (operation.replace("_rtn", ""), operation.contains("_rtn")),
        Space::Global | Space::Flat => (operation.strip_prefix("atomic_")?.into(), s.flag("glc")),
        Space::Scratch => return None,
    };
    let form = Form { space, returns, compares: operation.starts_with("cmp") };
    match operation.as_str() {
        "swap_b32" | "storexchg_b32" => form.atomic(s, |_, new: u32, _| new),
        "swap_b64" | "storexchg_b64" => form.atomic(s, |_, new: u64, _| new),
        "cmpswap_b32" | "cmpstore_b32" => form.atomic(s, |old: u32, new, wanted| if old == wanted { new } else { old }),
        "cmpswap_b64" | "cmpstore_b64" => form.atomic(s, |old: u64, new, wanted| if old == wanted { new } else { old }),
        "add_u32" => form.atomic(s, |old: u32, value, _| old.wrapping_add(value)),
        "add_u64" => form.atomic(s, |old: u64, value, _| old.wrapping_add(value)),
        "sub_u32" => form.atomic(s, |old: u32, value, _| old.wrapping_sub(value)),
        "sub_u64" => form.atomic(s, |old: u64, value, _| old.wrapping_sub(value)),
        "min_u32" => form.atomic(s, |old: u32, value, _| old.min(value)),
        "min_i32" => form.atomic(s, |old: i32, value, _| old.min(value)),
        "min_u64" => form.atomic(s, |old: u64, value, _| old.min(value)),
        "min_i64" => form.atomic(s, |old: i64, value, _| old.min(value)),
        "max_u32" => form.atomic(s, |old: u32, value, _| old.max(value)),
        "max_i32" => form.atomic(s, |old: i32, value, _| old.max(value)),
        "max_u64" => form.atomic(s, |old: u64, value, _| old.max(value)),
        "max_i64" => form.atomic(s, |old: i64, value, _| old.max(value)),
        "and_b32" => form.atomic(s, |old: u32, value, _| old & value),
        "and_b64" => form.atomic(s, |old: u64, value, _| old & value),
        "or_b32" => form.atomic(s, |old: u32, value, _| old | value),
        "or_b64" => form.atomic(s, |old: u64, value, _| old | value),
        "xor_b32" => form.atomic(s, |old: u32, value, _| old ^ value),
        "xor_b64" => form.atomic(s, |old: u64, value, _| old ^ value),
        "inc_u32" => form.atomic(s, |old: u32, limit, _| if old >= limit { 0 } else { old + 1 }),
        "dec_u32" => form.atomic(s, |old: u32, limit, _| if old == 0 || old > limit { limit } else { old - 1 }),
        "add_f32" => form.atomic(s, |old: f32, value, _| old + value),
        "min_f32" => form.atomic(s, |old, value, _| min(old, value)),
        "max_f32" => form.atomic(s, |old, value, _| max(old, value)),
        _ => None,
    }
}

struct Form {
    space: Space,
    /// Whether the old value goes to a register.
    returns: bool,
    compares: bool,
}

impl Form {
    /// `update` takes the old value, the operand, and the value to compare with.
    fn atomic<T: Value>(self, s: &mut Statement, update: fn(T, T, T) -> T) -> Option<Action> {
        let words = if T::KIND.is_wide() { 2 } else { 1 };
        let destination = if self.returns { Some(s.vgpr()?) } else { None };
        let vector = s.operand()?;
        let operand = s.vgpr()?;
        let compared = match self.compares {
            true if self.space == Space::Lds => s.vgpr()?,
            true => operand + words,
            false => operand,
        };
        let address = Address::take(s, self.space, Access::Atomic, vector)?;
        for_active_halves(move |wave, half| {
            let pointers = &mut [0; 32];
            address.resolve(wave, half, 4 * words as u64, pointers)?;
            for lane in lanes_of(wave.exec(half)) {
                let registers = &mut wave.vgprs[half];
                let pointer = pointers[lane];
                if pointer % (4 * words as u64) != 0 {
                    return Err(format!("in lane {}, the address is not aligned", 32 * half + lane).into());
                }
                let [operand, compared] = [operand, compared].map(|first| {
                    T::from_register(
                        u64::from(registers[first][lane]) | u64::from(registers[first + words - 1][lane]) << 32,
                    )
                });
                // SAFETY: the pointer is valid and aligned for that many words.
                let old = unsafe {
                    apply(pointer, words, |old| update(T::from_register(old), operand, compared).to_register())
                };
                if let Some(destination) = destination {
                    (0..words).for_each(|word| registers[destination + word][lane] = (old >> (32 * word)) as u32);
                }
            }
            Ok(())
        })
    }
}

/// Updates one or two words, and returns what they were.
///
/// # Safety
/// The pointer is valid and aligned for them.
unsafe fn apply(pointer: u64, words: usize, update: impl Fn(u64) -> u64) -> u64 {
    // SAFETY: the caller's promise.
    let old = unsafe {
        if words == 2 {
            AtomicU64::from_ptr(pointer as *mut u64).fetch_update(SeqCst, SeqCst, |old| Some(update(old))).ok()
        } else {
            let word = AtomicU32::from_ptr(pointer as *mut u32);
            word.fetch_update(SeqCst, SeqCst, |old| Some(update(old.into()) as u32)).ok().map(u64::from)
        }
    };
    old.expect("the update never declines")
}
