//! Tests of headers and files, both sound and damaged.

use std::fs;

use covey_formats::{
    BlockType, FormatError, GgufFile, Header, Metadata, Strings, TensorInfo, TensorSource, Writer,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

pub fn metadata() -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", "llama");
    metadata.insert("small", 7u8);
    metadata.insert("negative", -3i64);
    metadata.insert("real", 0.5f64);
    metadata.insert("flag", true);
    metadata.insert("tokens", ["", "é", "a b"].into_iter().collect::<Strings>());
    metadata.insert("scores", vec![1.5f32, -2.0]);
    metadata.insert("kinds", vec![1i32, 3]);
    metadata.insert("flags", vec![true, false]);
    metadata
}

fn header() -> Header {
    let tensors = vec![
        TensorInfo::new("first", BlockType::Q8_0, [32, 3]),
        TensorInfo::new("other", BlockType::F32, [5]),
    ];
    Header::new(metadata(), tensors).unwrap()
}

fn contents(tensor: &TensorInfo) -> Vec<u8> {
    (0..tensor.bytes()).map(|i| (i + tensor.offset + 1) as u8).collect()
}

fn file_bytes(header: &Header) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut writer = Writer::create(&path, header).unwrap();
    for tensor in &header.tensors {
        for piece in contents(tensor).chunks(7) {
            writer.write(piece).unwrap();
        }
    }
    writer.finish().unwrap();
    fs::read(path).unwrap()
}

fn open(bytes: &[u8]) -> (tempfile::NamedTempFile, Result<GgufFile, FormatError>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let opened = GgufFile::open(&file);
    (file, opened)
}

#[track_caller]
fn assert_refused(bytes: &[u8], reason: &str) {
    let (file, opened) = open(bytes);
    let message = opened.unwrap_err().to_string();
    assert!(message.contains(reason), "{message}");
    assert!(message.contains(file.path().to_str().unwrap()), "{message}");
}

