//! Answers other nodes' dials, apart from the actor, and hands it each handshake's result.

use actix::{Addr, spawn};
use quinn::Endpoint;
use tokio::sync::watch;

use super::{Greeted, Switchboard};
use crate::mesh::{
    gate::{Admission, Gate},
    handshake::{self, Credentials},
    trial,
};

/// Runs a handshake with each dialler that the gate admits.
pub(super) async fn answer_all(
    endpoint: Endpoint,
    credentials: watch::Receiver<Credentials>,
    to: Addr<Switchboard>,
) {
    let mut gate = Gate::default();
    while let Some(incoming) = endpoint.accept().await {
        match gate.admit(incoming.remote_address().ip(), incoming.remote_address_validated()) {
            Admission::Enter(pass) => {
                let credentials = credentials.borrow().clone();
                let to = to.clone();
                spawn(async move {
                    match handshake::answer(incoming, &credentials).await {
                        Ok(session) if session.is_path_probe => trial::answer(session).await,
                        result => drop(to.send(Greeted(None, result)).await),
                    }
                    drop(pass);
                });
            }
            Admission::CheckAddress => drop(incoming.retry()),
            Admission::Refuse => incoming.refuse(),
        }
    }
}
