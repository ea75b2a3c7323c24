//! WMMA: D = A × B + C, all 16 by 16.
//!
//! A wave is two or four groups of 16 lanes. In every group, lane i holds row i of A and column i of B, packed along
//! k into consecutive registers. In group g, register r of lane j holds row `r * groups + g` of column j of C and D.

use std::mem::MaybeUninit;

use super::float::widen;
use super::integer::element;
use super::source::Source;
use super::syntax::Statement;
use super::value::Kind;
use super::{Action, Fault, Shared, action};
use crate::gpu::wave::{Wave, each_lane};

/// By k, and then by the row of A or the column of B. Integers are exact in f32 too, as are sums of 16 products.
type Factor = [[f32; 16]; 16];

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    let add_float = |c: u32, product: f32| (f32::from_bits(c) + product).to_bits();
    let add_integer = |c: u32, product: f32| c.wrapping_add_signed(super::float::to_i32(product));
    match name {
        "v_wmma_f32_16x16x16_f16" => wmma::<2>(s, |word, index, _| widen(word >> (16 * index)), add_float),
        "v_wmma_f32_16x16x16_bf16" => {
            wmma::<2>(s, |word, index, _| f32::from_bits(word >> (16 * index) << 16), add_float)
        }
        "v_wmma_i32_16x16x16_iu8" => {
            let signed = s.bits_or("neg_lo", false);
            wmma::<4>(s, move |word, index, factor| element::<8>(word, index, signed[factor]) as f32, add_integer)
        }
        "v_wmma_i32_16x16x16_iu4" => {
            let signed = s.bits_or("neg_lo", false);
            wmma::<8>(s, move |word, index, factor| element::<4>(word, index, signed[factor]) as f32, add_integer)
        }
        _ => None,
    }
}

/// `unpack` takes a word, the index of an element in it, and 0 for A or 1 for B.
fn wmma<const PER_WORD: usize>(
    s: &mut Statement,
    unpack: impl Fn(u32, u32, usize) -> f32 + Shared,
    add: impl Fn(u32, f32) -> u32 + Shared,
) -> Option<Action> {
    let (destination, factors) = (s.vgpr()?, [s.vgpr()?, s.vgpr()?]);
    let addend = s.operand()?;
    let (addend, stride) = (Source::plain(addend.place, Kind::F32)?, usize::from(addend.vgpr().is_some()));
    action(
        #[inline(always)]
        move |wave| {
            if (0..wave.halves).any(|half| wave.exec(half) != u32::MAX) {
                return Err(String::from("WMMA needs every lane to be active").into());
            }
            let mut unpacked: [Factor; 2] = [[[0.0; 16]; 16]; 2];
            for (which, factor) in unpacked.iter_mut().enumerate() {
                for (word, values) in factor.chunks_exact_mut(PER_WORD).enumerate() {
                    let words = replicated(wave, factors[which] + word)?;
                    for (index, values) in values.iter_mut().enumerate() {
                        for lane in 0..16 {
                            values[lane] = unpack(words[lane], index as u32, which);
                        }
                    }
                }
            }
            let product = multiply(&unpacked[0], &unpacked[1]);
            // C may overlap D, so all of it is read first.
            let mut sums = [[0; 32]; 8];
            for (pair, rows) in product.as_flattened().as_chunks::<32>().0.iter().enumerate() {
                let mut spare = MaybeUninit::uninit();
                let c = addend.read(wave, pair % wave.halves, pair / wave.halves * stride, &mut spare);
                sums[pair] = each_lane(|lane| add(c[lane], rows[lane]));
            }
            for (pair, sums) in sums.into_iter().enumerate() {
                wave.vgprs[pair % wave.halves][destination + pair / wave.halves] = sums;
            }
            Ok(())
        },
    )
}

/// The first group's part of a register. The hardware's result is undefined unless the other groups repeat it.
#[inline(always)]
fn replicated(wave: &Wave, register: usize) -> Result<&[u32; 16], Fault> {
    let first = &wave.vgprs[0][register].as_chunks::<16>().0[0];
    let mut differences = 0;
    for half in &wave.vgprs[..wave.halves] {
        for (lane, word) in half[register].iter().enumerate() {
            differences |= word ^ first[lane % 16];
        }
    }
    if differences != 0 {
        return Err(format!("v{register} differs between groups of 16 lanes, and WMMA needs it replicated").into());
    }
    Ok(first)
}

/// By row, and then by column. Four rows at a time keep enough sums in flight.
#[inline(always)]
fn multiply(a: &Factor, b: &Factor) -> [[f32; 16]; 16] {
    let mut product = [[0.0; 16]; 16];
    for (block, rows) in product.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let mut sums = [[0.0; 16]; 4];
        for k in 0..16 {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (column, sum) in sums.iter_mut().enumerate() {
                    *sum = a[k][4 * block + row].mul_add(b[k][column], *sum);
                }
            }
        }
        *rows = sums;
    }
    product
}
