//! Finds an installation of HIP, and sets its compiler up for a GPU.

use std::env;
use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ternion_gpu_common::setting;
use ternion_plan::{BackendKind, Error, Result};

use crate::bindings::{bindings, entries, python_packages};
use crate::compiler::Toolchain;
use crate::driver::{Api, Handle};
use crate::rtc::Rtc;
use crate::source::kernel_file;
use crate::target::{Family, Vendor};

/// Names the folder of the libraries, in place of the search.
const FOLDER_VARIABLE: &str = "TERNION_HIP";
/// Before 6.3, hipRTC cannot leave out its own header.
const OLDEST_VERSION: i32 = 60_300_000;
/// The kernel driver's node, which a machine has only with an AMD GPU.
const DRIVER_NODE: &str = "/dev/kfd";

bindings!(Runtime {
    fn hipSetDevice(i32);
    fn hipDeviceGetPCIBusId(*mut c_char, i32, i32);
    fn hipGetDevicePropertiesR0600(*mut c_void, i32);
    fn hipModuleLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, *const usize);
});

// The library through which hipRTC reaches LLVM.
bindings!(Comgr {
    fn amd_comgr_get_isa_count(*mut usize);
    fn amd_comgr_get_isa_name(usize, *mut *const c_char);
});

/// The libraries of one installation, which stay loaded.
pub struct Hip {
    pub api: Api,
    pub runtime: Runtime,
    /// Such as `6.3.42134`.
    pub version: String,
    rtc: Arc<Rtc>,
    comgr: Comgr,
}

