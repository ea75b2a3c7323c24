//! NVRTC, the compiler library. It needs no GPU.

use std::env;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr::null;

use ternion_plan::{Error, Result};

use super::bindings;
use crate::target::Target;

/// Names the library, or its folder, in place of the search.
const PATH_VARIABLE: &str = "TERNION_NVRTC";

bindings!(Api {
    fn nvrtcVersion(*mut i32, *mut i32);
    fn nvrtcGetNumSupportedArchs(*mut i32);
    fn nvrtcGetSupportedArchs(*mut i32);
    fn nvrtcCreateProgram(*mut usize, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char);
    fn nvrtcDestroyProgram(*mut usize);
    fn nvrtcCompileProgram(usize, i32, *const *const c_char);
    fn nvrtcGetProgramLogSize(usize, *mut usize);
    fn nvrtcGetProgramLog(usize, *mut u8);
    fn nvrtcGetCUBINSize(usize, *mut usize);
    fn nvrtcGetCUBIN(usize, *mut u8);
});

pub struct Nvrtc {
    api: Api,
    version: String,
    _builtins: Vec<libloading::Library>,
}

impl Nvrtc {
    /// Finds a compiler whose code a driver of this version can load: one of the same major version, or of 12.
    pub fn find(driver_version: i32) -> Result<Self> {
        let driver_major = driver_version / 1000;
        let names = (12..=driver_major).rev().map(|major| match cfg!(windows) {
            true => format!("nvrtc64_{major}0_0.dll"),
            false => format!("libnvrtc.so.{major}"),
        });
        if let Some(chosen) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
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
        // NVRTC opens its builtins by name alone, which outside the loader's path works only if they are loaded already.
        let beside =
            path.is_file().then(|| entries(path.parent()?, "nvrtc-builtins").into()).flatten().unwrap_or_else(Vec::new);
        // SAFETY: these are the names of NVIDIA's libraries, or the user has said that the file is NVRTC.
        let (builtins, api) = unsafe {
            let builtins = beside.iter().filter_map(|path| libloading::Library::new(path.as_os_str()).ok());
            (builtins.collect(), Api::open(path).ok()?)
        };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to live integers.
        check("nvrtcVersion", unsafe { (api.nvrtcVersion)(&mut major, &mut minor) }).ok()?;
        Some(Self { api, version: format!("{major}.{minor}"), _builtins: builtins })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn require_support(&self, target: Target) -> Result<()> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        check("nvrtcGetNumSupportedArchs", unsafe { (self.api.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut known = vec![0; count as usize];
        // SAFETY: the vector has the length that the library asked for.
        check("nvrtcGetSupportedArchs", unsafe { (self.api.nvrtcGetSupportedArchs)(known.as_mut_ptr()) })?;
        let (version, architecture) = (&self.version, target.architecture());
        match target.capability {
            ..70 => Err(Error::Device(format!("cuda: this GPU is {architecture}, and Ternion needs sm_70 or later"))),
            capability if known.contains(&(capability as i32)) => Ok(()),
            _ => Err(Error::Device(format!(
                "cuda: NVRTC {version} cannot compile for {architecture}; set {PATH_VARIABLE} to a version that can"
            ))),
        }
    }

    /// Machine code for the target that `options` name.
    pub fn compile(&self, name: &str, text: &str, options: &[String]) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).expect("sources and options have no NUL");
        let (c_name, text, options) =
            (c_string(name), c_string(text), options.iter().map(|o| c_string(o)).collect::<Vec<_>>());
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, 0);
        // SAFETY: the strings outlive the program, each output has the size that the library gave for it, and the
        // program is destroyed once, after its last use.
        unsafe {
            let created = (api.nvrtcCreateProgram)(&mut program, text.as_ptr(), c_name.as_ptr(), 0, null(), null());
            check("nvrtcCreateProgram", created)?;
            let status = (api.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            let (get_size, get) = match status {
                0 => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            let mut size = 0;
            let output = check("sizing NVRTC's output", get_size(program, &mut size)).and_then(|()| {
                let mut output = vec![0; size];
                check("reading NVRTC's output", get(program, output.as_mut_ptr())).map(|()| output)
            });
            (api.nvrtcDestroyProgram)(&mut program);
            if status == 0 {
                return output;
            }
            let log = String::from_utf8_lossy(&output?).replace('\0', "");
            Err(Error::Device(format!("cuda: NVRTC {} cannot compile {name} ({status}):\n{log}", self.version)))
        }
    }
}

fn check(what: &str, status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Device(format!("cuda: {what} failed ({status})"))) }
}

/// The entries of `folder` whose names contain `part`.
fn entries(folder: &Path, part: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().contains(part)).map(|entry| entry.path()).collect()
}

/// Where to look: the loader's own path, toolkits, and the packages of each Python on `PATH` and of the user.
fn folders() -> Vec<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits =
        toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)).filter(|root| root.is_absolute());
    let toolkits = toolkits.flat_map(|root| ["lib64", "lib", "bin", "bin/x64"].map(|folder| root.join(folder)));

    let search_path = env::var_os("PATH").unwrap_or_default();
    let prefixes = env::split_paths(&search_path)
        .filter_map(|bin| Some(bin.parent()?.to_owned()))
        .filter(|prefix| prefix.is_absolute());
    let prefixes = prefixes.chain(dirs::home_dir().map(|home| home.join(".local")));
    let pythons =
        prefixes.flat_map(|prefix| [entries(&prefix.join("lib"), "python3"), vec![prefix.join("Lib")]].concat());
    let packages =
        pythons.flat_map(|python| entries(&python, "-packages")).flat_map(|site| entries(&site.join("nvidia"), "cu"));
    let packages = packages.flat_map(|package| ["lib", "bin", "bin/x86_64"].map(|folder| package.join(folder)));
    [PathBuf::new()].into_iter().chain(toolkits.chain(packages).filter(|folder| folder.is_dir())).collect()
}
