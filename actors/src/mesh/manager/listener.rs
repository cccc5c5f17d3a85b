//! Accepts other nodes' dials outside the actor, and sends it each handshake's result.

use actix::{Addr, spawn};
use quinn::Endpoint;
use tokio::sync::watch;

use super::{ConnectionManager, HandshakeDone};
use crate::mesh::{
    handshake::{self, Credentials},
    handshake_limiter::{Admission, HandshakeLimiter},
    path_probe,
};

/// Runs a handshake with each dialler that the limiter admits.
pub(super) async fn accept_all(
    endpoint: Endpoint,
    credentials: watch::Receiver<Credentials>,
    manager: Addr<ConnectionManager>,
) {
    let mut limiter = HandshakeLimiter::default();
    while let Some(incoming) = endpoint.accept().await {
        match limiter.admit(incoming.remote_address().ip(), incoming.remote_address_validated()) {
            Admission::Accept(permit) => {
                let credentials = credentials.borrow().clone();
                let manager = manager.clone();
                spawn(async move {
                    match handshake::accept(incoming, &credentials).await {
                        Ok(session) if session.is_path_probe => path_probe::answer(session).await,
                        result => drop(manager.send(HandshakeDone { target: None, result }).await),
                    }
                    drop(permit);
                });
            }
            Admission::Retry => drop(incoming.retry()),
            Admission::Refuse => incoming.refuse(),
        }
    }
}
