//! Tells a node's restart from a copy of its data folder, when a new process connects with a linked
//! peer's key.
//!
//! After a restart the old link is dead. If it is alive, two processes have the key, and the one
//! that started later is rejected. Every node rejects the same one, whichever of the two it met
//! first.

use std::{collections::BTreeSet, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use covey_proto::NodeId;
use quinn::Connection;
use tokio::time::{sleep, timeout};

use super::{ConnectionManager, Link};
use crate::mesh::{
    connection::frames_received,
    endpoint::{self, KEEP_ALIVE},
    handshake::Session,
    wire::CloseCode,
};

/// Packets that a process sent before it died may arrive for this long after its successor's.
const STRAGGLER_TIME: Duration = Duration::from_millis(150);

/// A live process sends a packet in each keep-alive period, so one may be lost.
const WATCHED_PERIODS: u32 = 2;

impl ConnectionManager {
    /// Makes a session the peer's link, unless an earlier process still answers on the present one.
    pub(super) fn admit(&mut self, session: Session, ctx: &mut Context<Self>) {
        let Some(link) =
            self.links.get(&session.peer).filter(|link| may_be_duplicate(&session, link))
        else {
            return self.adopt(session, BTreeSet::new(), ctx);
        };
        let serial = link.path.serial;
        let watch = is_alive(link.connection.clone()).into_actor(self);
        ctx.spawn(watch.map(move |is_alive, manager, ctx| {
            let is_current = manager.peer_store_writer.is_some()
                && session.connection.close_reason().is_none()
                && session.secret == *manager.secret.borrow();
            let link = manager.links.get(&session.peer);
            if is_alive {
                reject_duplicate(session.peer, &session.connection);
            } else if is_current && link.is_some_and(|link| link.path.serial != serial) {
                manager.admit(session, ctx);
            } else if is_current {
                manager.adopt(session, BTreeSet::new(), ctx);
            }
        }));
    }
}

/// Whether the session may come from a second process. Two running processes cannot share an
/// address, so a restart in place need not wait.
fn may_be_duplicate(session: &Session, link: &Link) -> bool {
    session.incarnation != link.incarnation
        && session.age.now() <= link.age.now()
        && endpoint::canonical(session.connection.remote_address()) != link.path.address
        && link.connection.close_reason().is_none()
}

async fn is_alive(connection: Connection) -> bool {
    sleep(STRAGGLER_TIME).await;
    let heard = frames_received(&connection);
    for _ in 0..WATCHED_PERIODS {
        let is_closed = timeout(KEEP_ALIVE, connection.closed()).await.is_ok();
        if is_closed || frames_received(&connection) > heard {
            return !is_closed;
        }
    }
    false
}

/// Closes the connection of the later of two processes that have `peer`'s key.
pub(super) fn reject_duplicate(peer: NodeId, connection: &Connection) {
    let address = endpoint::canonical(connection.remote_address());
    tracing::warn!(
        "rejected the process at {address}: it has the key of node {peer}, which is running, so \
         its data folder is a copy"
    );
    CloseCode::DuplicateKey.close(connection, "a process that started earlier runs with its key");
}
