//! WMMA: D = A × B + C, all 16 by 16.
//!
//! A wave is two or four groups of 16 lanes. In every group, lane i holds row i of A and column i of B, packed along
//! k into consecutive registers. In group g, register r of lane j holds row `r * groups + g` of column j of C and D.

use std::mem::MaybeUninit;

use super::float::to_i32;
use super::integer::element;
use super::source::Source;
use super::syntax::Statement;
use super::value::Kind;
use super::{Action, Fault, Shared, action};
use crate::gpu::wave::{Wave, each_lane};
use crate::simd::{Matrix, multiply, widen_all};

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    let add_float = |c: u32, product: f32| (f32::from_bits(c) + product).to_bits();
    let add_integer = |c: u32, product: f32| c.wrapping_add_signed(to_i32(product));
    match name {
        "v_wmma_f32_16x16x16_f16" => wmma::<2>(s, unpack_f16, add_float),
        "v_wmma_f32_16x16x16_bf16" => wmma::<2>(s, unpack_bf16, add_float),
        "v_wmma_i32_16x16x16_iu8" => {
            let signed = s.bits_or("neg_lo", false);
            wmma::<4>(
                s,
                #[inline(always)]
                move |words, index, factor| unpack_i8(words, index, signed[factor]),
                add_integer,
            )
        }
        _ => None,
    }
}

#[inline(always)]
fn unpack_f16(words: &[u32; 16], index: u32, _factor: usize) -> [f32; 16] {
    widen_all(each_lane(|lane| words[lane] >> (16 * index) & 0xffff))
}

#[inline(always)]
fn unpack_bf16(words: &[u32; 16], index: u32, _factor: usize) -> [f32; 16] {
    each_lane(|lane| f32::from_bits(words[lane] >> (16 * index) << 16))
}

/// Bytes are exact in f32, and so are sums of 16 of their products.
#[inline(always)]
fn unpack_i8(words: &[u32; 16], index: u32, signed: bool) -> [f32; 16] {
    each_lane(|lane| element::<8>(words[lane], index, signed) as f32)
}

/// `unpack` takes a group's words, the index of an element in each, and 0 for A or 1 for B.
fn wmma<const PER_WORD: usize>(
    s: &mut Statement,
    unpack: impl Fn(&[u32; 16], u32, usize) -> [f32; 16] + Shared,
    add: impl Fn(u32, f32) -> u32 + Shared,
) -> Option<Action> {
    let destination = s.vgpr()?;
    let factors = [s.vgpr()?, s.vgpr()?];
    let addend = s.operand()?;
    let (addend, stride) = (Source::plain(addend.place, Kind::F32)?, usize::from(addend.vgpr().is_some()));
    action(
        #[inline(always)]
        move |wave| {
            if (0..wave.halves).any(|half| wave.exec(half) != u32::MAX) {
                return Err(String::from("WMMA needs every lane to be active").into());
            }
            // By k, and then by the row of A or the column of B.
            let mut unpacked: [Matrix; 2] = [[[0.0; 16]; 16]; 2];
            for (which, factor) in unpacked.iter_mut().enumerate() {
                for (word, values) in factor.chunks_exact_mut(PER_WORD).enumerate() {
                    let words = replicated(wave, factors[which] + word)?;
                    for (index, values) in values.iter_mut().enumerate() {
                        *values = unpack(words, index as u32, which);
                    }
                }
            }
            let product = multiply(&unpacked[0], &unpacked[1]);
            // Two rows fill one half of a register. C may overlap D, so all of it is read first.
            let place = |pair: usize| if wave.halves == 2 { (pair % 2, pair / 2) } else { (0, pair) };
            let places: [_; 8] = std::array::from_fn(place);
            let mut sums = [[0; 32]; 8];
            for (pair, rows) in product.as_flattened().as_chunks::<32>().0.iter().enumerate() {
                let ((half, register), mut spare) = (places[pair], MaybeUninit::uninit());
                let c = addend.read(wave, half, register * stride, &mut spare);
                sums[pair] = each_lane(|lane| add(c[lane], rows[lane]));
            }
            for ((half, register), sums) in places.iter().zip(&sums) {
                wave.vgprs[*half][destination + register] = *sums;
            }
            Ok(())
        },
    )
}

/// The first group's part of a register. The hardware's result is undefined unless the other groups repeat it.
#[inline(always)]
fn replicated(wave: &Wave, register: usize) -> Result<&[u32; 16], Fault> {
    let groups = |half: usize| wave.vgprs[half][register].as_chunks::<16>().0;
    let first = &groups(0)[0];
    let last_half = groups(wave.halves - 1);
    let mut differences = 0;
    for (lane, word) in first.iter().enumerate() {
        differences |= (word ^ groups(0)[1][lane]) | (word ^ last_half[0][lane]) | (word ^ last_half[1][lane]);
    }
    if differences != 0 {
        return Err(format!("v{register} differs between groups of 16 lanes, and WMMA needs it replicated").into());
    }
    Ok(first)
}
