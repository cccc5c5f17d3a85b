//! Moves a link to the fastest of its peer's addresses.

use actix::{AsyncContext, Context, Handler, Message, spawn};
use covey_proto::NodeId;
use tokio_util::task::AbortOnDropHandle;

use super::ConnectionManager;
use crate::mesh::{
    endpoint,
    handshake::{self, Session},
    path_probe,
};

/// A path probe has found a faster path than that of the link with this serial.
#[derive(Message)]
#[rtype(result = "()")]
struct FasterPath {
    serial: u64,
    session: Session,
}

impl ConnectionManager {
    /// Probes a peer's addresses when it names a new one. Only the node with the lower id does so.
    pub(super) fn probe_paths(&mut self, peer: NodeId, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        if self.mesh.id() >= peer {
            return;
        }
        let listen = self.listen;
        let mut addresses = link.addresses.clone();
        addresses.retain(|&address| endpoint::can_dial(listen, address));
        if addresses.len() < 2 || addresses.iter().all(|address| link.probed.contains(address)) {
            return;
        }
        link.probed = addresses.iter().copied().collect();
        let endpoint = self.endpoint.clone();
        let credentials = self.credentials.borrow().clone();
        let serial = link.path.serial;
        let manager = ctx.address();
        link.probe_task = Some(AbortOnDropHandle::new(spawn(async move {
            let better = path_probe::better_address(
                &endpoint,
                listen,
                credentials.clone(),
                peer,
                &addresses,
            );
            if let Some(address) = better.await.map(|address| address.to_string())
                && let Ok(session) =
                    handshake::dial(&endpoint, listen, &address, &credentials).await
            {
                manager.do_send(FasterPath { serial, session });
            }
        })));
    }
}

impl Handler<FasterPath> for ConnectionManager {
    type Result = ();

    fn handle(&mut self, FasterPath { serial, session }: FasterPath, ctx: &mut Context<Self>) {
        if let Some(link) = self.links.get(&session.peer).filter(|link| link.path.serial == serial)
        {
            self.adopt(session, link.probed.clone(), ctx);
        }
    }
}
