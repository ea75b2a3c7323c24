//! From the CPU's panels to a GPU's rows, for matrices that the CPU lends.
//!
//! A panel is a run of 64-byte lines, each with a word or two halves of a word for every one of its 16 rows. The two
//! packings have the same planes of codes, so a row is a gather of 16-bit halves by a table, whatever its layout. Only
//! FP8 also has bits to put back.

use ternion_plan::{Affine, DType, Error, Form, Layout, Lent, Loan, Result, Weight};

use crate::in_parallel;
use crate::packing::{SLAB_BYTES, code_bytes, padded, row_bytes, scaling, word_place};

/// The rows in a panel.
pub const PANEL_ROWS: usize = 16;
/// A matrix has a multiple of so many panels.
const PANEL_GROUP: usize = 4;
const LINE_HALVES: usize = 32;
/// The place of a half that is padding.
const NOWHERE: u32 = u32::MAX;

/// How to gather the rows of one layout and width.
#[derive(Clone, PartialEq, Eq)]
pub struct Repacking {
    /// For each half of a row: twice its index in the panel for the first row, plus one if the next row's comes a word
    /// later and not a half. Padding has all bits set.
    pub places: Vec<u32>,
    /// The size of a panel.
    pub panel_bytes: usize,
    /// With FP8, the words of a row that come before its scales. Otherwise zero.
    pub fp8_words: usize,
}

/// The place of a half that lies beside the other rows' halves.
fn half(index: usize) -> u32 {
    (2 * index) as u32
}

/// The places of the two halves of a row's word in a line.
fn word(line: usize) -> [u32; 2] {
    [0, 1].map(|at| half(line * LINE_HALVES + at) + 1)
}

/// The halves of `cols` floats that start at `line`.
fn floats(dtype: DType, cols: usize, line: usize) -> Vec<u32> {
    match dtype {
        DType::F16 => (0..cols).map(|col| half(line * LINE_HALVES + col * PANEL_ROWS)).collect(),
        DType::BF16 | DType::F32 | DType::I8 | DType::U32 => {
            (line..).flat_map(word).take(cols * dtype.size() / 2).collect()
        }
    }
}

/// Returns the lines in a panel.
fn place_affine(affine: Affine, cols: usize, places: &mut [u32]) -> usize {
    let Affine { bits, scales, .. } = affine;
    let units = affine.span() / 32;
    let float_lines = scales.size() / 2;
    let header_lines = affine.record_words().unwrap_or(float_lines + affine.factors().map_or(0, |_| 4));
    let span_lines = header_lines + units * bits;

    let (codes, scalings) = places.split_at_mut(code_bytes(affine, cols) / 2);
    for (unit, plane) in (0..cols / 32).flat_map(|unit| (0..bits).map(move |plane| (unit, plane))) {
        let line = unit / units * span_lines + header_lines + unit % units * bits + plane;
        codes.as_chunks_mut().0[word_place(bits, unit, plane)] = word(line);
    }
    let (scaling_cols, scaling_bytes) = scaling(affine);
    for (index, scaling) in scalings.chunks_mut(scaling_bytes / 2).take(cols.div_ceil(scaling_cols)).enumerate() {
        let header = index * scaling_cols / affine.span() * span_lines;
        let halves = match affine.record_words() {
            Some(_) if affine.form == Form::Centred => floats(scales, 2, header),
            Some(words) => floats(DType::U32, words, header),
            None => {
                let first_factors = header + float_lines + index * scaling_cols / 64 % 4;
                [floats(scales, 2, header), floats(DType::U32, 2, first_factors)].concat()
            }
        };
        scaling.iter_mut().zip(halves).for_each(|(place, half)| *place = half);
    }
    cols.div_ceil(affine.span()) * header_lines + cols / 32 * bits
}

impl Repacking {
    /// That of `weight`.
    pub fn of(Weight { layout, cols, .. }: Weight) -> Self {
        let mut places = vec![NOWHERE; row_bytes(layout, cols) / 2];
        let mut fill = |start: usize, halves: Vec<u32>| places[start..][..halves.len()].copy_from_slice(&halves);
        let lines = match layout {
            Layout::Dense(dtype) => {
                fill(0, floats(dtype, cols, 0));
                (cols * dtype.size()).div_ceil(4)
            }
            Layout::Ternary(_) => {
                fill(0, floats(DType::U32, cols.div_ceil(16), 0));
                cols.div_ceil(16)
            }
            Layout::Fp8(fp8) => {
                fill(0, floats(DType::F16, cols.div_ceil(2), 0));
                fill(padded(cols) / 2, floats(DType::F32, fp8.scales(cols), cols.div_ceil(4)));
                cols.div_ceil(4) + fp8.scales(cols)
            }
            Layout::Affine(affine) => place_affine(affine, cols, &mut places),
        };
        let fp8_words = if matches!(layout, Layout::Fp8(_)) { padded(cols) / 4 } else { 0 };
        Self { places, panel_bytes: 2 * LINE_HALVES * lines, fp8_words }
    }

