use std::collections::BTreeSet;

use super::*;
use crate::gpu::program::Program;
use crate::gpu::wave::{POISON, VectorRegisters};

/// Workgroups of 128 that each end by storing v2 to their own words of the output, whose address is in s[0:1].
#[derive(Clone, Copy)]
struct Example<'a> {
    generation: Generation,
    halves: usize,
    items: u32,
    words: usize,
    seed: u64,
    assembly: &'a str,
}

impl<'a> Example<'a> {
    fn new(halves: usize, items: u32, assembly: &'a str) -> Self {
        Self { generation: Generation::Gfx11, halves, items, words: items as usize, seed: 0, assembly }
    }

    /// The output, and what `run` makes of the dispatch.
    fn with<T>(self, run: impl FnOnce(Dispatch) -> T) -> (Vec<u32>, T) {
        let store = "v_lshl_add_u32 v1, s2, 7, v0\nv_lshlrev_b32_e32 v1, 2, v1\nglobal_store_b32 v1, v2, s[0:1]";
        let kernel = Kernel {
            name: "example".into(),
            entry: 0,
            halves: self.halves,
            registers: VectorRegisters { plain: 8, accumulators: 0 },
            preloaded: vec![(0, Preloaded::ArgumentAddress), (2, Preloaded::WorkgroupId(0))],
            program: Program::from_assembly(self.generation, &format!("{}\n{store}", self.assembly)),
        };
        let mut output = vec![0; self.words];
        let start = output.as_mut_ptr() as u64;
        let packet = DispatchPacket {
            header: 0,
            workgroup: [128, 1, 1],
            grid: [self.items, 1, 1],
            scratch_bytes: 4,
            lds_bytes: 512,
            kernel_descriptor: 0,
            arguments: start,
        };
        // SAFETY: `output` is left alone until the dispatch is over.
        let memory = Arc::new(unsafe { MemoryMap::new(Some(start..start + 4 * self.words as u64), Vec::new()) });
        let result = run(Dispatch { kernel: &kernel, packet: &packet, id: 0, seed: self.seed, memory });
        (output, result)
    }

    /// The output and the faults.
    fn run(self) -> (Vec<u32>, Vec<String>) {
        self.with(|dispatch| {
            let faults = Mutex::new(Vec::new());
            dispatch.run(|fault| faults.lock().unwrap().push(fault));
            faults.into_inner().unwrap()
        })
    }

    fn run_counted(self) -> (Vec<u32>, String) {
        self.with(|dispatch| dispatch.run_counted(self.generation, |fault| panic!("{fault}")))
    }
}

/// v1 is the address of a work-item's own word of LDS, and v3 that of one in another wave.
const ADDRESSES: &str = "v_lshlrev_b32_e32 v1, 2, v0\nv_sub_nc_u32_e32 v3, 0x1fc, v1";

#[test]
fn waves_see_each_others_writes_after_a_barrier() {
    let barriers =
        [(Generation::Gfx11, "s_barrier"), (Generation::Gfx12, "s_barrier_signal -1\ns_barrier_wait 0xffff")];
    for (generation, barrier) in barriers {
        let assembly = format!("{ADDRESSES}\nds_store_b32 v1, v0\n{barrier}\nds_load_b32 v2, v3");
        for halves in [1, 2] {
            let reversed = Vec::from_iter((0..512).map(|item| 127 - item % 128));
            assert_eq!(Example { generation, ..Example::new(halves, 512, &assembly) }.run(), (reversed, vec![]));
        }
    }
}

#[test]
fn a_race_in_lds_is_found_in_every_order() {
    for accesses in [
        "ds_store_b32 v1, v0\nds_load_b32 v2, v3",
        "ds_store_b32 v1, v0\ns_barrier\nds_load_b32 v2, v3\nds_store_b32 v1, v2",
        "ds_add_u32 v1, v0\nds_load_b32 v2, v3",
        "ds_add_u32 v1, v0\nds_store_b32 v3, v0",
        "ds_store_b8 v1, v0 offset:3\nds_load_b32 v2, v3",
        "ds_store_b32 v1, v0\ns_mov_b64 s[4:5], src_shared_base\nv_mov_b32_e32 v4, s5\nflat_load_b32 v2, v[3:4]",
        // Only the first work-item writes, so either access may come first.
        "v_mov_b32_e32 v3, 0\nds_load_b32 v2, v3\nv_cmpx_eq_u32_e32 0, v0\nds_store_b32 v3, v0",
    ] {
        let assembly = format!("{ADDRESSES}\n{accesses}");
        for seed in 0..16 {
            let (_, faults) = Example { seed, ..Example::new(1 + seed as usize % 2, 128, &assembly) }.run();
            assert!(faults.len() == 1 && faults[0].contains("a race in LDS: byte 0x"), "{accesses}: {faults:?}");
        }
    }
}

