//! A change of the cluster's secret. Links among those who are given it stay up, and the rest close.

use actix::{Context, Handler};
use covey_proto::{Body, peer::NewSecret};

use super::Switchboard;
use crate::{
    Secret,
    mesh::{Envelope, wire::Goodbye},
};

impl Handler<Envelope> for Switchboard {
    type Result = ();

    fn handle(&mut self, Envelope { body, .. }: Envelope, _: &mut Context<Self>) {
        let Body::NewSecret(NewSecret { secret, members }) = body else { return };
        let Some(secret) = Secret::from_bytes(&secret) else { return };
        if let Err(error) = secret.succeed(&self.secret.borrow(), &self.data_dir) {
            tracing::error!("the new secret lasts only until this node stops: {error}");
        }
        tracing::info!("the cluster has a new secret");
        self.credentials.send_modify(|credentials| credentials.secret = secret.clone());
        self.secret.send_replace(secret);
        for (_, link) in self.links.iter().filter(|(peer, _)| !members.contains(peer)) {
            Goodbye::Fault.say(&link.connection, "the cluster has a new secret");
        }
    }
}
