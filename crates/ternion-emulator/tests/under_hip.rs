//! The emulator under AMD's real compiler and runtime. Each test runs itself again through `tools/on-emulated-amd`.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::ffi::{CString, c_void};
use std::process::{Command, Output};
use std::ptr::null_mut;

const TARGETS: [&str; 4] = ["gfx1151", "gfx1100", "gfx1201", "gfx942"];

/// Calls a HIP function whose arguments are all integers or pointers, and checks its status.
macro_rules! hip {
    ($name:ident($($argument:expr),*)) => {{
        let address = symbol(stringify!($name));
        // SAFETY: each use passes the function's arguments, and on x86-64 any integer or pointer travels as a word.
        let status = unsafe {
            let function: unsafe extern "C" fn($(hip!(@word $argument)),*) -> i32 = std::mem::transmute(address);
            function($($argument as usize),*)
        };
        assert_eq!(status, 0, stringify!($name));
    }};
    (@word $argument:expr) => { usize };
}

fn symbol(name: &str) -> *mut c_void {
    let library = if name.starts_with("hiprtc") { "libhiprtc" } else { "libamdhip64" };
    let major = std::env::var("TERNION_EMULATOR_HIP").unwrap_or("6".into());
    let path = format!("{}/{library}.so.{major}", std::env::var("TERNION_HIP").unwrap());
    let [path, name] = [path.as_str(), name].map(|text| CString::new(text).unwrap());
    // SAFETY: both are C strings, and the library is HIP's.
    let address = unsafe { libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!address.is_null(), "{name:?}");
    address
}

/// Runs 64 threads of `body` over a new allocation `out` of so many words, and returns them.
fn launch(body: &str, words: usize) -> Vec<u32> {
    launch_threads(64, body, words)
}

fn launch_threads(threads: usize, body: &str, words: usize) -> Vec<u32> {
    let source = CString::new(format!("extern \"C\" __global__ void example(unsigned* out) {{ {body} }}")).unwrap();
    let [mut program, mut module, mut function, mut buffer] = [null_mut::<c_void>(); 4];
    let mut size = 0usize;
    // The unpacked HIP 7 cannot find its runtime to ask for the device's target.
    let target = std::env::var("TERNION_EMULATOR_TARGET").unwrap_or(TARGETS[0].into());
    let target = CString::new(format!("--offload-arch={target}")).unwrap();
    let options = [target.as_ptr()];
    hip!(hipInit(0));
    hip!(hiprtcCreateProgram(&raw mut program, source.as_ptr(), c"example".as_ptr(), 0, 0, 0));
    hip!(hiprtcCompileProgram(program, options.len(), options.as_ptr()));
    hip!(hiprtcGetCodeSize(program, &raw mut size));
    let (mut code, mut output) = (vec![0u8; size], vec![0u32; words]);
    hip!(hiprtcGetCode(program, code.as_mut_ptr()));
    hip!(hipModuleLoadData(&raw mut module, code.as_ptr()));
    hip!(hipModuleGetFunction(&raw mut function, module, c"example".as_ptr()));
    hip!(hipMalloc(&raw mut buffer, 4 * words));
    let arguments = [&raw const buffer];
    hip!(hipModuleLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, 0, arguments.as_ptr(), 0));
    hip!(hipMemcpyDtoH(output.as_mut_ptr(), buffer, 4 * words));
    hip!(hipFree(buffer));
    hip!(hipModuleUnload(module));
    output
}

/// Runs the calling test again on the emulator, where `scenario` is all of it, and returns what came of that.
fn emulated(variables: &[(&str, &str)], scenario: impl FnOnce()) -> Output {
    const INSIDE: &str = "TERNION_TEST_IS_EMULATED";
    if std::env::var_os(INSIDE).is_some() {
        scenario();
        std::process::exit(0);
    }
    let binary = std::env::current_exe().unwrap();
    Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/on-emulated-amd"))
        .args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()])
        .env("TERNION_EMULATOR_LIBRARY", binary.with_file_name("libternion_emulator.so"))
        .env("TERNION_BINARY", binary)
        .env(INSIDE, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

fn assert_ends_with(output: &Output, status: i32, complaints: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(complaints.iter().all(|complaint| stderr.contains(complaint)), "{stderr}");
}

#[test]
#[ignore = "needs HIP"]
fn a_module_does_not_run_the_code_of_one_that_was_unloaded() {
    for target in TARGETS {
        let output = emulated(&[("TERNION_EMULATOR_TARGET", target)], || {
            for factor in [3, 5, 7] {
                let output = launch(&format!("out[threadIdx.x] = {factor} * threadIdx.x;"), 64);
                assert_eq!(output, (0..64).map(|thread| factor * thread).collect::<Vec<_>>());
            }
        });
        assert_ends_with(&output, 0, &[]);
    }
}

#[test]
#[ignore = "needs HIP"]
fn a_kernel_that_is_not_executed_leaves_poison() {
    for variable in [("TERNION_EMULATOR_EXECUTE", "0"), ("TERNION_EMULATOR_SKIP", "other,example")] {
        let output = emulated(&[variable], || assert_eq!(launch("out[threadIdx.x] = 1;", 64), [0x7fdb_7fdb; 64]));
        assert_ends_with(&output, 0, &[]);
    }
}

#[test]
#[ignore = "needs HIP"]
fn one_word_past_an_allocation_stops_the_process() {
    let output = emulated(&[], || drop(launch("out[threadIdx.x] = 1;", 63)));
    assert_ends_with(&output, 97, &["kernel example", "`global_store_b32", "offset 252 of the nearest, which has 252"]);
}

#[test]
#[ignore = "needs HIP"]
fn an_unknown_instruction_stops_the_process() {
    let output = emulated(&[], || drop(launch("*out = __builtin_amdgcn_cubeid(out[0], out[1], out[2]);", 3)));
    assert_ends_with(&output, 97, &["kernel example", "`v_cubeid_f32 v", "unknown instruction"]);
}

/// Each thread takes the number of one in another wave.
fn reverse_through_lds(barrier: &str) {
    let body = format!(
        "__shared__ unsigned staged[256]; staged[threadIdx.x] = threadIdx.x; {barrier} \
         out[threadIdx.x] = staged[255 - threadIdx.x];"
    );
    assert_eq!(launch_threads(256, &body, 256), Vec::from_iter((0..256).rev()));
}

#[test]
#[ignore = "needs HIP"]
fn waves_exchange_through_lds_across_a_barrier() {
    for target in TARGETS {
        let output = emulated(&[("TERNION_EMULATOR_TARGET", target)], || reverse_through_lds("__syncthreads();"));
        assert_ends_with(&output, 0, &[]);
    }
}

#[test]
#[ignore = "needs HIP"]
fn without_the_barrier_the_race_stops_the_process() {
    for target in TARGETS {
        let output = emulated(&[("TERNION_EMULATOR_TARGET", target)], || reverse_through_lds(""));
        assert_ends_with(&output, 97, &["kernel example", "a race in LDS"]);
    }
}
