//! LLVM's disassembler, from the copy that HIP has loaded. Decoding is thus AMD's, and only the semantics are ours.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use crate::process::{function, is_loaded, stop};
use crate::settings::SETTINGS;

/// The compiler's library in HIP 7 and in HIP 6. LLVM is among its dependencies.
const COMGR: [&CStr; 2] = [c"libamd_comgr.so.3", c"libamd_comgr.so.2"];

type Text = *const c_char;
type Opaque = *mut c_void;
type Create = unsafe extern "C" fn(Text, Text, Text, Opaque, c_int, Opaque, Opaque) -> usize;
type Disassemble = unsafe extern "C" fn(usize, *const u8, u64, u64, *mut u8, usize) -> usize;

struct Llvm {
    /// For wave32 and for wave64.
    contexts: [usize; 2],
    disassemble: Disassemble,
}

static LLVM: LazyLock<Mutex<Llvm>> = LazyLock::new(|| {
    let processor = CString::new(SETTINGS.target.name).expect("a target's name has no zero byte");
    let comgr = COMGR.into_iter().find(|name| is_loaded(name)).or(Some(COMGR[0]));
    // SAFETY: the signatures are those of LLVM's C interface, which takes null for the callbacks.
    unsafe {
        for name in
            [c"LLVMInitializeAMDGPUTargetInfo", c"LLVMInitializeAMDGPUTargetMC", c"LLVMInitializeAMDGPUDisassembler"]
        {
            function::<unsafe extern "C" fn()>(comgr, name)();
        }
        let create: Create = function(comgr, c"LLVMCreateDisasmCPUFeatures");
        let triple = c"amdgcn-amd-amdhsa".as_ptr();
        let contexts = [32, 64].map(|lanes| {
            let is_narrow = lanes.max(SETTINGS.target.generation.wave_size()) == 32;
            let features = if is_narrow { c"+wavefrontsize32" } else { c"+wavefrontsize64" };
            create(triple, processor.as_ptr(), features.as_ptr(), null_mut(), 0, null_mut(), null_mut())
        });
        if contexts.contains(&0) {
            stop(format!("LLVM has no disassembler for {}", SETTINGS.target.name));
        }
        Mutex::new(Llvm { contexts, disassemble: function(comgr, c"LLVMDisasmInstruction") })
    }
});

/// The text of the first instruction, and its size in bytes.
pub fn disassemble(code: &[u8], halves: usize) -> Option<(String, u64)> {
    let llvm = LLVM.lock().unwrap();
    let context = llvm.contexts[halves - 1];
    let mut text = [0; 256];
    // SAFETY: both buffers have the sizes given, and the lock keeps the context to one thread.
    let size =
        unsafe { (llvm.disassemble)(context, code.as_ptr(), code.len() as u64, 0, text.as_mut_ptr(), text.len()) };
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?;
    (size > 0).then(|| (text.trim().into(), size as u64))
}