impl Hip {
    /// [`Error::Unavailable`] means that the machine has no AMD GPU to speak of.
    pub fn get() -> Result<&'static Self> {
        static HIP: OnceLock<Result<Hip, String>> = OnceLock::new();
        HIP.get_or_init(Self::find).as_ref().map_err(|reason| {
            match setting(FOLDER_VARIABLE).is_some() || Path::new(DRIVER_NODE).exists() {
                true => Error::Device(format!("rocm: {reason}")),
                false => Error::Unavailable { backend: BackendKind::Rocm, reason: reason.clone() },
            }
        })
    }

    /// Starts the runtime. A GPU that the kernel's driver has and HIP does not see is worth more than `Unavailable`.
    pub fn init(&self) -> Result<()> {
        let outcome = self.api.init();
        let Err(Error::Unavailable { .. }) = outcome else { return outcome };
        Err(Error::Device(match File::options().read(true).write(true).open(DRIVER_NODE) {
            Err(why) if why.kind() == ErrorKind::NotFound => return outcome,
            Err(why) => format!("rocm: cannot open {DRIVER_NODE}: {why}; only the `render` group may use AMD GPUs"),
            Ok(_) => format!(
                "rocm: HIP {} sees no GPU; it may be too old for this one, or HIP_VISIBLE_DEVICES may hide it",
                self.version
            ),
        }))
    }

    fn find() -> Result<Self, String> {
        if !cfg!(target_os = "linux") {
            return Err("this back end needs Linux".into());
        }
        let chosen = setting(FOLDER_VARIABLE).map(PathBuf::from);
        let folders = chosen.clone().map_or_else(folders, |folder| vec![folder.join("lib"), folder]);
        let runtime = |folder: &Path, major| folder.join(format!("libamdhip64.so.{major}"));
        let mut installations = folders.iter().flat_map(|folder| [(folder, 7), (folder, 6)]);
        // Only the first is tried, since two runtimes cannot share a process.
        let Some((folder, major)) = installations.find(|&(folder, major)| runtime(folder, major).is_file()) else {
            return Err(match chosen {
                Some(folder) => format!("{FOLDER_VARIABLE} is {}, and HIP 6 or 7 is not there", folder.display()),
                None => format!(
                    "HIP was not found; install ROCm 6.3 or later, or set {FOLDER_VARIABLE} to the folder of libamdhip64"
                ),
            });
        };
        let runtime = runtime(folder, major);
        let comgr = folder.join(if folder.join("libamd_comgr.so.3").is_file() {
            "libamd_comgr.so.3"
        } else {
            "libamd_comgr.so.2"
        });
        // SAFETY: these are the names of AMD's libraries.
        let open = || unsafe {
            let api = Api::open(&runtime, Vendor::Amd)?;
            let comgr = Comgr::open(&comgr)?;
            let rtc = Rtc::open(&folder.join(format!("libhiprtc.so.{major}")), Vendor::Amd)?;
            Ok((api, Runtime::open(&runtime)?, Arc::new(rtc), comgr))
        };
        let (api, runtime, rtc, comgr) = open().map_err(|why: libloading::Error| {
            let cause = std::error::Error::source(&why).map_or(why.to_string(), ToString::to_string);
            format!("HIP in {} cannot be loaded: {cause}; {FOLDER_VARIABLE} picks another", folder.display())
        })?;
        let number = api.version().map_err(|why| why.to_string())?;
        let version = format!("{}.{}.{}", number / 10_000_000, number / 100_000 % 100, number % 100_000);
        if number < OLDEST_VERSION {
            return Err(format!("HIP {version} in {} is too old; install ROCm 6.3 or later", folder.display()));
        }
        Ok(Self { api, runtime, version, rtc, comgr })
    }

    /// For a target as HIP names it, such as `gfx942:sramecc+:xnack-`. One that the compiler does not know is refused
    /// here, since compiling for it would crash the process.
    pub fn toolchain(&self, name: &str, family: Family) -> Result<Toolchain> {
        let Family::Amd { processor: number, wave } = family else {
            unreachable!("HIP is asked only about AMD's GPUs")
        };
        let processor = name.split(':').next().unwrap_or(name);
        let compiler = format!("hipRTC {}", self.version);
        if number < 0x900 {
            return Err(Error::Device(format!("rocm: this GPU is {processor}, and Ternion needs gfx900 or later")));
        }
        if !self.knows(processor)? {
            return Err(Error::Device(format!(
                "rocm: {compiler} cannot compile for {processor}; install a newer ROCm, or set {FOLDER_VARIABLE} to one"
            )));
        }
        // Parsing hipRTC's own header takes longer than compiling most kernels, so `hip.cuh` stands in for it.
        let options = ["-O3", "-std=c++17", "--hiprtc-no-builtin-header", "-nogpuinc"].map(String::from);
        let width = (wave == 64).then(|| "-mwavefrontsize64".into());
        Ok(Toolchain {
            rtc: self.rtc.clone(),
            options: [format!("--offload-arch={name}")].into_iter().chain(options).chain(width).collect(),
            platform: kernel_file!("hip.cuh"),
            target: format!("{name} wave{wave}"),
            compiler,
        })
    }

    fn knows(&self, processor: &str) -> Result<bool> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        let status = unsafe { (self.comgr.amd_comgr_get_isa_count)(&mut count) };
        self.rtc.check("counting the compiler's targets", status)?;
        for index in 0..count {
            let mut name = std::ptr::null();
            // SAFETY: on success the library points `name` at a static C string.
            let name = unsafe {
                self.rtc
                    .check("naming the compiler's targets", (self.comgr.amd_comgr_get_isa_name)(index, &mut name))?;
                CStr::from_ptr(name)
            };
            if name.to_bytes().strip_prefix(b"amdgcn-amd-amdhsa--") == Some(processor.as_bytes()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Where to look: what the environment names, AMD's packages, the system's, and Python's.
fn folders() -> Vec<PathBuf> {
    let roots = ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let named = roots.map(|root| root.join("lib")).chain(env::split_paths(&loader_path));
    let versioned = [entries("/opt".as_ref(), "rocm-"), entries("/opt/rocm".as_ref(), "core-")].concat();
    let packaged = [PathBuf::from("/opt/rocm")].into_iter().chain(versioned.into_iter().rev());
    let system = [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let wheels = python_packages().map(|site| site.join("_rocm_sdk_core/lib"));
    let all = named.chain(packaged.map(|root| root.join("lib"))).chain(system.map(PathBuf::from)).chain(wheels);
    all.filter(|folder| folder.is_absolute()).collect()
}
