//! An emulated AMD GPU for tests. It is preloaded under AMD's real runtime by `tools/on-emulated-amd`:
//!
//! ```text
//! libamdhip64 -> ROCr -> driver (the kernel's interface) -> gpu (dispatches) -> isa (instructions)
//! ```
//!
//! It stops the process, with status 97 and a message, at an instruction that it does not know, at an access outside
//! the live allocations, the workgroup's LDS or the lane's scratch, and at a race in LDS. Registers, LDS, scratch and new
//! device memory start out as poison. The host needs AVX2.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `TERNION_EMULATOR_TARGET` | `gfx1151` (the default, and an APU), `gfx1100`, `gfx1201` or `gfx942` |
//! | `TERNION_EMULATOR_COMPUTE_UNITS` | 8 by default. RDNA's runtime reports half as many multiprocessors. |
//! | `TERNION_EMULATOR_SEED` | For the order of workgroups and waves, 0 by default |
//! | `TERNION_EMULATOR_EXECUTE=0` | Kernels complete without executing, but for the runtime's own |
//! | `TERNION_EMULATOR_SKIP=a,b` | The same, for the kernels with these names only |
//! | `TERNION_EMULATOR_TRACE=1` | Prints each executed dispatch, with the time that the host took over it |
//! | `TERNION_EMULATOR_COUNT=1` | Prints each one's resources, instructions and vector loads, as JSON |
//!
//! It does not model timing, caches, `s_waitcnt`, hazards, or rounding and denormal modes other than HIP's default.
//! Waves of a workgroup take turns from barrier to barrier. Workgroups start in their order, on all of the host's cores,
//! so a run repeats exactly only on one. Transcendental functions and matrix sums are rounded as on the host, so their
//! last bit may differ from the hardware's.
//!
//! To add an instruction, add a line to the `match` of its family in `isa`. The closure's types say how its operands
//! are read and written: `"v_add_f32" => binary(s, |a: f32, b: f32| a + b)`.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod driver;
mod gpu;
mod isa;
mod process;
mod settings;
mod simd;
mod target;
