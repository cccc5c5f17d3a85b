//! Moves a link to the fastest of its peer's addresses.

use actix::{AsyncContext, Context, Handler, Message, spawn};
use covey_proto::NodeId;
use tokio_util::task::AbortOnDropHandle;

use super::Switchboard;
use crate::mesh::{
    endpoint,
    handshake::{self, Session},
    trial,
};

/// A connection on a faster path than that of the link with this serial.
#[derive(Message)]
#[rtype(result = "()")]
struct Faster(u64, Session);

impl Switchboard {
    /// Times a peer's addresses when it names a new one. Only the node that chooses does so.
    pub(super) fn try_paths(&mut self, peer: NodeId, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get_mut(&peer).filter(|_| self.mesh.id() < peer) else {
            return;
        };
        let listen = self.listen;
        let mut addresses = link.addresses.clone();
        addresses.retain(|&address| endpoint::can_dial(listen, address));
        if addresses.len() < 2 || addresses.iter().all(|address| link.tried.contains(address)) {
            return;
        }
        link.tried = addresses.iter().copied().collect();
        let endpoint = self.endpoint.clone();
        let credentials = self.credentials.borrow().clone();
        let serial = link.path.serial;
        let switchboard = ctx.address();
        link.trial = Some(AbortOnDropHandle::new(spawn(async move {
            let better =
                trial::better_address((&endpoint, listen), credentials.clone(), peer, &addresses);
            if let Some(address) = better.await.map(|address| address.to_string())
                && let Ok(session) =
                    handshake::dial(&endpoint, listen, &address, &credentials).await
            {
                switchboard.do_send(Faster(serial, session));
            }
        })));
    }
}

impl Handler<Faster> for Switchboard {
    type Result = ();

    fn handle(&mut self, Faster(serial, session): Faster, ctx: &mut Context<Self>) {
        if let Some(link) = self.links.get(&session.peer).filter(|link| link.path.serial == serial)
        {
            self.adopt(session, link.tried.clone(), ctx);
        }
    }
}
