//! Pieces on their way from peers and from the hub.

use std::time::Duration;

use covey_formats::Header;
use covey_model::spec::Extent;
use covey_proto::{
    Body, Destination, Failure, FailureKind,
    peer::{
        Catalog, CatalogEntry, Piece, PieceReply, PieceRequest, WantedModel, piece_reply::Outcome,
    },
};
use tokio::sync::watch;

use super::*;
use crate::weights::{
    cache::Priority,
    piece_cache::{PieceCache, hashed},
    pieces::{Part, PieceId},
};

/// Acquires the last tensor, and checks it against the model's own.
async fn acquire_last(
    store: &WeightStore,
    model_revision: &ModelRevision,
    header: Arc<Header>,
) -> u64 {
    let place = header.tensors.len() - 1;
    let model = Synthetic::dense().build().unwrap();
    let tensor = header.tensors[place].clone();
    let extents = vec![Extent { tensor: place, bytes: 0..tensor.bytes() }];
    let acquired = store.acquire(model_revision, header, extents, drop).await.unwrap();
    assert!(
        bytes_of(&*acquired.source, &tensor) == bytes_of(&model, &model.header().tensors[place])
    );
    tensor.bytes()
}

/// Acquires the last tensor from a peer that passes each of its replies, with its number, through
/// `spoil`.
async fn acquire_despite(source: Option<ModelSource>, spoil: impl Fn(usize, Piece) -> Outcome) {
    let [holder, asker] = Node::pair().await;
    let model = Synthetic::dense().build().unwrap();
    let header = Arc::new(model.header().clone());
    let model_revision = ModelRevision {
        source,
        id: vec![1].into(),
        readers: vec![holder.id()],
        ..ModelRevision::default()
    };
    let mut requests = holder.inbox(Destination::Weights);
    let mesh = holder.mesh().clone();
    let serve = async {
        for count in 0.. {
            let envelope = requests.next().await;
            let Body::PieceRequest(request) = envelope.body else { continue };
            let id = PieceId::requested(&request);
            let (tensor, range) = piece_size().locate(model.header(), id).unwrap();
            let data = bytes_of(&model, tensor)[range.start as usize..range.end as usize].to_vec();
            let hash = blake3::hash(&data).as_bytes().to_vec().into();
            let outcome = Some(spoil(count, Piece { data: data.into(), hash }));
            mesh.send(envelope.from, PieceReply { id: request.id, outcome }).unwrap();
        }
    };
    let store = store(&asker, None);
    tokio::select! {
        () = serve => unreachable!(),
        _ = acquire_last(&store, &model_revision, header) => {}
    }
}

#[actix::test]
async fn a_rank_fetches_only_its_rows_and_after_a_new_cut_only_those_that_it_lacks() {
    let [holder, asker] = Node::pair().await;
    let model = Synthetic::dense().build().unwrap();
    let header = Arc::new(model.header().clone());
    let place = header.tensors.iter().position(|tensor| tensor.bytes() >= 9000).unwrap();
    let tensor = &header.tensors[place];
    let truth = bytes_of(&model, tensor);
    let model_revision =
        ModelRevision { id: vec![1].into(), readers: vec![holder.id()], ..Default::default() };
    let mut requests = holder.inbox(Destination::Weights);
    let served_bytes = std::cell::Cell::new(0);
    let serve = async {
        loop {
            let Body::PieceRequest(request) = requests.next().await.body else { continue };
            let (_, range) = piece_size().locate(&header, PieceId::requested(&request)).unwrap();
            served_bytes.set(served_bytes.get() + range.end - range.start);
            let piece = hashed(truth[range.start as usize..range.end as usize].to_vec().into());
            let reply = PieceReply { id: request.id, outcome: Some(Outcome::Piece(piece)) };
            holder.mesh().send(asker.id(), reply).unwrap();
        }
    };
    let store = store(&asker, None);
    let ask = async {
        for (bytes, new_bytes) in [(1000..5000, 4000), (500..6000, 1500), (700..5500, 0)] {
            let extents = vec![Extent { tensor: place, bytes: bytes.clone() }];
            let acquire = store.acquire(&model_revision, Arc::clone(&header), extents, drop);
            let source = acquire.await.unwrap().source;
            let mut read = vec![0; (bytes.end - bytes.start) as usize];
            source.read(tensor, bytes.start, &mut read).unwrap();
            assert!(read == truth[bytes.start as usize..bytes.end as usize]);
            assert_eq!(served_bytes.take(), new_bytes);
            assert!(source.read(tensor, 0, &mut [0; 600]).is_err());
        }
    };
    tokio::select! {
        () = serve => unreachable!(),
        () = ask => {}
    }

    // After a restart, a peer is served any bytes that the parts have between them.
    let folder = store.exchange.resolver.cache.piece_folder(&model_revision.id);
    let restarted = PieceCache::new(folder, Arc::clone(&header), piece_size());
    let whole = PieceId::new(place as u32, 0);
    let across = PieceId { part: Some(Part { start: 600, end: 2000 }), ..whole };
    assert!(restarted.get(across).unwrap().data == truth[600..2000]);
    assert_eq!(restarted.get(whole), None);
}

