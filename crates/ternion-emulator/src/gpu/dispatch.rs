//! Spreads a grid's workgroups over the host's cores, and takes each one's waves from barrier to barrier.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use super::kernel::{Kernel, Preloaded};
use super::memory::MemoryMap;
use super::program::Pause;
use super::wave::{EXEC, POISON, Wave};

/// An `hsa_kernel_dispatch_packet_t`, up to its last field that matters here.
#[repr(C)]
pub struct DispatchPacket {
    pub header: u32,
    pub workgroup: [u16; 3],
    /// In work-items.
    pub grid: [u32; 3],
    pub scratch_bytes: u32,
    pub lds_bytes: u32,
    pub kernel_descriptor: u64,
    pub arguments: u64,
}

pub struct Dispatch<'a> {
    pub kernel: &'a Kernel,
    pub packet: &'a DispatchPacket,
    pub id: u64,
    pub memory: Arc<MemoryMap>,
}

/// What a host thread needs in order to run workgroups.
#[derive(Default)]
struct ComputeUnit {
    waves: Vec<Box<Wave>>,
    lds: Vec<u32>,
    running: Vec<usize>,
    /// The workgroup size that `item_ids` is for.
    size: [u32; 3],
    /// Each work-item's position as v0 gives it: x, y and z in ten bits each.
    item_ids: Vec<u32>,
}

/// Kept between dispatches, since many are shorter than it takes to allocate the registers.
static IDLE_UNITS: Mutex<Vec<ComputeUnit>> = Mutex::new(Vec::new());
static CORES: LazyLock<u64> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, |n| n.get() as u64));

