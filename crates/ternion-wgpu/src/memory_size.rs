//! How much memory a GPU has, which wgpu does not say.

use ternion_gpu_common::CarveOut;
use wgpu::{Adapter, DeviceType};

pub use self::platform::total;

/// What can still be allocated, when this process has `in_use`.
pub fn available(adapter: &Adapter, in_use: u64) -> u64 {
    let budget = platform::free(adapter).unwrap_or_else(|| total(adapter).saturating_sub(in_use));
    // macOS and Windows set an integrated GPU's budget themselves. On Linux the driver does, and may take no account of
    // other programs or of a container.
    if !cfg!(target_os = "linux") {
        return budget;
    }
    let info = adapter.get_info();
    within_host(budget, info.device_type, CarveOut::at(&info.device_pci_bus_id), ternion_host::memory().available)
}

/// Unlike HIP, Vulkan draws on both an APU's carve-out and the host's memory.
fn within_host(budget: u64, device_type: DeviceType, carve_out: Option<CarveOut>, host: u64) -> u64 {
    match device_type {
        DeviceType::IntegratedGpu | DeviceType::Cpu => budget.min(host + carve_out.map_or(0, |it| it.free)),
        DeviceType::DiscreteGpu | DeviceType::VirtualGpu | DeviceType::Other => budget,
    }
}

#[cfg(not(target_vendor = "apple"))]
mod platform {
    use ash::vk;
    use wgpu::Adapter;

    pub fn total(adapter: &Adapter) -> u64 {
        main_heap(adapter).map_or(0, |(size, _)| size)
    }

    /// `None` if the driver does not keep count.
    pub fn free(adapter: &Adapter) -> Option<u64> {
        main_heap(adapter)?.1
    }

    /// The size of the largest heap that is local to the device, and what is left of its budget.
    fn main_heap(adapter: &Adapter) -> Option<(u64, Option<u64>)> {
        // SAFETY: the handles are only queried, while the guard keeps them alive.
        let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let instance = adapter.shared_instance();
        let device = adapter.raw_physical_device();
        // SAFETY: the device is this instance's.
        let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
        let has_budget = instance.instance_api_version() >= vk::API_VERSION_1_1
            && adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
        let left = has_budget.then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the instance has this function, and the device the extension, as checked above.
            unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut properties) };
            budget.heap_budget[index].saturating_sub(budget.heap_usage[index])
        });
        Some((heap.size, left))
    }
}

#[cfg(target_vendor = "apple")]
mod platform {
    use objc2_metal::MTLDevice;
    use wgpu::Adapter;

    pub fn total(adapter: &Adapter) -> u64 {
        sizes(adapter).map_or(0, |[total, _]| total)
    }

    pub fn free(adapter: &Adapter) -> Option<u64> {
        sizes(adapter).map(|[total, used]| total.saturating_sub(used))
    }

    /// What the GPU may use without paging, and what this process has taken of it.
    fn sizes(adapter: &Adapter) -> Option<[u64; 2]> {
        // SAFETY: the device is only queried, while the guard keeps it alive.
        let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
        let device = adapter.raw_device();
        Some([device.recommendedMaxWorkingSetSize(), device.currentAllocatedSize() as u64])
    }
}

#[test]
fn an_integrated_gpu_gets_no_more_than_the_host_and_its_carve_out_have() {
    assert_eq!(within_host(80, DeviceType::IntegratedGpu, None, 20), 20);
    assert_eq!(within_host(80, DeviceType::IntegratedGpu, Some(CarveOut { total: 32, free: 30 }), 20), 50);
    assert_eq!(within_host(80, DeviceType::IntegratedGpu, Some(CarveOut { total: 96, free: 90 }), 20), 80);
    assert_eq!(within_host(80, DeviceType::DiscreteGpu, None, 20), 80);
}
