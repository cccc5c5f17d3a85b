//! Makes freed memory leave the process, so that a budget of allocations bounds what is resident.
//!
//! glibc keeps up to 64 MiB of freed memory in each of its arenas, and has eight arenas for each
//! core. Other allocators return memory without being asked.

#![cfg_attr(
    all(target_os = "linux", target_env = "gnu"),
    expect(unsafe_code, reason = "glibc's allocator is set through its C functions")
)]

/// Bounds the free memory that the allocator keeps at the end of each arena.
pub fn limit_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for parameter in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: The call takes the allocator's lock, and changes only where later blocks come from.
        unsafe { libc::mallopt(parameter, 1 << 20) };
    }
}

/// Returns the free pages between the allocator's blocks to the system.
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: The call locks each arena in turn, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0);
    }
}