#[actix::test]
async fn a_piece_that_arrives_corrupt_is_fetched_again() {
    let corrupt = |count, piece: Piece| {
        let mut data = piece.data.to_vec();
        data[0] ^= u8::from(count < 3);
        Outcome::Piece(Piece { data: data.into(), ..piece })
    };
    acquire_despite(None, corrupt).await;
}

#[actix::test]
async fn a_holder_that_hears_of_the_model_late_serves_it_though_the_hub_is_out_of_reach() {
    let late = |count, piece| match count {
        0..3 => Outcome::Failure(Failure::new(FailureKind::NotFound, "no such model")),
        _ => Outcome::Piece(piece),
    };
    acquire_despite(Some(ModelSource { quant: GGUF.into(), ..named(REPO) }), late).await;
}

#[actix::test]
async fn spare_copies_that_wait_for_one_fetch_hold_up_no_other() {
    let [holder, asker] = Node::pair().await;
    let mut requests = holder.inbox(Destination::Weights);
    let store = store(&asker, None);
    let model_revision = ModelRevision {
        id: vec![1].into(),
        readers: vec![holder.id()],
        ..ModelRevision::default()
    };
    let header = Arc::new(Synthetic::dense().header().unwrap());
    let piece_cache = store.exchange.piece_cache(&model_revision, header).await.unwrap();
    let fetch = |tensor, priority| {
        let pieces = [PieceId::new(tensor, 0)].into();
        store.exchange.fetch(&model_revision, &piece_cache, pieces, priority, &drop)
    };
    let mut next_asked = async || match requests.next().await.body {
        Body::PieceRequest(request) => request.tensor,
        _ => panic!("not a request for a piece"),
    };
    // The holder never answers, so the first fetch stays under way.
    let spare = async {
        assert_eq!(next_asked().await, 0);
        let later = async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            fetch(2, Priority::Load).await
        };
        tokio::select! {
            _ = futures::future::join(fetch(1, Priority::Prefetch), later) => unreachable!(),
            tensor = next_asked() => tensor,
        }
    };
    tokio::select! {
        _ = fetch(0, Priority::Load) => panic!("the second fetch waited for the first"),
        tensor = spare => assert_eq!(tensor, 2),
    }
}

#[actix::test]
async fn with_no_peer_a_node_takes_just_its_ranges_from_the_hub() {
    let hub = Hub::start([(GGUF.into(), gguf())].into()).await;
    let node = Node::start(&crate::Secret::generate(), &[]).await;
    let store = store(&node, Some(&hub));
    let ModelDescription { source, header, .. } = described(&store, named(REPO)).await;
    let header_bytes = hub.served().sent[GGUF];
    let model_revision =
        ModelRevision { source: Some(source), id: vec![1].into(), ..ModelRevision::default() };
    let bytes = acquire_last(&store, &model_revision, header).await as usize;
    assert!(hub.served().sent[GGUF] <= 2 * header_bytes + bytes);
}

