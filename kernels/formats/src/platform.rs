//! The ways of reading a file that differ among systems.

use std::{fs::File, io, ops::Range};

/// Fills `out` from `offset` of a file that other threads may be reading too.
#[cfg(unix)]
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from `offset` of a file that other threads may be reading too.
#[cfg(windows)]
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        let at = offset + done as u64;
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], at)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

/// Advice on whether some bytes of a file belong in the system's page cache, as in `posix_fadvise`.
#[derive(Clone, Copy, Debug)]
pub enum Advice {
    /// The system should start to read these bytes, and no others.
    WillNeed,
    /// The system should drop these bytes from its cache.
    DontNeed,
}

/// Gives the system advice on a range of a file. If the advice is refused, only speed suffers.
#[cfg(target_os = "linux")]
pub fn advise(file: &File, bytes: Range<u64>, advice: Advice) {
    use rustix::fs::{self, fadvise};
    let advice = match advice {
        Advice::WillNeed => fs::Advice::WillNeed,
        Advice::DontNeed => fs::Advice::DontNeed,
    };
    // A length of zero would mean the rest of the file.
    if let Some(len) = std::num::NonZero::new(bytes.end.saturating_sub(bytes.start)) {
        fadvise(file, bytes.start, Some(len), advice).ok();
    }
}

/// Does nothing, since only Linux takes this advice.
#[cfg(not(target_os = "linux"))]
pub fn advise(_file: &File, _bytes: Range<u64>, _advice: Advice) {}
