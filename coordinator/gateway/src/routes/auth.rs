//! Checks API keys and the admin token.

use axum::http::{HeaderMap, header};
use covey_actors::Secret;
use subtle::{Choice, ConstantTimeEq};
use tokio::sync::watch;

use crate::{
    config::GatewayConfig,
    error::{ApiError, ErrorKind},
};

/// The digests of the keys. Comparing digests takes the same time for a key of any length, and
/// leaves no key in memory to be logged.
pub(crate) struct Keys {
    digests: Vec<blake3::Hash>,
    secret: watch::Receiver<Secret>,
}

impl Keys {
    pub fn new(config: &GatewayConfig) -> Self {
        let digests = config.api_keys.iter().map(|key| blake3::hash(key.as_bytes()));
        Self { digests: digests.collect(), secret: config.secret.clone() }
    }

    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        let token = self.secret.borrow().admin_token();
        bearer_key(headers).is_some_and(|key| key.ct_eq(token.as_bytes()).into())
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if self.digests.is_empty() {
            return Ok(());
        }
        let refuse = |message| ApiError::new(ErrorKind::Unauthorized, message);
        // Claude Code may send both headers, one of which holds a placeholder.
        let keys = [bearer_key(headers), headers.get("x-api-key").map(|key| key.as_bytes())];
        if keys == [None, None] {
            return Err(refuse(
                "this node needs an API key; send it as `Authorization: Bearer KEY`",
            ));
        }
        let mut found = Choice::from(0);
        let admin = blake3::hash(self.secret.borrow().admin_token().as_bytes());
        for digest in keys.into_iter().flatten().map(blake3::hash) {
            for known in self.digests.iter().chain([&admin]) {
                found |= known.as_bytes().ct_eq(digest.as_bytes());
            }
        }
        if bool::from(found) {
            Ok(())
        } else {
            Err(refuse("the API key is wrong; use one that this node was given with --api-key"))
        }
    }
}

fn bearer_key(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, key) = value.split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then(|| key.trim_ascii())
}
