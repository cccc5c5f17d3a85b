//! The weight store's actor. It keeps headers, follows the catalog, and handles peers' messages.

use std::{collections::HashMap, sync::Arc};

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use covey_formats::Header;
use covey_proto::{
    Body, NodeId,
    peer::{Catalog, CatalogEntry, HeaderReply, HeaderRequest, PrefetchReport},
};
use tokio::sync::{oneshot, watch};

use super::{WeightStore, prefetch::Prefetches};
use crate::{
    mesh::{Envelope, router::Latest},
    weights::headers::{Digest, HeaderCache, digest},
};

pub(super) struct WeightStoreActor {
    store: WeightStore,
    prefetches: Prefetches,
    /// This is `None` until the stored catalog has arrived.
    catalog: Option<Catalog>,
    headers: HeaderCache,
    /// The tasks that wait for each header from each peer. A reply that is not listed here is
    /// ignored.
    awaited: HashMap<(NodeId, Digest), Vec<oneshot::Sender<Arc<Header>>>>,
}

impl Actor for WeightStoreActor {
    type Context = Context<Self>;
}

/// Inserts a header, and returns the one copy that this node keeps.
#[derive(Message)]
#[rtype("Arc<Header>")]
pub(super) struct InsertHeader(pub Digest, pub Arc<Header>);

impl Handler<InsertHeader> for WeightStoreActor {
    type Result = MessageResult<InsertHeader>;

    fn handle(
        &mut self,
        InsertHeader(digest, header): InsertHeader,
        _: &mut Context<Self>,
    ) -> Self::Result {
        MessageResult(self.headers.keep(digest, header))
    }
}

/// Looks up a header among those that this node has.
#[derive(Message)]
#[rtype("Option<Arc<Header>>")]
pub(super) struct GetHeader(pub Digest);

impl Handler<GetHeader> for WeightStoreActor {
    type Result = Option<Arc<Header>>;

    fn handle(&mut self, GetHeader(digest): GetHeader, _: &mut Context<Self>) -> Self::Result {
        self.headers.get(&digest)
    }
}

/// Asks a peer for a header. `reply` is dropped if the peer does not deliver it.
#[derive(Message)]
#[rtype("()")]
pub(super) struct RequestHeader {
    pub holder: NodeId,
    pub digest: Digest,
    pub reply: oneshot::Sender<Arc<Header>>,
}

impl Handler<RequestHeader> for WeightStoreActor {
    type Result = ();

    fn handle(
        &mut self,
        RequestHeader { holder, digest, reply }: RequestHeader,
        _: &mut Context<Self>,
    ) {
        self.awaited.retain(|_, waiting| {
            waiting.retain(|reply| !reply.is_closed());
            !waiting.is_empty()
        });
        let request = HeaderRequest { digest: Bytes::copy_from_slice(&digest) };
        if self.awaited.contains_key(&(holder, digest))
            || self.store.mesh.send(holder, request).is_ok()
        {
            self.awaited.entry((holder, digest)).or_default().push(reply);
        }
    }
}

impl Handler<Envelope> for WeightStoreActor {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        match body {
            Body::HeaderRequest(request) => self.serve(from, request),
            Body::HeaderReply(reply) => self.receive(from, reply),
            Body::PieceRequest(request) => self.store.exchange.serve(from, request),
            Body::PieceReply(reply) => {
                self.store.exchange.requests.handle_reply(from, reply.id, reply)
            }
            Body::Prefetch(prefetch) => self.prefetches.handle(prefetch, self.store.clone()),
            _ => {}
        }
    }
}

impl Handler<Latest<Catalog>> for WeightStoreActor {
    type Result = ();

    fn handle(&mut self, Latest(catalog): Latest<Catalog>, _: &mut Context<Self>) {
        let wanted: Vec<_> = catalog
            .entries
            .iter()
            .flat_map(|entry| &entry.model)
            .flat_map(|model| model.with_draft())
            .cloned()
            .collect();
        self.prefetches.retain(&wanted);
        let exchange = &self.store.exchange;
        exchange.resolver.cache.wanted.send_replace(wanted.clone());
        exchange.retain_wanted();
        // A removal is carried out once, so that the model can be pulled again.
        let is_new = |entry: &&CatalogEntry| {
            self.catalog.as_ref().is_some_and(|known| !known.entries.contains(entry))
        };
        let is_for_us = |entry: &&CatalogEntry| entry.removed_on.contains(&self.store.mesh.id());
        for entry in catalog.entries.iter().filter(is_for_us).filter(is_new) {
            let cache = Arc::clone(&exchange.resolver.cache);
            let source = entry.former.clone();
            let wanted = wanted.clone();
            tokio::task::spawn_blocking(move || cache.remove(&source.unwrap_or_default(), &wanted));
        }
        self.catalog = Some(catalog);
    }
}

impl WeightStoreActor {
    pub fn new(store: WeightStore, reports: watch::Sender<Vec<PrefetchReport>>) -> Self {
        Self {
            store,
            prefetches: Prefetches::new(reports),
            catalog: None,
            headers: HeaderCache::default(),
            awaited: HashMap::new(),
        }
    }

    fn serve(&mut self, peer: NodeId, HeaderRequest { digest }: HeaderRequest) {
        let header = self.headers.get(&digest).map(|header| header.encode()).unwrap_or_default();
        if let Err(error) =
            self.store.mesh.send(peer, HeaderReply { digest, header: header.into() })
        {
            tracing::warn!(%peer, %error, "could not send a model's header");
        }
    }

    fn receive(&mut self, peer: NodeId, reply: HeaderReply) {
        let Ok(wanted) = Digest::try_from(&reply.digest[..]) else { return };
        let Some(waiting) = self.awaited.remove(&(peer, wanted)) else { return };
        if reply.header.is_empty() {
            return;
        }
        let Some(header) = Header::parse(&reply.header).ok().filter(|h| digest(h) == wanted) else {
            tracing::warn!(%peer, "a peer sent another header than the one asked for");
            return;
        };
        let header = self.headers.keep(wanted, Arc::new(header));
        for reply in waiting {
            // Whoever has stopped waiting needs no answer.
            let _ = reply.send(Arc::clone(&header));
        }
    }
}
