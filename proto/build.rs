//! Generates the Rust types. protox parses the `.proto` files, so nobody needs `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=covey");
    let mut files = Vec::new();
    for package in ["covey/peer/v1", "covey/admin/v1"] {
        for entry in fs::read_dir(package)? {
            files.push(entry?.path());
        }
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    let descriptors = protox::compile(files, ["."])?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), prost::Message::encode_to_vec(&descriptors))?;
    tonic_prost_build::configure()
        .bytes(".")
        .type_attribute("covey.peer.v1.NodeId", "#[derive(PartialOrd, Ord)]")
        .type_attribute("covey.peer.v1.Epoch", "#[derive(PartialOrd, Ord)]")
        .type_attribute("covey.peer.v1.PipelineId", "#[derive(PartialOrd, Ord)]")
        .skip_debug(["covey.peer.v1.NodeId"])
        .compile_fds(descriptors)?;
    Ok(())
}
