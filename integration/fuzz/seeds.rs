//! A fuzzer's first inputs, which it makes itself.

/// Writes them into the corpus, which is the first argument if that is a folder.
pub fn write(seeds: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = std::env::args_os().nth(1).map(std::path::PathBuf::from);
    let Some(corpus) = corpus.filter(|path| path.is_dir()) else { return };
    for (index, seed) in seeds.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), seed).expect("a writable corpus");
    }
}
