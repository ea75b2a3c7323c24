//! What NVRTC and hipRTC have in common: one source in, machine code out. Neither needs a GPU.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::null;

use ternion_plan::{Error, Result};

use crate::bindings::bindings;
use crate::target::Vendor;

type Text = *const c_char;

bindings!(Functions for vendor {
    fn create(*mut usize, Text, Text, i32, *const Text, *const Text) as "nvrtcCreateProgram" | "hiprtcCreateProgram";
    fn destroy(*mut usize) as "nvrtcDestroyProgram" | "hiprtcDestroyProgram";
    fn compile(usize, i32, *const Text) as "nvrtcCompileProgram" | "hiprtcCompileProgram";
    fn log_size(usize, *mut usize) as "nvrtcGetProgramLogSize" | "hiprtcGetProgramLogSize";
    fn log(usize, *mut u8) as "nvrtcGetProgramLog" | "hiprtcGetProgramLog";
    fn code_size(usize, *mut usize) as "nvrtcGetCUBINSize" | "hiprtcGetCodeSize";
    fn code(usize, *mut u8) as "nvrtcGetCUBIN" | "hiprtcGetCode";
});

/// A compiler library.
pub struct Rtc {
    functions: Functions,
    vendor: Vendor,
}

impl Rtc {
    /// # Safety
    /// `path` must be the vendor's compiler library.
    pub unsafe fn open(path: &Path, vendor: Vendor) -> Result<Self, libloading::Error> {
        // SAFETY: the caller's promise.
        Ok(Self { functions: unsafe { Functions::open(path, vendor) }?, vendor })
    }

    /// Machine code for the target that `options` name, which the compiler must know.
    pub fn compile(&self, name: &str, text: &str, options: &[String]) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).expect("sources and options have no NUL");
        let c_name = c_string(name);
        let text = c_string(text);
        let options = options.iter().map(|o| c_string(o)).collect::<Vec<_>>();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let api = &self.functions;
        let mut program = 0;
        // SAFETY: the strings outlive the program, each output has the size that the library gave for it, and the
        // program is destroyed once, after its last use.
        unsafe {
            let created = (api.create)(&mut program, text.as_ptr(), c_name.as_ptr(), 0, null(), null());
            self.check("starting a compilation", created)?;
            let status = (api.compile)(program, options.len() as i32, options.as_ptr());
            let (get_size, get) = if status == 0 { (api.code_size, api.code) } else { (api.log_size, api.log) };
            let mut size = 0;
            let output = self.check("sizing the compiler's output", get_size(program, &mut size)).and_then(|()| {
                let mut output = vec![0; size];
                self.check("reading the compiler's output", get(program, output.as_mut_ptr())).map(|()| output)
            });
            (api.destroy)(&mut program);
            if status == 0 {
                return output;
            }
            let log = String::from_utf8_lossy(&output?).replace('\0', "");
            Err(Error::Device(format!("{}: cannot compile {name} ({status}):\n{log}", self.vendor.kind())))
        }
    }

    /// For the status of any function of the compiler's libraries.
    pub fn check(&self, what: &str, status: i32) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(Error::Device(format!("{}: {what} failed ({status})", self.vendor.kind()))),
        }
    }
}
