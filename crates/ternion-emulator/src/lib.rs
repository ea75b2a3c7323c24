//! An emulated AMD GPU for tests. It is preloaded under AMD's real runtime by `tools/on-emulated-amd`:
//!
//! ```text
//! libamdhip64 -> ROCr -> driver (the kernel's interface) -> gpu (dispatches) -> isa (gfx11 instructions)
//! ```
//!
//! It stops the process, with status 97 and a message, at an instruction that it does not know and at an access outside
//! the live allocations, the workgroup's LDS or the lane's scratch. Registers, LDS, scratch and new device memory start
//! out as poison. The host needs AVX2.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `TERNION_EMULATOR_TARGET` | `gfx1151` (the default, and an APU) or `gfx1100`; with execution off, `gfx1201` or `gfx942` too |
//! | `TERNION_EMULATOR_EXECUTE=0` | Kernels complete without executing, but for the runtime's own on gfx11 |
//! | `TERNION_EMULATOR_SKIP=a,b` | The same, for the kernels with these names only |
//! | `TERNION_EMULATOR_TRACE=1` | Prints each executed dispatch, with the time that the host took over it |
//!
//! It does not model timing, caches, `s_waitcnt`, hazards, or rounding and denormal modes other than HIP's default.
//! Waves of a workgroup take turns from barrier to barrier. Transcendental functions and WMMA sums are rounded as on
//! the host, so their last bit may differ from the hardware's.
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
