//! llama.cpp's `gguf` Python package as an independent reader, quantizer and dequantizer.

use std::process::Command;

use covey_formats::{BlockType, Header, TensorInfo, Writer};

use crate::{blocks::*, files::metadata};

#[test]
#[ignore = "needs python3 with the gguf package"]
fn the_gguf_package_reads_our_file_and_agrees_on_every_bit() {
    let values = awkward_values();
    let mut tensors =
        vec![("values".to_owned(), BlockType::F32, quantized(BlockType::F32, &values))];
    tensors.extend(WRITABLE.map(|(ty, _)| (format!("quantized.{ty}"), ty, quantized(ty, &values))));
    for (ty, _) in READABLE {
        let blocks = random_blocks(ty);
        let expanded = quantized(BlockType::F32, &dequantized(ty, &blocks));
        tensors.push((format!("blocks.{ty}"), ty, blocks));
        tensors.push((format!("dequantized.{ty}"), BlockType::F32, expanded));
    }
    let mut metadata = metadata();
    for ty in BlockType::ALL {
        let sizes = vec![ty.id(), ty.block_len() as u32, ty.block_bytes() as u32];
        metadata.insert(format!("type.{ty}"), sizes);
    }
    let shape = [256, VALUES as u64 / 256];
    let table = tensors.iter().map(|(name, ty, _)| TensorInfo::new(name, *ty, shape)).collect();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("check.gguf");
    let mut writer = Writer::create(&path, &Header::new(metadata, table).unwrap()).unwrap();
    for (_, _, bytes) in tensors.iter() {
        writer.write(bytes).unwrap();
    }
    writer.finish().unwrap();

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/gguf_package.py");
    assert!(Command::new("python3").arg(script).arg(path).status().unwrap().success());
}
