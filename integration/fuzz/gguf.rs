//! Fuzzes the GGUF reader, and what is made of a header: the spec and the tokenizer.

#![no_main]

mod seeds;

use covey_formats::{GgufFile, Header};
use covey_model::{Spec, Synthetic};
use covey_text::Tokenizer;

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| read(bytes));

fn write_seeds() {
    seeds::write(
        Synthetic::every_family().filter_map(|recipe| Some(recipe.header().ok()?.encode())),
    );
}

fn read(bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, bytes).expect("a temporary file");
    GgufFile::open(&file).ok();
    let Ok(header) = Header::parse(bytes) else { return };
    let again = Header::parse(&header.encode()).expect("a header that was read");
    assert_eq!(again.encode(), header.encode());
    if let Ok(spec) = Spec::from_header(&header) {
        spec.stage_extents(&header, 0..spec.layers.len());
    }
    if let Ok(tokenizer) = Tokenizer::from_metadata(&header.metadata) {
        tokenizer.decode(&tokenizer.encode_prompt("Héllo, <s> 1234\n"));
    }
}
