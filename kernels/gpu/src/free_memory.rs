//! How much of an adapter's memory is free. wgpu does not report this, so it comes from Vulkan.

/// Returns the free memory of the adapter's largest device-local heap, if it is a Vulkan adapter.
#[cfg(any(windows, target_os = "linux"))]
#[expect(unsafe_code, reason = "it calls the driver")]
pub(crate) fn free_bytes(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::{ext, vk};

    // SAFETY: nothing is destroyed through the handle, and the guard keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let shared = adapter.shared_instance();
    let physical = adapter.raw_physical_device();
    let capabilities = adapter.physical_device_capabilities();
    if shared.instance_api_version().min(capabilities.properties().api_version)
        < vk::API_VERSION_1_1
    {
        return None;
    }
    let has_budget = capabilities.supports_extension(ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut answer = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        answer = answer.push_next(&mut budget);
    }
    // SAFETY: the device is this instance's, both have Vulkan 1.1, and the extension's structure is
    // in the chain only if the device has the extension.
    unsafe { shared.raw_instance().get_physical_device_memory_properties2(physical, &mut answer) };
    let memory = answer.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    let left = budget.heap_budget[index].saturating_sub(budget.heap_usage[index]);
    Some(if has_budget { left } else { heap.size })
}

#[cfg(not(any(windows, target_os = "linux")))]
pub(crate) fn free_bytes(_: &wgpu::Adapter) -> Option<u64> {
    None
}
