//! The actor that owns a node's KV pools.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use actix::{
    Actor, Addr, ArbiterHandle, AsyncContext, Context, Handler, Message, ResponseFuture, WrapFuture,
};
use bytes::Bytes;
use covey_proto::{
    Body, Destination, Failure, FailureKind, NodeId,
    peer::{BlockReply, BlockRequest},
};
use futures::future::BoxFuture;

use super::{query::BlockQuery, transfers::BlockFetch, wire};
use crate::{
    budget::{Budget, Reservation},
    mesh::{Envelope, Mesh, requests::PendingRequests},
};

/// A node that takes longer than this to send some blocks is given up on.
const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// A request with more keys than this is refused unread.
const MAX_KEYS: usize = 1024;

/// Answers a query from one pool's exported blocks. It gives `None` unless the pool has the first
/// head of them all. Only a device's compute thread may touch its pools, so a read is sent there.
pub(crate) type PoolReader =
    dyn Fn(BlockQuery) -> BoxFuture<'static, Option<Vec<Bytes>>> + Send + Sync;

/// Grants the node's pools, serves their exported blocks to other nodes, and fetches the blocks that
/// its stages import.
pub(crate) struct KvOwner {
    mesh: Mesh,
    /// The pools that have been granted. A pool leaves the list when its lease ends.
    pools: Vec<Weak<PoolReader>>,
    replies: Arc<PendingRequests<BlockReply>>,
}

/// The right to one pool. Dropping it returns the pool's bytes to its device's budget, so the pool's
/// memory must have been freed by then.
pub(crate) struct KvLease {
    memory: Reservation,
    _reader: Arc<PoolReader>,
}

/// Asks for a pool. The answer waits a little for other stages to return theirs.
#[derive(Message)]
#[rtype(result = "Result<KvLease, Failure>")]
pub(crate) struct GrantPool {
    /// The budget of the pool's device.
    pub budget: Budget,
    /// What the pool takes once every block has been written, less what an earlier lease still pays.
    pub bytes: u64,
    pub reader: Arc<PoolReader>,
}

/// Asks for blocks on a stage's behalf.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct FetchBlocks {
    pub fetch: BlockFetch,
    /// This is called exactly once, with a block for each key or with the reason why not.
    pub on_outcome: Box<dyn FnOnce(Result<Vec<Bytes>, Failure>) + Send>,
}

impl KvLease {
    pub fn bytes(&self) -> u64 {
        self.memory.bytes()
    }

    /// Takes over the bytes of the lease whose pool this one's continues.
    pub fn absorb(&mut self, earlier: Self) {
        self.memory.merge(earlier.memory);
    }
}

impl KvOwner {
    /// Starts the node's owner on `arbiter`, and has the mesh give it the messages about blocks.
    pub fn launch(mesh: &Mesh, arbiter: &ArbiterHandle) -> Addr<Self> {
        let replies = Arc::new(PendingRequests::new(mesh.clone()));
        let owner = Self { mesh: mesh.clone(), pools: Vec::new(), replies };
        let address = Self::start_in_arbiter(arbiter, |_| owner);
        mesh.register(Destination::KvOwner, address.clone().recipient());
        address
    }

    fn serve(&self, from: NodeId, request: BlockRequest) -> impl Future<Output = ()> + use<> {
        let pools: Vec<_> = self.pools.iter().filter_map(Weak::upgrade).collect();
        let mesh = self.mesh.clone();
        async move {
            let id = request.id;
            let reply = match read(&pools, &request).await {
                Some(blocks) => BlockReply { id, blocks, failure: None },
                None => BlockReply { id, blocks: Vec::new(), failure: Some(not_found()) },
            };
            // A node that cannot be reached learns as much from its link.
            mesh.send(from, reply).ok();
        }
    }
}

/// Reads a request's blocks from the first pool that has them all.
async fn read(pools: &[Arc<PoolReader>], request: &BlockRequest) -> Option<Vec<Bytes>> {
    if request.keys.len() > MAX_KEYS {
        return None;
    }
    let keys: Vec<_> = request.keys.iter().map(|key| wire::key(key)).collect::<Option<_>>()?;
    let heads = request.first_head as usize..request.end_head as usize;
    let query = BlockQuery { layer: request.layer as usize, heads, keys };
    for pool in pools {
        if let Some(blocks) = pool(query.clone()).await {
            return Some(blocks);
        }
    }
    None
}

/// Asks a fetch's sources in turn, until one has the first head of all its blocks.
async fn fetch(
    replies: &PendingRequests<BlockReply>,
    fetch: BlockFetch,
) -> Result<Vec<Bytes>, Failure> {
    let BlockQuery { layer, heads, keys } = fetch.query;
    let keys: Vec<_> = keys.iter().map(|key| Bytes::copy_from_slice(&key.0)).collect();
    let mut last_failure = not_found();
    for source in fetch.sources {
        let request = |id| BlockRequest {
            id,
            layer: layer as u32,
            keys: keys.clone(),
            first_head: heads.start as u32,
            end_head: heads.end as u32,
        };
        match replies.request(source, REPLY_LIMIT, request).await {
            Ok(BlockReply { blocks, failure: None, .. }) => return Ok(blocks),
            Ok(BlockReply { failure: Some(failure), .. }) | Err(failure) => last_failure = failure,
        }
    }
    Err(last_failure)
}

fn not_found() -> Failure {
    Failure::new(FailureKind::Unavailable, "no node has the KV blocks any longer")
}

impl Actor for KvOwner {
    type Context = Context<Self>;
}

impl Handler<GrantPool> for KvOwner {
    type Result = ResponseFuture<Result<KvLease, Failure>>;

    fn handle(&mut self, request: GrantPool, _: &mut Context<Self>) -> Self::Result {
        let GrantPool { budget, bytes, reader } = request;
        self.pools.retain(|pool| pool.strong_count() > 0);
        self.pools.push(Arc::downgrade(&reader));
        Box::pin(async move {
            let mut memory = budget.empty();
            memory.grow_to(bytes).await?;
            Ok(KvLease { memory, _reader: reader })
        })
    }
}

impl Handler<FetchBlocks> for KvOwner {
    type Result = ();

    /// Each stage keeps only a few fetches open, which bounds these tasks.
    fn handle(&mut self, request: FetchBlocks, ctx: &mut Context<Self>) {
        let replies = Arc::clone(&self.replies);
        let task = async move { (request.on_outcome)(fetch(&replies, request.fetch).await) };
        ctx.spawn(task.into_actor(self));
    }
}

impl Handler<Envelope> for KvOwner {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, ctx: &mut Context<Self>) {
        match body {
            // The mailbox waits meanwhile, so the node reads one reply's worth of blocks at a time.
            Body::BlockRequest(request) => ctx.wait(self.serve(from, request).into_actor(self)),
            Body::BlockReply(reply) => self.replies.handle_reply(from, reply.id, reply),
            _ => {}
        }
    }
}
