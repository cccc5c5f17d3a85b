//! Measures the rate at which experts come from a disk.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    time::Instant,
};

use covey_formats::{Advice, advise, read_at};

const PROBE_BYTES: u64 = 32 << 20;
const READ_BYTES: usize = 512 << 10;

/// This rate is assumed of a disk that cannot be written to.
const ASSUMED_BYTES_PER_SECOND: f64 = 3e8;

/// Where the system does not drop a file from its cache, the probe reads memory, so its
/// result is capped.
const MAX_BYTES_PER_SECOND: f64 = 3e9;

/// Writes a nameless file in `folder`, and times reading it back. It blocks for a moment.
pub(crate) fn disk_bytes_per_second(folder: &Path) -> f64 {
    let rate = probe(folder).inspect_err(|error| {
        tracing::warn!("cannot time the disk of {}: {error}", folder.display());
    });
    rate.map_or(ASSUMED_BYTES_PER_SECOND, |rate| rate.min(MAX_BYTES_PER_SECOND))
}

fn probe(folder: &Path) -> io::Result<f64> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::tempfile_in(folder)?;
    let mut piece = vec![0; READ_BYTES];
    // A file system may compress what is not random.
    rand::fill(&mut piece[..]);
    let offsets = || (0..PROBE_BYTES).step_by(READ_BYTES);
    offsets().try_for_each(|_| file.write_all(&piece))?;
    file.sync_data()?;
    advise(&file, 0..PROBE_BYTES, Advice::DontNeed);

    let start = Instant::now();
    for at in offsets() {
        advise(&file, at..at + READ_BYTES as u64, Advice::WillNeed);
    }
    offsets().try_for_each(|at| read_at(&file, at, &mut piece))?;
    Ok(PROBE_BYTES as f64 / start.elapsed().as_secs_f64())
}