#[actix::test]
async fn a_reader_that_keeps_failing_to_open_its_source_is_not_waited_for() {
    let [holder, asker] = Node::pair().await;
    let mut requests = holder.inbox(Destination::Weights);
    let serve = async {
        for count in 0.. {
            let Body::PieceRequest(request) = requests.next().await.body else { continue };
            let outcome = Some(match count % 2 {
                0 => Outcome::Preparing(Progress::default()),
                _ => Outcome::Failure(Failure::new(FailureKind::Unavailable, "it has changed")),
            });
            holder.mesh().send(asker.id(), PieceReply { id: request.id, outcome }).unwrap();
        }
    };
    let model_revision = ModelRevision {
        id: vec![1].into(),
        readers: vec![holder.id()],
        ..ModelRevision::default()
    };
    let header = Arc::new(Synthetic::dense().header().unwrap());
    let extents = vec![Extent { tensor: 0, bytes: 0..1 }];
    let store = store(&asker, None);
    tokio::select! {
        () = serve => unreachable!(),
        acquired = crate::testing::patiently(store.acquire(&model_revision, header, extents, drop)) => {
            assert!(acquired.err().unwrap().message.contains("it has changed"));
        }
    }
}

#[actix::test]
async fn a_peer_is_served_only_the_pieces_of_a_catalogued_model() {
    let [holder, asker] = Node::pair().await;
    let store = store(&holder, None);
    let path = holder.folder.path().join(GGUF);
    fs::write(&path, gguf()).unwrap();
    let ModelDescription { source, digest, inventory, .. } = described(&store, named(&path)).await;
    let id = inventory.model_revision;
    let header_digest = digest.to_vec().into();
    let model_revision = id.clone();
    let model =
        WantedModel { source: Some(source), header_digest, model_revision, ..Default::default() };
    let entry = CatalogEntry { name: "m".into(), model: Some(model), ..Default::default() };
    let catalog = watch::Sender::new(Catalog { entries: vec![entry] });
    store.follow_catalog(catalog.subscribe());

    let mut replies = asker.inbox(Destination::Weights);
    let mut is_served = async |model_revision: &[u8], tensor, piece| loop {
        let model_revision = model_revision.to_vec().into();
        let request = PieceRequest {
            model_revision,
            tensor,
            piece,
            is_for_reader: true,
            ..Default::default()
        };
        asker.mesh().send(holder.id(), request).unwrap();
        let Body::PieceReply(reply) = replies.next().await.body else { panic!("not a piece") };
        match reply.outcome.unwrap() {
            Outcome::Preparing(_) => {}
            outcome => return matches!(outcome, Outcome::Piece(_)),
        }
    };
    crate::testing::patiently(async { while !is_served(&id, 0, 0).await {} }).await;
    assert!(!is_served(path.to_str().unwrap().as_bytes(), 0, 0).await);
    assert!(!is_served(&id, u32::MAX, 0).await && !is_served(&id, 0, u32::MAX).await);
}

#[actix::test]
async fn a_removal_from_before_a_node_joined_leaves_its_downloads() {
    let hub = Hub::start(checkpoint(0.5)).await;
    let node = Node::start(&crate::Secret::generate(), &[]).await;
    let store = store(&node, Some(&hub));
    let catalog = watch::Sender::new(Catalog::default());
    store.follow_catalog(catalog.subscribe());
    let mut paths = Vec::new();
    for quant in ["q4_0", "f16"] {
        let source = ModelSource { quant: quant.into(), ..named(REPO) };
        paths.push(store.open(&source, drop).await.unwrap().path().to_owned());
    }
    let removal = |quant: &str, node| CatalogEntry {
        name: quant.into(),
        former: Some(ModelSource { quant: quant.into(), ..named(REPO) }),
        removed_on: vec![node],
        ..Default::default()
    };
    let is_gone = async |path: &Path| {
        while path.exists() {
            tokio::task::yield_now().await;
        }
    };
    let other = covey_proto::NodeId::from_key([1; 32]);
    catalog
        .send_replace(Catalog { entries: vec![removal("q4_0", other), removal("f16", node.id())] });
    crate::testing::patiently(is_gone(&paths[1])).await;
    assert!(paths[0].exists());
    catalog.send_replace(Catalog { entries: vec![removal("", node.id())] });
    crate::testing::patiently(is_gone(&paths[0])).await;
}
