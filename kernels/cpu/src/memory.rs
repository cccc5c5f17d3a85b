//! Memory for weights and caches. Most weights are smaller than a huge page, so on Linux they are cut
//! one after another from large mappings, and each gives its own pages back when dropped.

use covey_backend::BackendError;
#[cfg(target_os = "linux")]
pub use linux::{Arena, Region};
use memmap2::MmapMut;
#[cfg(not(target_os = "linux"))]
pub use other::{Arena, Region};

/// Zeroes, which take memory only once written. The start is on small pages, so that short sequences
/// take little.
pub fn reserve(bytes: u64) -> Result<MmapMut, BackendError> {
    let mapped = usize::try_from(bytes).ok().and_then(|len| MmapMut::map_anon(len).ok());
    let mapped = mapped.ok_or(BackendError::OutOfMemory { bytes })?;
    #[cfg(target_os = "linux")]
    if let Some(rest) = mapped.len().checked_sub(linux::SMALL_BYTES) {
        // Where the advice is refused, pages are small.
        mapped.advise_range(memmap2::Advice::HugePage, linux::SMALL_BYTES, rest).ok();
    }
    Ok(mapped)
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no library unmaps a part of a mapping")]
mod linux {
    use std::ops::{Deref, DerefMut};
    use std::ptr::{self, NonNull};
    use std::{io, slice};

    pub const SMALL_BYTES: usize = 1 << 20;
    const MAPPING_BYTES: usize = 256 << 20;

    /// Whole pages that this value alone owns, zeroed at first.
    #[derive(Debug)]
    pub struct Region {
        start: NonNull<u8>,
        len: usize,
    }

    // SAFETY: a region owns its bytes, as a `Box<[u8]>` does.
    unsafe impl Send for Region {}
    // SAFETY: as above.
    unsafe impl Sync for Region {}

    impl Region {
        fn map(len: usize) -> io::Result<Self> {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous mapping aliases nothing.
            let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
            let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED);
            let start = start.ok_or_else(io::Error::last_os_error)?;
            // SAFETY: the advice changes no contents. Where it is refused, pages are small.
            unsafe { libc::madvise(start.as_ptr(), len, libc::MADV_HUGEPAGE) };
            Ok(Self { start: start.cast(), len })
        }

        /// Splits off the first `len` bytes, which are whole pages.
        fn cut(&mut self, len: usize) -> Option<Self> {
            let start = self.start;
            self.len = self.len.checked_sub(len)?;
            // SAFETY: `len` is within the region.
            self.start = unsafe { start.add(len) };
            Some(Self { start, len })
        }
    }

    impl Deref for Region {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            // SAFETY: the bytes are mapped, initialised and owned.
            unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
        }
    }

    impl DerefMut for Region {
        fn deref_mut(&mut self) -> &mut [u8] {
            // SAFETY: the bytes are mapped, initialised and owned.
            unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
        }
    }

    impl Drop for Region {
        fn drop(&mut self) {
            if self.len > 0 {
                // SAFETY: no other region has any of these pages.
                unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
            }
        }
    }

    /// What is left of the latest mapping.
    #[derive(Debug, Default)]
    pub struct Arena(Option<Region>);

    impl Arena {
        /// The size of the region that a request gets.
        pub fn rounded(bytes: usize) -> usize {
            // SAFETY: it only reads a setting.
            bytes.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
        }

        pub fn take(&mut self, bytes: usize) -> io::Result<Region> {
            let len = Self::rounded(bytes);
            loop {
                match self.0.as_mut().and_then(|rest| rest.cut(len)) {
                    Some(region) => return Ok(region),
                    None => self.0 = Some(Region::map(len.max(MAPPING_BYTES))?),
                }
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    pub type Region = memmap2::MmapMut;

    #[derive(Debug, Default)]
    pub struct Arena(());

    impl Arena {
        /// The size of the region that a request gets, with the largest usual page.
        pub fn rounded(bytes: usize) -> usize {
            bytes.next_multiple_of(16 << 10)
        }

        pub fn take(&mut self, bytes: usize) -> std::io::Result<Region> {
            Region::map_anon(bytes)
        }
    }
}
