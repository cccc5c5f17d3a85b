//! Memory for weights and caches. Most weights are smaller than a huge page, so on Linux they are cut
//! one after another from large mappings, and each gives its own pages back when dropped.

use std::cell::RefCell;
use std::io;

use covey_backend::BackendError;
#[cfg(target_os = "linux")]
pub use linux::{Arena, Region};
use memmap2::MmapMut;
#[cfg(not(target_os = "linux"))]
pub use other::{Arena, Region};

/// Takes memory for a weight. Each thread has its own arena, so that layers which are loaded side by
/// side share no huge pages, and each can be freed without splitting the others'.
pub fn take(bytes: usize) -> io::Result<Region> {
    thread_local! {
        static ARENA: RefCell<Arena> = RefCell::default();
    }
    ARENA.with_borrow_mut(|arena| arena.take(bytes))
}

/// Maps zeroed memory, which becomes resident only once it is written. The start of the mapping is
/// on small pages, so that short sequences take little memory.
pub fn reserve(bytes: u64) -> Result<MmapMut, BackendError> {
    let mapped = usize::try_from(bytes).ok().and_then(|len| MmapMut::map_anon(len).ok());
    let mapped = mapped.ok_or(BackendError::OutOfMemory { bytes })?;
    #[cfg(target_os = "linux")]
    if let Some(rest) = mapped.len().checked_sub(linux::SMALL_PAGE_PREFIX_BYTES) {
        // Where the advice is refused, pages are small.
        mapped.advise_range(memmap2::Advice::HugePage, linux::SMALL_PAGE_PREFIX_BYTES, rest).ok();
    }
    Ok(mapped)
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no library unmaps a part of a mapping")]
mod linux {
    use std::ops::{Deref, DerefMut};
    use std::ptr::{self, NonNull};
    use std::{io, slice};

    pub const SMALL_PAGE_PREFIX_BYTES: usize = 1 << 20;
    const MAPPING_BYTES: usize = 256 << 20;

    /// Whole pages of memory that this value alone owns. They start zeroed.
    #[derive(Debug)]
    pub struct Region {
        start: NonNull<u8>,
        len: usize,
    }

    // SAFETY: a region owns its bytes, as a `Box<[u8]>` does.
    unsafe impl Send for Region {}
    // SAFETY: a shared reference gives only read access to the bytes that the region owns.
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
        fn split_off_front(&mut self, len: usize) -> Option<Self> {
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

    /// An allocator of regions. It holds what is left of its latest mapping.
    #[derive(Debug, Default)]
    pub struct Arena(Option<Region>);

    impl Arena {
        /// Returns the size of the region that a request for `bytes` gets.
        pub fn rounded(bytes: usize) -> usize {
            // SAFETY: `sysconf` only reads a setting.
            bytes.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
        }

        pub fn take(&mut self, bytes: usize) -> io::Result<Region> {
            let len = Self::rounded(bytes);
            loop {
                match self.0.as_mut().and_then(|rest| rest.split_off_front(len)) {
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
        /// Returns the size of the region that a request for `bytes` gets, assuming the largest
        /// usual page size.
        pub fn rounded(bytes: usize) -> usize {
            bytes.next_multiple_of(16 << 10)
        }

        pub fn take(&mut self, bytes: usize) -> std::io::Result<Region> {
            Region::map_anon(bytes)
        }
    }
}