impl Dispatch<'_> {
    /// A fault is reported at once, from the thread that met it, since other workgroups may never end.
    pub fn run(&self, report: impl Fn(String) + Sync) {
        if self.packet.workgroup.contains(&0) {
            return report(format!("kernel {} was dispatched with an empty workgroup", self.kernel.name));
        }
        let [x, y, z] = [0, 1, 2].map(|axis| self.packet.grid[axis].div_ceil(self.packet.workgroup[axis].into()));
        let [x, y, z] = [x, y, z].map(u64::from);
        let total = x * y * z;
        let next = AtomicU64::new(0);
        let work = || {
            let mut unit = IDLE_UNITS.lock().unwrap().pop().unwrap_or_default();
            unit.waves.iter_mut().for_each(|wave| wave.memory = self.memory.clone());
            for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < total) {
                let group = [index % x, index / x % y, index / x / y].map(|id| id as u32);
                if let Err(fault) = self.run_workgroup(&mut unit, group, index % 2 == 1) {
                    next.store(total, Relaxed);
                    report(format!("kernel {}, workgroup {group:?}, {fault}", self.kernel.name));
                }
            }
            IDLE_UNITS.lock().unwrap().push(unit);
        };
        std::thread::scope(|scope| {
            for _ in 1..total.min(*CORES) {
                scope.spawn(work);
            }
            work();
        });
    }

    /// Every other workgroup runs its waves backwards, so that a missing barrier shows whichever wave it favours.
    fn run_workgroup(&self, unit: &mut ComputeUnit, group: [u32; 3], backwards: bool) -> Result<(), String> {
        self.prepare(unit, group);
        if backwards {
            unit.running.reverse();
        }
        while !unit.running.is_empty() {
            let mut turn = 0;
            while let Some(&index) = unit.running.get(turn) {
                let wave = &mut unit.waves[index];
                std::mem::swap(&mut wave.lds, &mut unit.lds);
                let pause = self.kernel.program.run(wave);
                std::mem::swap(&mut wave.lds, &mut unit.lds);
                match pause.map_err(|fault| format!("wave {index}, {fault}"))? {
                    Pause::AtBarrier => turn += 1,
                    Pause::Ended => _ = unit.running.remove(turn),
                }
            }
        }
        Ok(())
    }

    fn prepare(&self, unit: &mut ComputeUnit, group: [u32; 3]) {
        // The last workgroup along an axis may be cut short.
        let size = [0, 1, 2].map(|axis| {
            let whole = u32::from(self.packet.workgroup[axis]);
            whole.min(self.packet.grid[axis] - group[axis] * whole)
        });
        if unit.size != size {
            let [x, y, z] = size;
            unit.size = size;
            unit.item_ids = (0..x * y * z).map(|at| (at % x) | (at / x % y) << 10 | (at / x / y) << 20).collect();
        }
        unit.lds.clear();
        unit.lds.resize(self.packet.lds_bytes.div_ceil(4) as usize, POISON);
        unit.running.clear();
        for (index, item_ids) in unit.item_ids.chunks(32 * self.kernel.halves).enumerate() {
            if index == unit.waves.len() {
                unit.waves.push(Wave::new());
                unit.waves[index].memory = self.memory.clone();
            }
            self.start_wave(&mut unit.waves[index], group, item_ids);
            unit.running.push(index);
        }
    }

    fn start_wave(&self, wave: &mut Wave, group: [u32; 3], item_ids: &[u32]) {
        wave.poison(self.kernel.halves, self.kernel.registers, self.packet.scratch_bytes as usize);
        wave.pc = self.kernel.entry;
        wave.lds_bytes = self.packet.lds_bytes.into();
        wave.set_pair(EXEC, u64::MAX >> (64 - item_ids.len()));
        for (half, ids) in item_ids.chunks(32).enumerate() {
            wave.vgprs[half][0][..ids.len()].copy_from_slice(ids);
        }
        for &(register, value) in &self.kernel.preloaded {
            match value {
                Preloaded::PacketAddress => wave.set_pair(register, std::ptr::from_ref(self.packet) as u64),
                Preloaded::ArgumentAddress => wave.set_pair(register, self.packet.arguments),
                Preloaded::DispatchId => wave.set_pair(register, self.id),
                Preloaded::ScratchBytes => wave.sgprs[register] = self.packet.scratch_bytes,
                Preloaded::WorkgroupId(axis) => wave.sgprs[register] = group[axis],
                Preloaded::PackedWorkgroupIds => wave.sgprs[register] = group[1] & 0xffff | group[2] << 16,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::program::Program;
    use crate::gpu::wave::VectorRegisters;
    use crate::target::Generation;

    /// Runs workgroups of 128 that each end by storing v2 to their own words, and returns those and the faults.
    fn run(halves: usize, items: u32, words: usize, assembly: &str) -> (Vec<u32>, Vec<String>) {
        let store = "v_lshl_add_u32 v1, s2, 7, v0\nv_lshlrev_b32_e32 v1, 2, v1\nglobal_store_b32 v1, v2, s[0:1]";
        let program = Program::from_assembly(Generation::Gfx11, &format!("{assembly}\n{store}"));
        let preloaded = vec![(0, Preloaded::ArgumentAddress), (2, Preloaded::WorkgroupId(0))];
        let kernel = Kernel {
            name: "example".into(),
            entry: 0,
            halves,
            registers: VectorRegisters { plain: 8, accumulators: 0 },
            preloaded,
            program,
        };
        let mut output = vec![0; words];
        let start = output.as_mut_ptr() as u64;
        let packet = DispatchPacket {
            header: 0,
            workgroup: [128, 1, 1],
            grid: [items, 1, 1],
            scratch_bytes: 4,
            lds_bytes: 512,
            kernel_descriptor: 0,
            arguments: start,
        };
        // SAFETY: `output` is left alone until the dispatch is over.
        let memory = Arc::new(unsafe { MemoryMap::new(Some(start..start + 4 * words as u64), Vec::new()) });
        let faults = Mutex::new(Vec::new());
        Dispatch { kernel: &kernel, packet: &packet, id: 0, memory }.run(|fault| faults.lock().unwrap().push(fault));
        (output, faults.into_inner().unwrap())
    }

    #[test]
    fn waves_see_each_others_writes_only_after_a_barrier() {
        let reverse = "v_lshlrev_b32_e32 v1, 2, v0
                       ds_store_b32 v1, v0
                       s_barrier
                       v_sub_nc_u32_e32 v1, 0x1fc, v1
                       ds_load_b32 v2, v1";
        for halves in [1, 2] {
            assert_eq!(run(halves, 512, 512, reverse).0, (0..512).map(|item| 127 - item % 128).collect::<Vec<_>>());
            let (racy, _) = run(halves, 256, 256, &reverse.replace("s_barrier", "s_nop 0"));
            assert_eq!([racy[0], racy[127], racy[128], racy[255]], [POISON, 0, 127, POISON]);
        }
    }

    #[test]
    fn nothing_is_left_over_from_an_earlier_workgroup() {
        for read_then_write in [
            "v_mov_b32_e32 v2, v7\nv_mov_b32_e32 v7, 0",
            "v_mov_b32_e32 v2, s9\ns_mov_b32 s9, 0",
            "v_lshlrev_b32_e32 v1, 2, v0\nds_load_b32 v2, v1\nds_store_b32 v1, v0",
            "scratch_load_b32 v2, off, off\nscratch_store_b32 off, v0, off",
        ] {
            assert_eq!(run(2, 1 << 16, 1 << 16, read_then_write), (vec![POISON; 1 << 16], vec![]));
        }
    }

    #[test]
    fn a_fault_names_its_place_and_a_short_workgroup_has_no_spare_lanes() {
        assert_eq!(run(1, 170, 170, "v_mov_b32_e32 v2, 1"), (vec![1; 170], vec![]));
        let (_, faults) = run(1, 170, 169, "v_mov_b32_e32 v2, 1");
        let place = "kernel example, workgroup [1, 0, 0], wave 1, at 0xc (offset 0xc), `global_store_b32";
        assert!(faults.len() == 1 && faults[0].starts_with(place), "{faults:?}");
    }
}
