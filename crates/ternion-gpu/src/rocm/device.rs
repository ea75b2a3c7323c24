//! What is particular to HIP: device properties, launches, and waits that must end.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::Duration;

use ternion_gpu_common::{CarveOut, Pool, setting};
use ternion_plan::{Error, Result};

use super::Hip;
use crate::driver::{Api, Function, Geometry, Handle, Parameters, VendorDriver, call};
use crate::target::{Family, Target};

/// Compiles for 64-lane waves on a GPU that prefers 32.
const WAVE_VARIABLE: &str = "TERNION_ROCM_WAVE";
const FIRST_WITHOUT_WAVE_64: u32 = 0x1250;
/// The seconds after which a GPU that has not finished is given up.
const TIMEOUT_VARIABLE: &str = "TERNION_ROCM_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

const PARAMETER_BUFFER_POINTER: usize = 1;
const PARAMETER_BUFFER_SIZE: usize = 2;
const PARAMETER_END: usize = 3;

/// `hipDeviceProp_tR0600`, with the fields that are not needed left as bytes.
#[repr(C)]
struct Properties {
    _identity: [u8; 288],
    memory_bytes: usize,
    shared_bytes: usize,
    _registers: i32,
    wave: u32,
    _limits: [u8; 76],
    multiprocessors: u32,
    _has_timeout: i32,
    integrated: i32,
    _features: [u8; 760],
    target_name: [u8; 256],
    _rest: [u8; 56],
}
const _: () = assert!(size_of::<Properties>() == 1472 && std::mem::offset_of!(Properties, target_name) == 1160);

pub struct HipDevice {
    hip: &'static Hip,
    number: i32,
    timeout: Duration,
}

impl HipDevice {
    pub fn new(hip: &'static Hip, number: i32) -> Result<Self> {
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|time| !time.is_zero());
        let timeout = parsed(TIMEOUT_VARIABLE, "a number of seconds above zero", seconds)?;
        Ok(Self { hip, number, timeout: timeout.unwrap_or(DEFAULT_TIMEOUT) })
    }

    fn properties(&self) -> Result<Properties> {
        let Hip { api, runtime, .. } = self.hip;
        // SAFETY: any bytes are valid `Properties`, which has the size and alignment that the runtime expects.
        unsafe {
            let mut properties: Properties = std::mem::zeroed();
            call!(api, runtime.hipGetDevicePropertiesR0600((&raw mut properties).cast(), self.number))?;
            Ok(properties)
        }
    }

    /// Such as `0000:c5:00.0`.
    fn pci_address(&self) -> Result<String> {
        let Hip { api, runtime, .. } = self.hip;
        let mut text = [0u8; 32];
        // SAFETY: `text` has the length given.
        unsafe { call!(api, runtime.hipDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.number)) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Its name for the compiler, and its model.
    pub fn target(&self) -> Result<(String, Target)> {
        let properties = self.properties()?;
        let name = CStr::from_bytes_until_nul(&properties.target_name).unwrap_or_default().to_string_lossy();
        let processor = processor_number(&name)
            .ok_or_else(|| Error::Device(format!("rocm: HIP calls this GPU `{name}`, which is not a known kind")))?;
        let has = |&wave: &u32| wave == properties.wave || (wave == 64 && processor < FIRST_WITHOUT_WAVE_64);
        let wave =
            parsed(WAVE_VARIABLE, "32 or 64, on a GPU that has such waves", |text| text.parse().ok().filter(has))?;
        let target = Target {
            family: Family::Amd { processor, wave: wave.unwrap_or(properties.wave) },
            multiprocessors: properties.multiprocessors.max(1) as usize,
            shared_bytes: properties.shared_bytes,
        };
        Ok((name.into_owned(), target))
    }
}

/// The digits of `gfx90a:xnack-` or `gfx1151`, read as hexadecimal.
pub fn processor_number(name: &str) -> Option<u32> {
    let digits = name.split(':').next()?.strip_prefix("gfx")?;
    u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() > 2)
}

fn parsed<T>(variable: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(text) = setting(variable) else { return Ok(None) };
    let refusal = || Error::Invalid(format!("{variable} is `{}`, and must be {expected}", text.display()));
    parse(text.to_string_lossy().trim()).map(Some).ok_or_else(refusal)
}

impl VendorDriver for HipDevice {
    fn api(&self) -> &'static Api {
        &self.hip.api
    }

    fn make_current(&self) -> Result<()> {
        let Hip { api, runtime, .. } = self.hip;
        // SAFETY: it takes no pointer.
        unsafe { call!(api, runtime.hipSetDevice(self.number)) }
    }

    fn patience(&self) -> Option<(Duration, &'static str)> {
        Some((self.timeout, TIMEOUT_VARIABLE))
    }

    fn pool(&self) -> Result<Pool> {
        let Properties { integrated, memory_bytes, .. } = self.properties()?;
        if integrated == 0 {
            return Ok(Pool::Discrete);
        }
        Ok(Pool::of_apu(memory_bytes as u64, CarveOut::at(&self.pci_address()?)))
    }

    /// Any kernel may have all of the LDS.
    fn allow_shared(&self, _: Function, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(
        &self,
        function: Function,
        geometry: &Geometry,
        parameters: Parameters<'_>,
        stream: Handle,
    ) -> Result<()> {
        let Hip { api, runtime, .. } = self.hip;
        let Geometry { grid: [x, y], threads, shared_bytes, .. } = *geometry;
        let size = parameters.bytes.len();
        let buffer = parameters.bytes.as_ptr().expose_provenance();
        let size = (&raw const size).expose_provenance();
        let extra = [PARAMETER_BUFFER_POINTER, buffer, PARAMETER_BUFFER_SIZE, size, PARAMETER_END];
        let kernel = function.0;
        let extra = extra.as_ptr();
        // SAFETY: everything pointed to outlives the call, which copies it. The rest is the caller's promise.
        unsafe {
            call!(
                api,
                runtime.hipModuleLaunchKernel(kernel, x, y, 1, threads, 1, 1, shared_bytes, stream, null_mut(), extra)
            )
        }
    }
}

#[test]
fn a_targets_name_gives_its_number() {
    let names = ["gfx1151", "gfx1201", "gfx942:sramecc+:xnack-", "gfx90a", "gfx", "gfx11", "sm_90", ""];
    assert_eq!(
        names.map(processor_number),
        [Some(0x1151), Some(0x1201), Some(0x942), Some(0x90a), None, None, None, None]
    );
}
