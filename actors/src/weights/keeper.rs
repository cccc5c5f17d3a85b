//! The weight store's actor. It keeps headers, follows the catalog, and takes peers' messages.

use std::{collections::HashMap, sync::Arc};

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use covey_formats::Header;
use covey_proto::{
    Body, NodeId,
    peer::{Catalog, CatalogEntry, HeaderReply, HeaderRequest, PrefetchReport},
};
use tokio::sync::{oneshot, watch};

use super::{
    WeightStore,
    headers::{Digest, Headers, digest},
    prefetch::Prefetches,
};
use crate::mesh::{Envelope, routes::Latest};

pub(super) struct Keeper {
    store: WeightStore,
    prefetches: Prefetches,
    /// Absent until the stored one has come.
    catalog: Option<Catalog>,
    headers: Headers,
    /// Who waits for which header from which peer. A reply that is not listed here is ignored.
    awaited: HashMap<(NodeId, Digest), Vec<oneshot::Sender<Arc<Header>>>>,
}

impl Actor for Keeper {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("Arc<Header>")]
pub(super) struct Keep(pub Digest, pub Arc<Header>);

impl Handler<Keep> for Keeper {
    type Result = MessageResult<Keep>;

    fn handle(&mut self, Keep(digest, header): Keep, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.headers.keep(digest, header))
    }
}

#[derive(Message)]
#[rtype("Option<Arc<Header>>")]
pub(super) struct Find(pub Digest);

impl Handler<Find> for Keeper {
    type Result = Option<Arc<Header>>;

    fn handle(&mut self, Find(digest): Find, _: &mut Context<Self>) -> Self::Result {
        self.headers.get(&digest)
    }
}

/// `reply` is dropped if the holder does not deliver.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Ask {
    pub holder: NodeId,
    pub digest: Digest,
    pub reply: oneshot::Sender<Arc<Header>>,
}

impl Handler<Ask> for Keeper {
    type Result = ();

    fn handle(&mut self, Ask { holder, digest, reply }: Ask, _: &mut Context<Self>) {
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

impl Handler<Envelope> for Keeper {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        match body {
            Body::HeaderRequest(request) => self.serve(from, request),
            Body::HeaderReply(reply) => self.receive(from, reply),
            Body::PieceRequest(request) => self.store.depot.serve(from, request),
            Body::PieceReply(reply) => {
                self.store.depot.requests.handle_reply(from, reply.id, reply)
            }
            Body::Prefetch(prefetch) => self.prefetches.handle(prefetch, self.store.clone()),
            _ => {}
        }
    }
}

impl Handler<Latest<Catalog>> for Keeper {
    type Result = ();

    fn handle(&mut self, Latest(catalog): Latest<Catalog>, _: &mut Context<Self>) {
        let wanted: Vec<_> =
            catalog.entries.iter().filter_map(|entry| entry.model.clone()).collect();
        self.prefetches.retain(&wanted);
        let depot = &self.store.depot;
        depot.library.cache.wanted.send_replace(wanted.clone());
        depot.retain_wanted();
        // A removal is carried out once, so that the model can be pulled again.
        let is_new = |entry: &&CatalogEntry| {
            self.catalog.as_ref().is_some_and(|it| !it.entries.contains(entry))
        };
        let is_for_us = |entry: &&CatalogEntry| entry.removed_on.contains(&self.store.mesh.id());
        for entry in catalog.entries.iter().filter(is_for_us).filter(is_new) {
            let cache = Arc::clone(&depot.library.cache);
            let source = entry.former.clone();
            let wanted = wanted.clone();
            tokio::task::spawn_blocking(move || cache.remove(&source.unwrap_or_default(), &wanted));
        }
        self.catalog = Some(catalog);
    }
}

impl Keeper {
    pub fn new(store: WeightStore, reports: watch::Sender<Vec<PrefetchReport>>) -> Self {
        let (headers, awaited) = Default::default();
        Self { store, prefetches: Prefetches::new(reports), catalog: None, headers, awaited }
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
