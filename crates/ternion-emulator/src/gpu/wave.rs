//! The state of one wave. A 64-lane wave is kept as two halves of 32 lanes.

use std::ops::Range;
use std::sync::Arc;

use super::counts::Counts;
use super::lds::Lds;
use super::memory::MemoryMap;
use crate::simd::select;

/// One vector register of one half.
pub type Lanes = [u32; 32];

/// A NaN as f32, and in both halves as f16 and bf16. As an index it is far out of bounds.
pub const POISON: u32 = 0x7fdb_7fdb;

// Scalar registers, numbered as in the encoding. A mask has one register for each half.
pub const VCC: usize = 106;
/// Where gfx12 puts a workgroup's position: y and z in 16 bits each, and x.
pub const TTMP7: usize = 115;
pub const TTMP9: usize = 117;
pub const M0: usize = 125;
pub const EXEC: usize = 126;
/// Two registers beyond the hardware's, which take what is written to `null`.
pub const DISCARD: usize = 128;

pub const VGPRS: usize = 256;
/// A vector register beyond the hardware's, which holds an operand after DPP has moved it between lanes.
pub const SHUFFLED: usize = VGPRS;
/// Three more, which hold the two sources that SDWA has selected, and the result before it is put in its place.
pub const SELECTED: usize = SHUFFLED + 1;
/// CDNA's accumulator registers, `a0` and on, follow those.
pub const ACCUMULATORS: usize = SELECTED + 3;
const VECTOR_FILE: usize = ACCUMULATORS + VGPRS;

/// The vector registers that a kernel asks for.
#[derive(Clone, Copy)]
pub struct VectorRegisters {
    pub plain: usize,
    pub accumulators: usize,
}

#[repr(C, align(64))]
pub struct Wave {
    pub vgprs: [[Lanes; VECTOR_FILE]; 2],
    pub sgprs: [u32; DISCARD + 2],
    pub scc: bool,
    pub halves: usize,
    pub allocated_vgprs: usize,
    /// The barriers that it has arrived at, and those that it has also waited for.
    pub barriers_signalled: u32,
    pub barriers_passed: u32,
    /// Where it goes on from.
    pub pc: u64,
    /// Each lane's private memory in turn.
    pub scratch: Vec<u32>,
    /// The workgroup's, on loan while this wave runs.
    pub lds: Lds,
    /// The dispatch's, if it is counted, and likewise on loan.
    pub counts: Option<Box<Counts>>,
    pub memory: Arc<MemoryMap>,
    /// The allocation that it touched last, which spares most searches.
    pub recent: Range<u64>,
}

impl Wave {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            vgprs: [[[POISON; 32]; VECTOR_FILE]; 2],
            sgprs: [POISON; DISCARD + 2],
            scc: false,
            halves: 1,
            allocated_vgprs: 0,
            barriers_signalled: 0,
            barriers_passed: 0,
            pc: 0,
            scratch: Vec::new(),
            lds: Lds::default(),
            counts: None,
            memory: Arc::default(),
            recent: 0..0,
        })
    }

    /// Wipes out what an earlier wave left.
    pub fn poison(&mut self, halves: usize, registers: VectorRegisters, scratch_bytes_per_lane: usize) {
        self.halves = halves;
        self.recent = 0..0;
        self.allocated_vgprs = registers.plain;
        self.barriers_signalled = 0;
        self.barriers_passed = 0;
        for half in &mut self.vgprs[..halves] {
            half[..registers.plain].as_flattened_mut().fill(POISON);
            half[ACCUMULATORS..][..registers.accumulators].as_flattened_mut().fill(POISON);
        }
        self.sgprs.fill(POISON);
        self.scratch.clear();
        self.scratch.resize(scratch_bytes_per_lane.div_ceil(4) * 32 * halves, POISON);
    }

    #[inline(always)]
    pub fn exec(&self, half: usize) -> u32 {
        self.sgprs[EXEC + half]
    }

    #[inline(always)]
    pub fn pair(&self, register: usize) -> u64 {
        u64::from(self.sgprs[register]) | u64::from(self.sgprs[register + 1]) << 32
    }

    #[inline(always)]
    pub fn set_pair(&mut self, register: usize, value: u64) {
        (self.sgprs[register], self.sgprs[register + 1]) = (value as u32, (value >> 32) as u32);
    }

    /// A bit for each of the wave's lanes.
    #[inline(always)]
    pub fn mask(&self, register: usize) -> u64 {
        if self.halves == 2 { self.pair(register) } else { self.sgprs[register].into() }
    }

    /// Whether one allocation holds all the bytes.
    #[inline(always)]
    pub fn can_reach(&mut self, address: u64, bytes: u64) -> bool {
        (self.recent.start <= address && address.saturating_add(bytes) <= self.recent.end)
            || self.memory.find(address, bytes).map(|found| self.recent = found.clone()).is_some()
    }

    /// Writes the active lanes.
    #[inline(always)]
    pub fn write(&mut self, half: usize, register: usize, values: &Lanes) {
        let exec = self.exec(half);
        let old = &mut self.vgprs[half][register];
        if exec == u32::MAX {
            *old = *values;
        } else {
            *old = select(exec, values, old);
        }
    }
}

/// Like `array::from_fn`, but certain to be inlined into code that is compiled for AVX2.
#[inline(always)]
pub fn each_lane<T: Copy + Default, const LANES: usize>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// The lanes whose bits are set, in order.
#[inline(always)]
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