/// Returns a sound file with `patch` written `skip` bytes after `marker`.
fn patched(marker: &str, skip: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = file_bytes(&header());
    let found = bytes.windows(marker.len()).position(|at| at == marker.as_bytes()).unwrap();
    bytes[found + marker.len() + skip..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn a_written_file_reads_back_at_any_alignment() {
    for alignment in [1u32, 32, 4096] {
        let Header { mut metadata, tensors } = header();
        metadata.insert("general.alignment", alignment);
        let header = Header::new(metadata, tensors).unwrap();
        let (_file, opened) = open(&file_bytes(&header));
        let opened = opened.unwrap();
        assert_eq!(opened.header(), &header);
        for tensor in &header.tensors {
            let mut tail = vec![0; tensor.bytes() as usize - 3];
            opened.read(tensor, 3, &mut tail).unwrap();
            assert_eq!(tail, contents(tensor)[3..]);
            let beyond = opened.read(tensor, 4, &mut tail);
            assert!(matches!(beyond, Err(FormatError::OutOfRange { .. })));
        }
    }
}

#[test]
fn getters_widen_numbers_and_name_the_key_that_is_wrong() {
    let metadata = metadata();
    assert_eq!(metadata.required("small"), Ok(7u64));
    assert_eq!(metadata.required("real"), Ok(0.5f32));
    assert_eq!(metadata.required("kinds"), Ok(vec![1u32, 3]));
    assert_eq!(metadata.required::<&Strings>("tokens").unwrap().get(1), Some("é"));
    assert_eq!(metadata.optional::<bool>("absent"), Ok(None));
    assert_eq!(
        metadata.optional::<u32>("negative").unwrap_err().to_string(),
        "the model's negative should be an integer from 0 to 2^32, but is -3"
    );
    assert!(metadata.required::<&str>("absent").unwrap_err().to_string().contains("no absent"));
}

#[test]
fn every_prefix_of_a_header_asks_for_more_bytes_and_never_too_many() {
    let bytes = header().encode();
    for len in 0..bytes.len() {
        let Err(FormatError::Truncated { need, .. }) = Header::parse(&bytes[..len]) else {
            panic!("{len} bytes were not reported as too few");
        };
        assert!((len + 1..=bytes.len()).contains(&(need as usize)));
    }
    assert_eq!(Header::parse(&bytes).unwrap(), header());
}

#[test]
fn other_files_are_told_apart() {
    let whole = file_bytes(&header());
    assert_refused(&whole[..header().file_bytes() as usize - 1], "cut short");
    assert_refused(b"", "cut short");
    assert_refused(b"<!doctype html>", "not a GGUF file");
    assert_refused(b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull");
    assert_refused(&patched("GGUF", 0, &4u32.to_le_bytes()), "version 4");
    assert_refused(&patched("GGUF", 0, &3u32.to_be_bytes()), "big-endian");
}

#[test]
fn huge_lengths_are_refused_before_memory_is_taken() {
    let huge = (1u64 << 60).to_le_bytes();
    assert_refused(&patched("GGUF", 4, &huge), "the number of tensors");
    assert_refused(&patched("GGUF", 12, &huge), "the number of keys");
    assert_refused(&patched("GGUF", 20, &huge), "a key has the impossible length");
    assert_refused(&patched("general.architecture", 4, &huge), "impossible length");
    assert_refused(&patched("tokens", 8, &huge), "tokens has the impossible length");
    assert_refused(&patched("scores", 8, &(1u64 << 20).to_le_bytes()), "cut short");
    assert_refused(&patched("first", 0, &u32::MAX.to_le_bytes()), "dimensions");
    assert_refused(&patched("first", 12, &huge), "beyond any file");
}

#[test]
fn each_broken_rule_has_its_own_message() {
    let broken = |change: fn(&mut Header)| {
        let mut header = header();
        change(&mut header);
        header.encode()
    };
    assert_refused(&broken(|h| h.tensors[0].dims[0] = 33), "not whole Q8_0 blocks");
    assert_refused(&broken(|h| h.tensors[0].dims[1] = 0), "impossible shape");
    assert_refused(&broken(|h| h.tensors[1].offset += 4), "not a multiple of 32");
    assert_refused(&broken(|h| h.tensors[1].offset = 32), "first and other overlap");
    assert_refused(&broken(|h| h.tensors[1].offset = u64::MAX - 31), "beyond any file");
    assert_refused(&broken(|h| h.tensors[1].name = "first".into()), "first appears twice");
    assert_refused(&broken(|h| h.tensors[1].name = "\x1b[2J".into()), "\\u{1b}");
    assert_refused(&broken(|h| h.metadata.insert("general.alignment", 0u32)), "power of two");
    assert_refused(&patched("kinds", 32, b"kinds"), "the key kinds appears twice");
    assert_refused(&patched("first", 20, &99u32.to_le_bytes()), "first has the unknown type 99");
    assert_refused(&patched("small", 0, &99u32.to_le_bytes()), "small has the unknown type 99");
    assert_refused(&patched("kinds", 4, &9u32.to_le_bytes()), "kinds is an array of the type 9");
    assert_refused(&patched("ll", 0, &[0xff]), "general.architecture is not UTF-8");
}

#[test]
fn a_header_that_survives_random_damage_is_sound() {
    let sound = header().encode();
    for seed in 0..20_000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut bytes = sound.clone();
        for _ in 0..rng.random_range(1..4) {
            bytes[rng.random_range(0..sound.len())] = rng.random();
        }
        if let Ok(header) = Header::parse(&bytes) {
            let again = Header::parse(&header.encode()).unwrap();
            assert_eq!(again.encode(), header.encode(), "seed {seed}");
            assert!(header.file_bytes() < 1 << 51, "seed {seed}");
        }
    }
}

#[test]
fn a_file_that_shrinks_after_it_is_opened_gives_an_error() {
    let (file, opened) = open(&file_bytes(&header()));
    file.as_file().set_len(10).unwrap();
    let error = opened.unwrap().read(&header().tensors[0], 0, &mut [0; 4]).unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}

#[test]
fn an_unfinished_writer_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, "old").unwrap();
    let mut writer = Writer::create(&path, &header()).unwrap();
    assert!(writer.write(&[0; 103]).is_err(), "a piece ran into the next tensor");
    writer.write(&[0; 102]).unwrap();
    assert!(writer.finish().unwrap_err().to_string().contains("other was not written in full"));
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
