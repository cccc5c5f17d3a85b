//! Rotation of the cluster secret. Links among the nodes that get the new one stay up, and the rest
//! close.

use std::time::Duration;

use actix::{AsyncContext, Context, Handler};
use covey_proto::{Body, peer::NewSecret};

use super::ConnectionManager;
use crate::{
    Secret,
    mesh::{Envelope, wire::CloseCode},
};

/// A secret that cannot be stored is tried again after this long, for as long as the node runs.
const RETRY_PERIOD: Duration = Duration::from_millis(500);

impl ConnectionManager {
    /// Stores `secret` in place of the outdated one, or tries again later.
    fn store_secret(&mut self, secret: &Secret, ctx: &mut Context<Self>) {
        let Some(outdated) = &self.outdated_secret else { return };
        let failure =
            secret.store_rotated(outdated, &self.data_dir).err().map(|error| error.to_string());
        let had_failed = self.secret_failure.send_replace(failure.clone()).is_some();
        let Some(failure) = failure else {
            self.outdated_secret = None;
            return;
        };
        if !had_failed {
            tracing::error!("cannot store the new secret yet, and will keep trying: {failure}");
        }
        let secret = secret.clone();
        ctx.run_later(RETRY_PERIOD, move |manager, ctx| {
            if *manager.secret.borrow() == secret {
                manager.store_secret(&secret, ctx);
            }
        });
    }
}

impl Handler<Envelope> for ConnectionManager {
    type Result = ();

    fn handle(&mut self, Envelope { body, .. }: Envelope, ctx: &mut Context<Self>) {
        let Body::NewSecret(NewSecret { secret, members }) = body else { return };
        let Some(secret) = Secret::from_bytes(&secret) else { return };
        self.outdated_secret.get_or_insert_with(|| self.secret.borrow().clone());
        self.store_secret(&secret, ctx);
        tracing::info!("the cluster has a new secret");
        self.credentials.send_modify(|credentials| credentials.secret = secret.clone());
        self.secret.send_replace(secret);
        for (_, link) in self.links.iter().filter(|(peer, _)| !members.contains(peer)) {
            CloseCode::Fault.close(&link.connection, "the cluster has a new secret");
        }
    }
}
