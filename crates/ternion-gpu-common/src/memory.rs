//! Where a GPU's memory lies. The driver of an integrated one often does not know what the host can spare.

use std::path::Path;

/// What a GPU allocates from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Memory of its own.
    Discrete,
    /// Memory that the firmware has set aside for an integrated GPU, and that the host never sees.
    CarveOut,
    /// The host's memory, up to a limit of the driver's that takes no account of other programs or of a container.
    Mapped,
    /// All of the host's memory. The driver counts what caches files as taken.
    Unified,
}

impl Pool {
    /// That of an APU for which HIP reports `total_bytes`. The kernel gives HIP either the carve-out, less a few
    /// reserved pages, or the host's memory through GTT. If that is not known, the second is the safe guess.
    pub fn of_apu(total_bytes: u64, carve_out: Option<CarveOut>) -> Self {
        let is_reported = |it: CarveOut| (it.total - it.total / 32..=it.total).contains(&total_bytes);
        if carve_out.is_some_and(is_reported) { Self::CarveOut } else { Self::Mapped }
    }

    /// Whether the GPU is part of the processor.
    pub fn is_integrated(self) -> bool {
        self != Self::Discrete
    }

    /// The bytes that can be allocated, given what the driver calls free and what the host has available.
    pub fn available(self, driver: u64, host: u64) -> u64 {
        match self {
            Self::Discrete | Self::CarveOut => driver,
            Self::Mapped => driver.min(host),
            Self::Unified => host,
        }
    }
}

/// The bytes that the firmware has set aside for an APU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CarveOut {
    /// All of them.
    pub total: u64,
    /// Those that no program uses.
    pub free: u64,
}

impl CarveOut {
    /// For the GPU at a PCI address, such as `0000:c5:00.0`. Only Linux's amdgpu tells.
    pub fn at(pci_address: &str) -> Option<Self> {
        Self::read(&Path::new("/sys/bus/pci/devices").join(pci_address))
    }

    fn read(device: &Path) -> Option<Self> {
        let number = |file| std::fs::read_to_string(device.join(file)).ok()?.trim().parse::<u64>().ok();
        let total = number("mem_info_vram_total")?;
        Some(Self { total, free: total.saturating_sub(number("mem_info_vram_used")?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn an_apu_is_bounded_by_the_host_unless_it_allocates_from_its_carve_out() {
        let available = |pool: u64, carve_out: Option<u64>, host| {
            Pool::of_apu(pool, carve_out.map(|total| CarveOut { total, free: total })).available(pool, host)
        };
        assert_eq!(available(120 * GIB, Some(GIB / 2), 40 * GIB), 40 * GIB);
        assert_eq!(available(62 * GIB, Some(GIB / 2), 110 * GIB), 62 * GIB);
        assert_eq!(available(96 * GIB - (16 << 20), Some(96 * GIB), 20 * GIB), 96 * GIB - (16 << 20));
        // Some kernels choose GTT even beside a larger carve-out.
        assert_eq!(available(15 * GIB, Some(96 * GIB), 9 * GIB), 9 * GIB);
        assert_eq!(available(120 * GIB, None, 40 * GIB), 40 * GIB);
    }

    #[test]
    fn the_carve_out_is_read_from_the_drivers_files() {
        let device = tempfile::tempdir().unwrap();
        assert_eq!(CarveOut::read(device.path()), None);
        std::fs::write(device.path().join("mem_info_vram_total"), "536870912\n").unwrap();
        std::fs::write(device.path().join("mem_info_vram_used"), "134217728\n").unwrap();
        assert_eq!(CarveOut::read(device.path()), Some(CarveOut { total: 512 << 20, free: 384 << 20 }));
    }
}