#[test]
fn what_needs_no_barrier_is_no_race() {
    for accesses in [
        "ds_store_b32 v1, v0\nv_xor_b32_e32 v3, 4, v1\nds_load_b32 v2, v3",
        "ds_load_b32 v2, v1\nds_load_b32 v2, v3",
        "ds_add_u32 v1, v0\nds_add_rtn_u32 v2, v3, v0",
        "ds_store_b16 v1, v0\nds_load_u16 v2, v3 offset:2",
    ] {
        assert_eq!(Example::new(1, 128, &format!("{ADDRESSES}\n{accesses}")).run().1, [""; 0], "{accesses}");
    }
}

#[test]
fn the_seed_orders_the_workgroups_and_their_waves() {
    // Each work-item draws a ticket from a counter that follows the output.
    let assembly = "v_mov_b32_e32 v1, 0x800\nv_mov_b32_e32 v3, 1\nglobal_atomic_add_u32 v2, v1, v3, s[0:1] glc";
    let tickets = |seed| Example { seed, words: 513, ..Example::new(1, 512, assembly) }.run_counted().0;
    assert_eq!(tickets(3), tickets(3));
    let first_waves = BTreeSet::from_iter((0..200).map(|seed| tickets(seed).iter().position(|&it| it == 0).unwrap()));
    assert_eq!(first_waves, BTreeSet::from_iter((0..512).step_by(32)));
}

#[test]
fn a_counted_dispatch_tells_repeated_loads_from_distinct_bytes() {
    // Two workgroups each load the same 512 bytes twice. In the wide load, four lanes name each address.
    let assembly = "v_lshlrev_b32_e32 v1, 2, v0
                    global_load_b32 v2, v1, s[0:1]
                    v_and_b32_e32 v1, -16, v1
                    global_load_b128 v[4:7], v1, s[0:1]
                    s_waitcnt vmcnt(0)
                    ds_load_b32 v2, v1
                    scratch_load_b32 v2, off, off";
    let expected = concat!(
        r#"{"kernel": "example", "waves": 8, "registers": 8, "lds_bytes": 512, "scratch_bytes": 4, "#,
        r#""resident_waves": 16, "instructions": 88, "vector_instructions": 32, "#,
        r#""loads": [{"distinct_bytes": 512, "bytes_by_width": {"4": 1024, "16": 1024}}]}"#,
    );
    assert_eq!(Example::new(1, 256, assembly).run_counted().1, expected);
}

#[test]
fn nothing_is_left_over_from_an_earlier_workgroup() {
    for read_then_write in [
        "v_mov_b32_e32 v2, v7\nv_mov_b32_e32 v7, 0",
        "v_mov_b32_e32 v2, s9\ns_mov_b32 s9, 0",
        "v_lshlrev_b32_e32 v1, 2, v0\nds_load_b32 v2, v1\nds_store_b32 v1, v0",
        "scratch_load_b32 v2, off, off\nscratch_store_b32 off, v0, off",
    ] {
        assert_eq!(Example::new(2, 1 << 16, read_then_write).run(), (vec![POISON; 1 << 16], vec![]));
    }
}

#[test]
fn a_fault_names_its_place_and_a_short_workgroup_has_no_spare_lanes() {
    let example = Example::new(1, 170, "v_mov_b32_e32 v2, 1");
    assert_eq!(example.run(), (vec![1; 170], vec![]));
    let (_, faults) = Example { words: 169, ..example }.run();
    let place = "kernel example, workgroup [1, 0, 0], wave 1, at 0xc (offset 0xc), `global_store_b32";
    assert!(faults.len() == 1 && faults[0].starts_with(place), "{faults:?}");
}
