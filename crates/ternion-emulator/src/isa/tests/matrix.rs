//! Matrix instructions. The places of the elements are written out as AMD's matrix instruction calculator lists them.

use super::*;
use crate::gpu::wave::ACCUMULATORS;
use crate::isa::float::narrow;

/// A register, and the first of the lanes that hold it for rows or columns 0, 1, 2 and on.
type Place = (usize, usize);

struct Shape {
    generation: Generation,
    lanes: usize,
    /// For each word of a row of A in turn. Those of a column of B lie alike.
    factors: Vec<Place>,
    /// For each row of C and D.
    sums: Vec<Place>,
}

#[derive(Clone, Copy)]
enum Element {
    F32,
    F16,
    Bf16,
    I8,
}

impl Element {
    fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::I8 => 8,
        }
    }

    fn encode(self, value: i32) -> u32 {
        match self {
            Self::F32 => (value as f32).to_bits(),
            Self::F16 => narrow(value as f32),
            Self::Bf16 => (value as f32).to_bits() >> 16,
            Self::I8 => (value as u8).into(),
        }
    }

    fn encode_sum(self, value: i32) -> u32 {
        if matches!(self, Self::I8) { value as u32 } else { (value as f32).to_bits() }
    }
}

fn a(row: usize, k: usize) -> i32 {
    (row * 7 + k * 3) as i32 % 37 - 18
}

fn b(column: usize, k: usize) -> i32 {
    (column * 5 + k * k) as i32 % 41 - 20
}

fn c(row: usize, column: usize) -> i32 {
    (100 * row + column) as i32
}

/// Registers `first` to `first + count` of these lanes, and then of the next ones.
fn runs(first: usize, count: usize, lanes: &[usize]) -> Vec<Place> {
    lanes.iter().flat_map(|&lane| (first..first + count).map(move |register| (register, lane))).collect()
}

impl Shape {
    fn gfx11(lanes: usize, words: usize) -> Self {
        let sums = (0..16).map(|row| (16 * row / lanes, 16 * row % lanes)).collect();
        Self { generation: Gfx11, lanes, factors: runs(0, words, &[0]), sums }
    }

    /// A from v8 on, B from v16 on, and C from `sums` on.
    fn filled(&self, element: Element, sums: usize) -> Box<Wave> {
        let mut wave = wave(self.lanes);
        let mut put = |register: usize, lane: usize, word| wave.vgprs[lane / 32][register][lane % 32] = word;
        let per_word = 32 / element.bits();
        let copies = if self.generation == Gfx11 { self.lanes / 16 } else { 1 };
        for index in 0..self.sums.len() {
            for (word, &(register, lane)) in self.factors.iter().enumerate() {
                for (first, factor) in [(8, a as fn(_, _) -> _), (16, b)] {
                    let bits = |at| element.encode(factor(index, word * per_word + at)) << (element.bits() * at);
                    (0..copies).for_each(|copy| {
                        put(first + register, lane + 16 * copy + index, (0..per_word).map(bits).sum());
                    });
                }
            }
            for (row, &(register, lane)) in self.sums.iter().enumerate() {
                put(sums + register, lane + index, element.encode_sum(c(row, index)));
            }
        }
        wave
    }

    /// Its sums are in a0 and on if it names that, and otherwise in v24 and on.
    fn check(&self, element: Element, assembly: &str) {
        let sums = if assembly.contains("a[0") { ACCUMULATORS } else { 24 };
        let mut wave = self.filled(element, sums);
        run_as(self.generation, &mut wave, assembly);
        let depth = self.factors.len() * 32 / element.bits();
        for (row, &(register, lane)) in self.sums.iter().enumerate() {
            let sum = |column| (0..depth).map(|k| a(row, k) * b(column, k)).sum::<i32>() + c(row, column);
            let expected = Vec::from_iter((0..self.sums.len()).map(|column| element.encode_sum(sum(column))));
            assert_eq!(get(&wave, sums + register)[lane..][..expected.len()], expected, "row {row} of {assembly}");
        }
    }
}

const WMMA_F16: &str = "v_wmma_f32_16x16x16_f16 v[24:31], v[8:15], v[16:23], v[24:31]";
const WMMA_BF16: &str = "v_wmma_f32_16x16x16_bf16 v[24:31], v[8:15], v[16:23], v[24:31]";
const WMMA_I8: &str = "v_wmma_i32_16x16x16_iu8 v[24:31], v[8:15], v[16:23], v[24:31] neg_lo:[1,1,0]";

#[test]
fn gfx11_deals_the_rows_out_to_the_groups_of_lanes() {
    for lanes in [32, 64] {
        Shape::gfx11(lanes, 8).check(Element::F16, WMMA_F16);
        Shape::gfx11(lanes, 8).check(Element::Bf16, WMMA_BF16);
        Shape::gfx11(lanes, 4).check(Element::I8, WMMA_I8);
    }
}

#[test]
fn gfx12_gives_each_group_a_run_of_rows() {
    let narrow = |factors| Shape { generation: Gfx12, lanes: 32, factors, sums: runs(0, 8, &[0, 16]) };
    let of_halves = narrow([runs(0, 2, &[0, 16]), runs(2, 2, &[0, 16])].concat());
    of_halves.check(Element::F16, WMMA_F16);
    of_halves.check(Element::Bf16, WMMA_BF16);
    narrow(runs(0, 2, &[0, 16])).check(Element::I8, WMMA_I8);

    let wide = |factors| Shape { generation: Gfx12, lanes: 64, factors, sums: runs(0, 4, &[0, 32, 16, 48]) };
    wide(runs(0, 2, &[0, 16, 32, 48])).check(Element::F16, WMMA_F16);
    wide(runs(0, 1, &[0, 32, 16, 48])).check(Element::I8, WMMA_I8);
}

#[test]
fn mfma_gives_each_group_four_rows_at_a_time() {
    let shape = |words, groups: &[usize]| {
        let sums = (0..16 / groups.len().pow(2)).flat_map(|block| runs(4 * block, 4, groups)).collect();
        Shape { generation: Gfx9, lanes: 64, factors: runs(0, words, groups), sums }
    };
    let small = [0, 16, 32, 48];
    let large = [0, 32];
    for (name, element, shape) in [
        ("f32_16x16x16_f16", Element::F16, shape(2, &small)),
        ("f32_16x16x16_bf16", Element::Bf16, shape(2, &small)),
        ("i32_16x16x32_i8", Element::I8, shape(2, &small)),
        ("f32_16x16x4_f32", Element::F32, shape(1, &small)),
        ("f32_32x32x8_f16", Element::F16, shape(2, &large)),
        ("f32_32x32x8_bf16", Element::Bf16, shape(2, &large)),
        ("i32_32x32x16_i8", Element::I8, shape(2, &large)),
        ("f32_32x32x2_f32", Element::F32, shape(1, &large)),
    ] {
        for sums in ["v[24:39]", "a[0:15]"] {
            shape.check(element, &format!("v_mfma_{name} {sums}, v[8:9], v[16:17], {sums}"));
        }
    }
}

#[test]
fn wmma_needs_every_lane_and_on_gfx11_replicated_factors() {
    let mut wave = Shape::gfx11(32, 8).filled(Element::F16, 24);
    wave.vgprs[0][23][20] ^= 1;
    assert!(try_run(&mut wave, WMMA_F16).unwrap_err().contains("v23 differs between groups"));
    wave.sgprs[EXEC] = 0xffff;
    assert!(try_run(&mut wave, WMMA_F16).unwrap_err().contains("every lane"));
}
