//! RDNA's WMMA and CDNA's MFMA: D = A × B + C. The work is done in tiles of 16 by 16, and in spans of 16 lanes.

use std::mem::MaybeUninit;

use super::float::to_i32;
use super::integer::element;
use super::matrix_layout::Layout;
use super::source::Source;
use super::syntax::Statement;
use super::value::Kind;
use super::{Action, Fault, Shared, action};
use crate::gpu::wave::{Wave, each_lane};
use crate::simd::{multiply, widen_all};
use crate::target::Generation;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_wmma_f32_16x16x16_f16" | "v_mfma_f32_16x16x16_f16" => product::<1, 16, 2>(s, unpack_f16, add_float),
        "v_wmma_f32_16x16x16_bf16" | "v_mfma_f32_16x16x16_bf16" => product::<1, 16, 2>(s, unpack_bf16, add_float),
        "v_mfma_f32_32x32x8_f16" => product::<2, 8, 2>(s, unpack_f16, add_float),
        "v_mfma_f32_32x32x8_bf16" => product::<2, 8, 2>(s, unpack_bf16, add_float),
        "v_mfma_f32_16x16x4_f32" => product::<1, 4, 1>(s, unpack_f32, add_float),
        "v_mfma_f32_32x32x2_f32" => product::<2, 2, 1>(s, unpack_f32, add_float),
        "v_mfma_i32_16x16x32_i8" => product_of_bytes::<1, 32>(s, [true; 4]),
        "v_mfma_i32_32x32x16_i8" => product_of_bytes::<2, 16>(s, [true; 4]),
        "v_wmma_i32_16x16x16_iu8" => {
            let signed = s.bits_or("neg_lo", false);
            product_of_bytes::<1, 16>(s, signed)
        }
        _ => None,
    }
}

#[inline(always)]
fn add_float(c: u32, product: f32) -> u32 {
    (f32::from_bits(c) + product).to_bits()
}

#[inline(always)]
fn unpack_f32(words: &[u32; 16], _index: u32, _factor: usize) -> [f32; 16] {
    each_lane(|lane| f32::from_bits(words[lane]))
}

#[inline(always)]
fn unpack_f16(words: &[u32; 16], index: u32, _factor: usize) -> [f32; 16] {
    widen_all(each_lane(|lane| words[lane] >> (16 * index) & 0xffff))
}

#[inline(always)]
fn unpack_bf16(words: &[u32; 16], index: u32, _factor: usize) -> [f32; 16] {
    each_lane(|lane| f32::from_bits(words[lane] >> (16 * index) << 16))
}

/// Bytes are exact in f32, and so are sums of 32 of their products. `signed` is for A and for B.
fn product_of_bytes<const TILES: usize, const DEPTH: usize>(s: &mut Statement, signed: [bool; 4]) -> Option<Action> {
    product::<TILES, DEPTH, 4>(
        s,
        #[inline(always)]
        move |words, index, factor| each_lane(|lane| element::<8>(words[lane], index, signed[factor]) as f32),
        #[inline(always)]
        |c, product| c.wrapping_add_signed(to_i32(product)),
    )
}

/// Sixteen lanes of one of an operand's registers.
struct Span {
    register: usize,
    /// The span's number in the wave.
    number: usize,
    /// The first k in it, if it is of A or B, or else its row.
    position: usize,
}

/// The spans of each operand, for one width of wave.
struct Spans {
    factor_registers: usize,
    of_factors: Vec<Span>,
    of_sums: Vec<Span>,
}

impl Spans {
    fn new(layout: Layout) -> Self {
        let tiles = layout.size / 16;
        let spans = |registers: usize, groups: usize, position: fn(Layout, usize, usize) -> usize| {
            let all = (0..registers).flat_map(|register| (0..groups * tiles).map(move |number| (register, number)));
            let span =
                |(register, number)| Span { register, number, position: position(layout, register, number / tiles) };
            all.map(span).collect()
        };
        Self {
            factor_registers: layout.factor_registers(),
            of_factors: spans(layout.factor_registers(), layout.distinct_groups(), Layout::first_k),
            of_sums: spans(layout.sum_registers(), layout.groups(), Layout::row),
        }
    }
}

/// D has `TILES` tiles each way. `unpack` takes a span's words, the index of an element in each, and 0 for A or 1 for B.
fn product<const TILES: usize, const DEPTH: usize, const PER_WORD: usize>(
    s: &mut Statement,
    unpack: impl Fn(&[u32; 16], u32, usize) -> [f32; 16] + Shared,
    add: impl Fn(u32, f32) -> u32 + Shared,
) -> Option<Action> {
    let destination = s.vgpr()?;
    let factors = [s.vgpr()?, s.vgpr()?];
    let addend = s.operand()?;
    let stride = usize::from(addend.vgpr().is_some());
    let addend = Source::plain(addend.place, Kind::F32)?;
    let generation = s.generation;
    let layout = |lanes| Layout { generation, lanes, size: 16 * TILES, depth: DEPTH, per_word: PER_WORD };
    let spans_by_width = [32, 64].map(|lanes| Spans::new(layout(lanes)));
    action(
        #[inline(always)]
        move |wave| {
            if (0..wave.halves).any(|half| wave.exec(half) != u32::MAX) {
                return Err(String::from("a matrix instruction needs every lane to be active").into());
            }
            let spans = &spans_by_width[wave.halves - 1];
            // By tile, then by k, and then by the row of A or the column of B.
            let mut unpacked = [[[[0.0; 16]; DEPTH]; TILES]; 2];
            for (which, tiles) in unpacked.iter_mut().enumerate() {
                if generation == Generation::Gfx11 {
                    for register in 0..spans.factor_registers {
                        require_replicated(wave, factors[which] + register)?;
                    }
                }
                for span in &spans.of_factors {
                    let register = &wave.vgprs[span.number / 2][factors[which] + span.register];
                    let words = &register.as_chunks::<16>().0[span.number % 2];
                    let columns = &mut tiles[span.number % TILES][span.position..][..PER_WORD];
                    for (index, values) in columns.iter_mut().enumerate() {
                        *values = unpack(words, index as u32, which);
                    }
                }
            }
            let mut products = [[[[0.0; 16]; 16]; TILES]; TILES];
            for (a, row_of_tiles) in unpacked[0].iter().zip(&mut products) {
                for (b, tile) in unpacked[1].iter().zip(row_of_tiles) {
                    *tile = multiply(a, b);
                }
            }
            // C may overlap D, so all of it is read first. The sums' bits take the places of the products.
            for span in &spans.of_sums {
                let mut spare = MaybeUninit::uninit();
                let register = addend.read(wave, span.number / 2, span.register * stride, &mut spare);
                let c = &register.as_chunks::<16>().0[span.number % 2];
                let row = &mut products[span.position / 16][span.number % TILES][span.position % 16];
                *row = each_lane(|lane| f32::from_bits(add(c[lane], row[lane])));
            }
            for span in &spans.of_sums {
                let row = products[span.position / 16][span.number % TILES][span.position % 16];
                let register = &mut wave.vgprs[span.number / 2][destination + span.register];
                register.as_chunks_mut::<16>().0[span.number % 2] = bytemuck::cast(row);
            }
            Ok(())
        },
    )
}

/// On gfx11, the hardware's result is undefined unless the other groups of 16 lanes repeat the first.
#[inline(always)]
fn require_replicated(wave: &Wave, register: usize) -> Result<(), Fault> {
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
    Ok(())
}
