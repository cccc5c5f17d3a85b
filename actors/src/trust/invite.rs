//! The secret and some addresses, as one word that survives being pasted.
//!
//! After `covey1` comes base32 of: a version byte, the secret, the addresses (4 or 6, the IP, a
//! big-endian port), and the first four bytes of the BLAKE3 hash of all that. Every version keeps
//! the first byte and the checksum, so a newer invite is never mistaken for a mistyped one.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use data_encoding::BASE32_DNSSEC;

use super::Secret;

const PREFIX: &str = "covey1";
const VERSION: u8 = 1;
const CHECKSUM_BYTES: usize = 4;

/// All that a new node needs to join. `Display` gives the word, secret included; `Debug` is safe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invite {
    /// The cluster's secret.
    pub secret: Secret,
    /// Where the inviting node listens.
    pub addresses: Vec<SocketAddr>,
}

/// Why a text is not a usable invite. The text is never quoted, because it may hold the secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum InviteError {
    #[error(
        "this is not an invite: an invite is one word that starts with {PREFIX}; \
         `covey node invite` prints one on any node of the cluster"
    )]
    NotAnInvite,
    #[error("the invite is mistyped or cut short; copy the whole word from `covey node invite`")]
    Damaged,
    #[error(
        "the invite has format version {0}, and this Covey reads version {VERSION}; upgrade Covey"
    )]
    Version(u8),
}

impl fmt::Display for Invite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = vec![VERSION];
        bytes.extend(self.secret.0);
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.extend(address.port().to_be_bytes());
        }
        f.write_str(&seal(bytes))
    }
}

impl FromStr for Invite {
    type Err = InviteError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim_start_matches('\u{feff}').trim().to_ascii_lowercase();
        let digits = text.strip_prefix(PREFIX).ok_or(InviteError::NotAnInvite)?;
        let bytes = BASE32_DNSSEC.decode(digits.as_bytes()).map_err(|_| InviteError::Damaged)?;
        match bytes.split_last_chunk::<CHECKSUM_BYTES>() {
            Some((body, sum)) if blake3::hash(body).as_bytes().starts_with(sum) => match body {
                [VERSION, fields @ ..] => parse_fields(fields).ok_or(InviteError::Damaged),
                [version, ..] => Err(InviteError::Version(*version)),
                [] => Err(InviteError::Damaged),
            },
            _ => Err(InviteError::Damaged),
        }
    }
}

/// Adds the checksum and encodes the bytes as the invite's word.
pub(super) fn seal(mut bytes: Vec<u8>) -> String {
    let hash = blake3::hash(&bytes);
    bytes.extend(&hash.as_bytes()[..CHECKSUM_BYTES]);
    format!("{PREFIX}{}", BASE32_DNSSEC.encode(&bytes))
}

fn parse_fields(mut bytes: &[u8]) -> Option<Invite> {
    let secret = Secret(take(&mut bytes)?);
    let mut addresses = Vec::new();
    while let Some([family]) = take(&mut bytes) {
        let ip = match family {
            4 => IpAddr::from(take::<4>(&mut bytes)?),
            6 => IpAddr::from(take::<16>(&mut bytes)?),
            _ => return None,
        };
        addresses.push(SocketAddr::new(ip, u16::from_be_bytes(take(&mut bytes)?)));
    }
    Some(Invite { secret, addresses })
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}
