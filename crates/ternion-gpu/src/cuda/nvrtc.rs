//! Finds NVRTC, and sets it up for a GPU.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ternion_gpu_common::setting;
use ternion_plan::{Error, Result};

use crate::bindings::{bindings, entries, python_packages};
use crate::compiler::Toolchain;
use crate::rtc::Rtc;
use crate::source::kernel_file;
use crate::target::Vendor;

/// Names the library, or its folder, in place of the search.
const PATH_VARIABLE: &str = "TERNION_NVRTC";

bindings!(Queries {
    fn nvrtcVersion(*mut i32, *mut i32);
    fn nvrtcGetNumSupportedArchs(*mut i32);
    fn nvrtcGetSupportedArchs(*mut i32);
});

pub struct Nvrtc {
    rtc: Rtc,
    queries: Queries,
    version: String,
}

impl Nvrtc {
    /// Finds a compiler whose code a driver of this version can load: one of the same major version, or of 12.
    pub fn find(driver_version: i32) -> Result<Self> {
        let driver_major = driver_version / 1000;
        let names = (12..=driver_major).rev().map(|major| match cfg!(windows) {
            true => format!("nvrtc64_{major}0_0.dll"),
            false => format!("libnvrtc.so.{major}"),
        });
        if let Some(chosen) = setting(PATH_VARIABLE).map(PathBuf::from) {
            let found = names.map(|name| chosen.join(name)).chain([chosen.clone()]).find_map(|path| Self::open(&path));
            return found.ok_or_else(|| {
                Error::Device(format!(
                    "cuda: {PATH_VARIABLE} is {}, and no NVRTC for this driver is there",
                    chosen.display()
                ))
            });
        }
        let folders = folders();
        let mut paths = names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name)));
        paths.find_map(|path| Self::open(&path)).ok_or_else(|| {
            let package = if driver_major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            Error::Device(format!(
                "cuda: the kernel compiler NVRTC was not found; install the CUDA toolkit or `pip install {package}`, \
                 or set {PATH_VARIABLE} to its folder"
            ))
        })
    }

    fn open(path: &Path) -> Option<Self> {
        // NVRTC opens its builtins by name alone, which outside the loader's path works only if they stay loaded.
        let beside = path.parent().filter(|_| path.is_file()).map(|folder| entries(folder, "nvrtc-builtins"));
        // SAFETY: these are the names of NVIDIA's libraries, or the user has said that the file is NVRTC.
        let (rtc, queries) = unsafe {
            beside.iter().flatten().for_each(|path| std::mem::forget(libloading::Library::new(path.as_os_str())));
            (Rtc::open(path, Vendor::Nvidia).ok()?, Queries::open(path).ok()?)
        };
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the pointers are to live integers.
        rtc.check("nvrtcVersion", unsafe { (queries.nvrtcVersion)(&mut major, &mut minor) }).ok()?;
        Some(Self { rtc, queries, version: format!("NVRTC {major}.{minor}") })
    }

    /// For a compute capability, such as 90.
    pub fn toolchain(self, capability: u32) -> Result<Toolchain> {
        let (Self { rtc, queries, version }, mut count) = (self, 0);
        // SAFETY: the pointer is to a live integer.
        rtc.check("nvrtcGetNumSupportedArchs", unsafe { (queries.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut known = vec![0; count as usize];
        // SAFETY: the vector has the length that the library asked for.
        rtc.check("nvrtcGetSupportedArchs", unsafe { (queries.nvrtcGetSupportedArchs)(known.as_mut_ptr()) })?;
        let target = format!("sm_{capability}");
        if capability < 70 {
            return Err(Error::Device(format!("cuda: this GPU is {target}, and Ternion needs sm_70 or later")));
        }
        if !known.contains(&(capability as i32)) {
            return Err(Error::Device(format!(
                "cuda: {version} cannot compile for {target}; set {PATH_VARIABLE} to a version that can"
            )));
        }
        // The suffix allows the instructions that only this generation has.
        let architecture = format!("--gpu-architecture={target}{}", if capability == 90 { "a" } else { "" });
        Ok(Toolchain {
            rtc: Arc::new(rtc),
            options: vec![architecture, "--std=c++17".into(), "--device-as-default-execution-space".into()],
            platform: kernel_file!("cuda.cuh"),
            target,
            compiler: version,
        })
    }
}

/// Where to look: the loader's own path, toolkits, and Python's packages.
fn folders() -> Vec<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits =
        toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)).filter(|root| root.is_absolute());
    let toolkits = toolkits.flat_map(|root| ["lib64", "lib", "bin", "bin/x64"].map(|folder| root.join(folder)));
    let packages = python_packages().flat_map(|site| entries(&site.join("nvidia"), "cu"));
    let packages = packages.flat_map(|package| ["lib", "bin", "bin/x86_64"].map(|folder| package.join(folder)));
    [PathBuf::new()].into_iter().chain(toolkits.chain(packages).filter(|folder| folder.is_dir())).collect()
}
