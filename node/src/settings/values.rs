//! One parser for each kind of value, shared by flags, the environment and `config.toml`. An error
//! says what to write; the caller says where.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use bytesize::ByteSize;
use covey_cpu::Isa;

use super::memory::PROCESS_BYTES;
use crate::terminal::text::bytes;

/// Far more than any machine has cores, and few enough for any system to start.
const MAX_THREADS: usize = 1024;

/// A name is kept short because it travels in every heartbeat.
pub const MAX_NAME_BYTES: usize = 64;

/// A GPU's stage takes this much before any weight.
const MIN_GPU_BYTES: u64 = 20 << 20;

pub fn text(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("it is empty".into()) } else { Ok(text.into()) }
}

pub fn path(path: &str) -> Result<PathBuf, String> {
    text(path).map(PathBuf::from)
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

/// Whether `--layers NODE=COUNT,...` and a table can carry the character in a node's name.
pub fn fits_name(character: char) -> bool {
    !character.is_control() && character != ','
}

pub fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(fits_name) {
        Ok(name.into())
    } else {
        Err(format!("a name has 1 to {MAX_NAME_BYTES} bytes, and no comma or control character"))
    }
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    match text.strip_prefix("localhost:") {
        Some(port) => port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok(),
    }
    .ok_or_else(|| "write an IP address and a port, like 127.0.0.1:7400 or [::]:7400".into())
}

pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    match address(text)? {
        address if address.port() == u16::MAX => {
            Err("a node also needs the next port up; choose a lower port".into())
        }
        address => Ok(address),
    }
}

/// Parses a peer's address. A host name stays a name, and is looked up each time that it is
/// dialled.
pub fn peer(text: &str) -> Result<String, String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|ip| ip.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok() || text.parse::<SocketAddr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || ".-_".contains(c)),
    };
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse().is_ok_and(|port: u16| port > 0) => {
            Ok(text.into())
        }
        _ => Err("write a host and a port, like 192.168.1.20:7470 or desk.local:7470".into()),
    }
}

pub fn host(text: &str) -> Result<String, String> {
    match text {
        _ if !text.is_empty() && !text.contains(['/', ' ']) => Ok(text.into()),
        _ => Err("write a host name with no scheme, like llm.example, or * for any".into()),
    }
}

/// Parses an origin. A browser sends exactly this form, so any other would never match.
pub fn origin(text: &str) -> Result<String, String> {
    let origin = text.trim_end_matches('/');
    if origin == "*" || origin.split_once("://").is_some_and(|(_, name)| host(name).is_ok()) {
        Ok(origin.into())
    } else {
        Err("write a scheme and a host, like https://chat.example:3000, or * for any".into())
    }
}

pub fn api_key(text: &str) -> Result<String, String> {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        Ok(text.into())
    } else {
        Err("a key travels in an HTTP header, so write it in ASCII with no spaces".into())
    }
}

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.parse().map(|ByteSize(bytes)| bytes);
    size.map_err(|_| "write a size with its unit, like 600MiB or 12GB".into())
}

pub fn memory(text: &str) -> Result<u64, String> {
    match size(text)? {
        cap if cap > PROCESS_BYTES => Ok(cap),
        cap => Err(format!(
            "{} leaves nothing for models, since the process itself takes up to {}; write a \
             larger size with its unit, like 600MiB or 12GB",
            bytes(cap),
            bytes(PROCESS_BYTES)
        )),
    }
}

/// What `--device` chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Gpu,
}

pub fn device(text: &str) -> Result<DeviceChoice, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(DeviceChoice::Auto),
        "cpu" => Ok(DeviceChoice::Cpu),
        "gpu" => Ok(DeviceChoice::Gpu),
        _ => Err("write auto, cpu or gpu".into()),
    }
}

pub fn gpu_memory(text: &str) -> Result<u64, String> {
    match size(text)? {
        cap if cap >= MIN_GPU_BYTES => Ok(cap),
        _ => Err(format!(
            "no stage fits in less than {}; write a larger size with its unit, like 6GB, or use \
             --device cpu",
            bytes(MIN_GPU_BYTES)
        )),
    }
}

pub fn threads(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|threads| (1..=MAX_THREADS).contains(threads))
        .ok_or_else(|| format!("write a whole number from 1 to {MAX_THREADS}"))
}

pub fn isa(text: &str) -> Result<Isa, String> {
    let available = Isa::available();
    text.parse().ok().filter(|isa| available.contains(isa)).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(Isa::to_string).collect();
        format!("this CPU runs {}; choose one of those", names.join(", "))
    })
}