    /// Likewise, unless the matrix does not have the size that this would give it.
    pub fn of_lent(lent: &Lent) -> Result<Self> {
        let repacking = Self::of(lent.weight);
        if repacking.lent_bytes(lent.weight) == lent.bytes.len() {
            return Ok(repacking);
        }
        Err(Error::Invalid(format!("matrix {} is not lent in the panels of {}", lent.weight.id, lent.weight.layout)))
    }

    /// The bytes of all the panels of `weight`.
    pub fn lent_bytes(&self, weight: Weight) -> usize {
        weight.experts * panels(weight) * self.panel_bytes
    }

    /// The first `count` rows of a panel.
    pub fn rows(&self, panel: &[u8], count: usize) -> Vec<u8> {
        let halves: &[[u8; 2]] = panel.as_chunks().0;
        let mut rows = vec![0; count * 2 * self.places.len()];
        for (lane, row) in rows.chunks_mut(2 * self.places.len()).enumerate() {
            for (half, &place) in row.as_chunks_mut().0.iter_mut().zip(&self.places) {
                *half = halves.get((place >> 1) as usize + (lane << (place & 1))).copied().unwrap_or_default();
            }
            if self.fp8_words > 0 {
                let (codes, scales) = row.as_chunks_mut().0.split_at_mut(self.fp8_words);
                codes.iter_mut().for_each(|word| *word = fp8_codes(u32::from_le_bytes(*word)).to_le_bytes());
                scales.iter_mut().for_each(|word| *word = (f32::from_le_bytes(*word) / 256.0).to_le_bytes());
            }
        }
        rows
    }
}

/// The CPU has the first code of each half where an f16 has its bits, and the second in the gaps.
fn fp8_codes(word: u32) -> u32 {
    word >> 8 & 0x0080_0080 | word >> 7 & 0x007f_007f | (word & 0x4000_4000) << 1 | (word & 0x007f_007f) << 8
}

/// The panels of each expert of `weight`.
pub fn panels(weight: Weight) -> usize {
    weight.rows.div_ceil(PANEL_ROWS).next_multiple_of(PANEL_GROUP)
}

/// Repacks a layer of `loan` on all cores. Whole rows go to `take`, in no particular order, after their matrix's id and
/// their offset in it.
pub fn repack_layer(loan: &Loan, layer: usize, mut take: impl FnMut(usize, u64, &[u8]) -> Result<()>) -> Result<()> {
    let matrices = loan.layers[layer].iter().map(|lent| Ok((lent, Repacking::of_lent(lent)?)));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    let mut slabs = Vec::new();
    for (lent, repacking) in &matrices {
        let Weight { experts, rows, .. } = lent.weight;
        let slab_rows = PANEL_ROWS * SLAB_BYTES.div_ceil(repacking.panel_bytes);
        for (expert, first) in (0..experts).flat_map(|it| (0..rows).step_by(slab_rows).map(move |first| (it, first))) {
            slabs.push((*lent, repacking, expert, first..rows.min(first + slab_rows)));
        }
    }
    in_parallel(
        slabs,
        |(lent, repacking, expert, rows)| {
            let weight = lent.weight;
            let offset = (expert * weight.rows + rows.start) as u64 * row_bytes(weight.layout, weight.cols) as u64;
            let source = loan.panels(lent).chunks(repacking.panel_bytes);
            let source = source.skip(expert * panels(weight) + rows.start / PANEL_ROWS);
            let of_panel = |(first, panel)| repacking.rows(panel, PANEL_ROWS.min(rows.end - first));
            let bytes = Vec::from_iter(rows.clone().step_by(PANEL_ROWS).zip(source).map(of_panel)).concat();
            Ok((weight.id, offset, bytes))
        },
        |(id, offset, bytes)| take(id, offset, &bytes),
    )
}

#[cfg(test)]
mod tests {
    use ternion_cpu::CpuBackend;
    use ternion_plan::Backend;
    use ternion_plan::verify::lendable_matrices;

    use super::*;
    use crate::packing;

    #[test]
    fn the_cpus_panels_of_every_layout_give_the_rows_that_packing_the_source_does() {
        let graph = lendable_matrices();
        let weights = Vec::from_iter(graph.weights());
        let mut cpu = CpuBackend::new(Some(2), None).unwrap();
        cpu.load(graph.matrices()).unwrap();
        let loan = cpu.lend(std::slice::from_ref(&weights)).unwrap();

        let [mut packed, mut repacked] =
            [1, 2].map(|poison| Vec::from_iter(weights.iter().map(|&it| vec![poison; packing::bytes(it) as usize])));
        let copy = |all: &mut Vec<Vec<u8>>, id: usize, offset: u64, bytes: &[u8]| {
            all[id][offset as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        };
        packing::pack_all(graph.matrices(), |id, offset, bytes| copy(&mut packed, id, offset, bytes)).unwrap();
        repack_layer(&loan, 0, |id, offset, bytes| copy(&mut repacked, id, offset, bytes)).unwrap();
        for weight in weights {
            assert!(packed[weight.id] == repacked[weight.id], "{weight:?}");
        }
    }
}
