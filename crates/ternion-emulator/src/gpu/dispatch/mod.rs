//! Spreads a grid's workgroups over the host's cores, and takes each one's waves from barrier to barrier.
//! Both go in a seeded random order.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use super::counts::Counts;
use super::kernel::{Kernel, Preloaded};
use super::lds::Lds;
use super::memory::MemoryMap;
use super::order::Order;
use super::program::Pause;
use super::wave::{EXEC, Wave};
use crate::target::Generation;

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
    pub seed: u64,
    pub memory: Arc<MemoryMap>,
}

/// What a host thread needs in order to run workgroups.
#[derive(Default)]
struct ComputeUnit {
    waves: Vec<Box<Wave>>,
    lds: Lds,
    counts: Option<Box<Counts>>,
    running: Vec<usize>,
    /// The workgroup size that `item_ids` is for.
    size: [u32; 3],
    /// Each work-item's position as v0 gives it: x, y and z in ten bits each.
    item_ids: Vec<u32>,
}

/// Kept between dispatches, since many are shorter than it takes to allocate the registers.
static IDLE_UNITS: Mutex<Vec<ComputeUnit>> = Mutex::new(Vec::new());
static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

impl ComputeUnit {
    /// Lends a wave what the workgroup's waves share, or takes that back.
    fn exchange_with(&mut self, wave: usize) {
        std::mem::swap(&mut self.waves[wave].lds, &mut self.lds);
        std::mem::swap(&mut self.waves[wave].counts, &mut self.counts);
    }
}

impl Dispatch<'_> {
    /// A fault is reported at once, from the thread that met it, since other workgroups may never end.
    pub fn run(&self, report: impl Fn(String) + Sync) {
        let workgroups = self.shuffled_workgroups(&report);
        let next = AtomicUsize::new(0);
        let work = || self.take_workgroups(&workgroups, &next, None, &report);
        std::thread::scope(|scope| {
            for _ in 1..workgroups.len().min(*CORES) {
                scope.spawn(work);
            }
            work();
        });
    }

    /// Runs it on one thread, and gives a JSON object of what it needed, executed and loaded.
    pub fn run_counted(&self, generation: Generation, report: impl Fn(String)) -> String {
        let workgroups = self.shuffled_workgroups(&report);
        let counts = self.take_workgroups(&workgroups, &AtomicUsize::new(0), Some(Box::default()), &report);
        let DispatchPacket { workgroup, lds_bytes, scratch_bytes, .. } = *self.packet;
        let lanes = 32 * self.kernel.halves as u32;
        let waves_each = workgroup.map(u32::from).iter().product::<u32>().div_ceil(lanes).max(1);
        let registers = (self.kernel.registers.plain + self.kernel.registers.accumulators) as u32;
        let members = [
            format!(r#""kernel": "{}""#, self.kernel.name),
            format!(r#""waves": {}"#, workgroups.len() * waves_each as usize),
            format!(r#""registers": {registers}, "lds_bytes": {lds_bytes}, "scratch_bytes": {scratch_bytes}"#),
            format!(r#""resident_waves": {}"#, generation.resident_waves(lanes, registers, waves_each, lds_bytes)),
            counts.expect("they are given back").json(),
        ];
        format!("{{{}}}", members.join(", "))
    }

    /// Their positions in the grid.
    fn shuffled_workgroups(&self, report: impl Fn(String)) -> Vec<[u32; 3]> {
        if self.packet.workgroup.contains(&0) {
            report(format!("kernel {} was dispatched with an empty workgroup", self.kernel.name));
            return Vec::new();
        }
        let [x, y, z] = [0, 1, 2].map(|axis| self.packet.grid[axis].div_ceil(self.packet.workgroup[axis].into()));
        let rows = (0..z).flat_map(|z| (0..y).map(move |y| (y, z)));
        let mut workgroups = Vec::from_iter(rows.flat_map(|(y, z)| (0..x).map(move |x| [x, y, z])));
        Order::new(&[self.seed, self.id]).shuffle(&mut workgroups);
        workgroups
    }

    /// Runs workgroups from the `next` on until none is left, and gives back `counts` with theirs added.
    fn take_workgroups(
        &self,
        workgroups: &[[u32; 3]],
        next: &AtomicUsize,
        counts: Option<Box<Counts>>,
        report: impl Fn(String),
    ) -> Option<Box<Counts>> {
        let mut unit = IDLE_UNITS.lock().unwrap().pop().unwrap_or_default();
        unit.waves.iter_mut().for_each(|wave| wave.memory = self.memory.clone());
        unit.counts = counts;
        while let Some(&group) = workgroups.get(next.fetch_add(1, Relaxed)) {
            if let Err(fault) = self.run_workgroup(&mut unit, group) {
                next.store(workgroups.len(), Relaxed);
                report(format!("kernel {}, workgroup {group:?}, {fault}", self.kernel.name));
            }
        }
        let counts = unit.counts.take();
        IDLE_UNITS.lock().unwrap().push(unit);
        counts
    }

    fn run_workgroup(&self, unit: &mut ComputeUnit, group: [u32; 3]) -> Result<(), String> {
        self.prepare(unit, group);
        let [x, y, z] = group.map(u64::from);
        let mut order = Order::new(&[self.seed, self.id, x, y, z]);
        while !unit.running.is_empty() {
            order.shuffle(&mut unit.running);
            let mut turn = 0;
            while let Some(&index) = unit.running.get(turn) {
                unit.exchange_with(index);
                let pause = self.kernel.program.run(&mut unit.waves[index]);
                unit.exchange_with(index);
                unit.lds.end_turn();
                match pause.map_err(|fault| format!("wave {index}, {fault}"))? {
                    Pause::AtBarrier => turn += 1,
                    Pause::Ended => _ = unit.running.remove(turn),
                }
            }
            unit.lds.pass_barrier();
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
        unit.lds.reset(self.packet.lds_bytes as usize);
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
mod tests;
