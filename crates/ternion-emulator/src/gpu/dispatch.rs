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
        let (total, next) = (x * y * z, AtomicU64::new(0));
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
        wave.poison(self.kernel.halves, self.kernel.vgprs, self.packet.scratch_bytes as usize);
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
            }
        }
    }
}
