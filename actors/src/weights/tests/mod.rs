mod downloads;
mod fixture;
mod identity;
mod pieces;

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use covey_formats::{BlockType, TensorSource};
use covey_model::Synthetic;
use covey_proto::peer::{ModelRevision, ModelSource, model_source::Place};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::testing::{HUB_READ_SIZES, Node, piece_size, weights_config};
use fixture::{COMMIT, Files, Hub, REPO, checkpoint};

const GGUF: &str = "tiny-Q8_0.gguf";

fn resolver(folder: &TempDir, hub: Option<&Hub>) -> SourceResolver {
    SourceResolver::new(weights_config(folder.path(), hub.map(|hub| hub.endpoint.as_str())))
}

fn named(text: impl AsRef<Path>) -> ModelSource {
    parse_source(text.as_ref().to_str().unwrap(), None).unwrap()
}

fn gguf() -> Vec<u8> {
    let folder = tempdir().unwrap();
    Synthetic::dense().write(folder.path().join(GGUF)).unwrap();
    fs::read(folder.path().join(GGUF)).unwrap()
}

fn save(files: Files, folder: &Path) {
    files.into_iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

fn store(node: &Node, hub: Option<&Hub>) -> WeightStore {
    let endpoint = hub.map(|hub| hub.endpoint.as_str());
    WeightStore::start(weights_config(node.folder.path(), endpoint), node.mesh().clone())
}

/// What a node answers to the first profile request of a source.
async fn described(store: &WeightStore, source: ModelSource) -> ModelDescription {
    store
        .describe(&ModelRevision { source: Some(source), ..ModelRevision::default() }, drop)
        .await
        .unwrap()
}

/// Opens a source, and returns the file with the last progress of each activity.
async fn open(resolver: &SourceResolver, source: &ModelSource) -> (WatchedFile, Vec<Progress>) {
    let seen = Arc::new(Mutex::new(Vec::<Progress>::new()));
    let log = Arc::clone(&seen);
    let record = move |progress: Progress| {
        let mut log = log.lock().unwrap();
        log.retain(|earlier| earlier.activity != progress.activity);
        // Hashing is reported only where it takes long.
        log.extend(Some(progress).filter(|progress| progress.activity != "checking"));
    };
    let opened = resolver.open(source, record).await.unwrap();
    (opened, seen.lock().unwrap().clone())
}

#[actix::test]
async fn a_hub_checkpoint_is_planned_without_its_weights_and_then_needs_no_network() {
    let mut files = checkpoint(0.5);
    files.insert("pytorch_model.bin".into(), vec![0; 10]);
    let hub = Hub::start(files).await;
    let folder = tempdir().unwrap();
    let online = resolver(&folder, Some(&hub));
    let described = online.read_header(&named(REPO), drop).await.unwrap();
    assert!(matches!(&described.source.place, Some(Place::Hub(model)) if model.revision == COMMIT));
    assert!(hub.served().sent.keys().all(|name| name.ends_with(".json")));

    let (opened, progress) = open(&online, &described.source).await;
    assert_eq!(digest(opened.header()), described.digest);
    let ends: Vec<_> =
        progress.iter().map(|last| (&*last.activity, last.total_bytes - last.done_bytes)).collect();
    assert_eq!(ends, [("downloading", 0), ("converting", 0)]);
    assert!(!hub.served().sent.contains_key("pytorch_model.bin"));

    let requests = hub.served().requests;
    assert_eq!(online.read_header(&named(REPO), drop).await.unwrap().digest, described.digest);
    let (again, progress) = open(&online, &named(REPO)).await;
    assert_eq!((again.states(), progress), (opened.states(), Vec::new()));
    let (other_type, _) = open(&online, &named(format!("{REPO}:f16"))).await;
    assert_eq!(other_type.header().tensor("blk.0.attn_q.weight").unwrap().ty, BlockType::F16);
    assert_eq!(hub.served().requests, requests);
}

#[actix::test]
async fn a_hub_gguf_gives_its_header_from_its_first_bytes_and_is_pinned_to_its_file() {
    for ignores_ranges in [false, true] {
        let files = [(GGUF.into(), gguf()), ("tiny-F16.gguf".into(), vec![0; 9])];
        let hub = Hub::start(files.into()).await;
        let folder = tempdir().unwrap();
        hub.served().ignores_ranges = ignores_ranges;
        let described =
            resolver(&folder, Some(&hub)).read_header(&named(REPO), drop).await.unwrap();
        assert_eq!(*described.header, Synthetic::dense().header().unwrap());
        assert_eq!(described.source.quant, GGUF);
        assert!(ignores_ranges || hub.served().sent[GGUF] < gguf().len() / 4);

        let (opened, _) = open(&resolver(&folder, Some(&hub)), &described.source).await;
        assert!(fs::read(opened.path()).unwrap() == gguf());
        assert_eq!(open(&resolver(&folder, None), &named(REPO)).await.0.states(), opened.states());
    }
}

/// The model of [`gguf`] in two parts, as `llama-gguf-split` writes them.
fn parts() -> Files {
    let model = Synthetic::dense().build().unwrap();
    let folder = tempdir().unwrap();
    let whole = model.header();
    let part = |(index, tensors): (usize, &[covey_formats::TensorInfo])| {
        let mut metadata = if index == 0 { whole.metadata.clone() } else { Default::default() };
        metadata.insert("split.no", index as u16);
        metadata.insert("split.count", 2u16);
        metadata.insert("split.tensors.count", whole.tensors.len() as i32);
        let header = covey_formats::Header::new(metadata, tensors.to_vec()).unwrap();
        let path = folder.path().join(GGUF);
        let mut writer = covey_formats::Writer::create(&path, &header).unwrap();
        tensors.iter().for_each(|tensor| writer.write(&bytes_of(&model, tensor)).unwrap());
        writer.finish().unwrap();
        (format!("tiny-Q8_0-0000{}-of-00002.gguf", index + 1), fs::read(path).unwrap())
    };
    whole.tensors.chunks(whole.tensors.len().div_ceil(2)).enumerate().map(part).collect()
}

fn bytes_of(source: &dyn TensorSource, tensor: &covey_formats::TensorInfo) -> Vec<u8> {
    let mut bytes = vec![0; tensor.bytes() as usize];
    source.read(tensor, 0, &mut bytes).unwrap();
    bytes
}

#[actix::test]
async fn a_split_file_is_the_whole_model_and_a_missing_part_is_named() {
    let hub = Hub::start(parts()).await;
    let folder = tempdir().unwrap();
    let resolver = resolver(&folder, Some(&hub));
    let whole = Synthetic::dense().build().unwrap();
    let described = resolver.read_header(&named(REPO), drop).await.unwrap();
    assert_eq!(*described.header, *whole.header());
    let (opened, _) = open(&resolver, &described.source).await;
    assert_eq!(digest(opened.header()), described.digest);
    for tensor in &whole.header().tensors {
        assert!(bytes_of(&opened, tensor) == bytes_of(&whole, tensor), "{}", tensor.name);
    }

    let first = named(opened.path());
    let second = "tiny-Q8_0-00002-of-00002.gguf";
    assert_eq!(default_name(&first), "tiny-Q8_0");
    fs::remove_file(opened.path().with_file_name(second)).unwrap();
    let error = resolver.read_header(&first, drop).await.unwrap_err().to_string();
    assert!(error.contains(second) && error.contains("missing"), "{error}");
}

#[actix::test]
async fn an_interrupted_download_goes_on_from_where_it_stopped() {
    for ignores_ranges in [false, true] {
        let hub = Hub::start([(GGUF.into(), gguf())].into()).await;
        let folder = tempdir().unwrap();
        let resolver = resolver(&folder, Some(&hub));
        let kept = 2 * HUB_READ_SIZES.max_request_bytes as usize;
        hub.served().fails_from = Some(kept);
        let error = resolver.open(&named(REPO), |_| {}).await.unwrap_err();
        assert!(matches!(error, WeightsError::Unavailable(_)), "{error}");

        hub.served().fails_from = None;
        hub.served().ignores_ranges = ignores_ranges;
        hub.served().sent.clear();
        let (opened, _) = open(&resolver, &named(REPO)).await;
        assert!(fs::read(opened.path()).unwrap() == gguf());
        assert!(ignores_ranges || hub.served().sent[GGUF] == gguf().len() - kept);
    }
}

#[actix::test]
async fn two_nodes_on_one_cache_download_and_convert_once() {
    let hub = Hub::start(checkpoint(0.5)).await;
    let folder = tempdir().unwrap();
    let resolver = resolver(&folder, Some(&hub));
    let source = named(REPO);
    let (first, second) = tokio::join!(open(&resolver, &source), open(&resolver, &source));
    assert_eq!(first.0.states(), second.0.states());
    let sizes = checkpoint(0.5).into_iter().map(|(name, bytes)| (name, bytes.len())).collect();
    assert_eq!(hub.served().sent, sizes);
}

#[actix::test]
async fn what_the_hub_cannot_give_is_explained() {
    let cut = gguf()[..50_000].to_vec();
    let hub = Hub::start([(GGUF.into(), cut)].into()).await;
    let folder = tempdir().unwrap();
    let told = async |resolver: SourceResolver, name: &str| {
        resolver.read_header(&named(name), drop).await.unwrap_err().to_string()
    };
    for (name, reason) in
        [("owner/absent", "check the name"), ("owner/tiny:Q2_K", GGUF), (REPO, "cut short")]
    {
        let told = told(resolver(&folder, Some(&hub)), name).await;
        assert!(told.contains(reason), "{told}");
    }
    let mut config = weights_config(folder.path(), Some(&hub.endpoint));
    config.hub.token = Some("expired".into());
    assert!(told(SourceResolver::new(config), REPO).await.contains("HF_TOKEN"));
    assert!(told(resolver(&folder, None), REPO).await.contains("HF_ENDPOINT"));
}

#[actix::test]
async fn a_folder_is_converted_again_only_when_it_or_its_conversion_has_changed() {
    let model = tempdir().unwrap();
    let folder = tempdir().unwrap();
    let resolver = resolver(&folder, None);
    let source = named(model.path());
    let error = resolver.read_header(&source, drop).await.unwrap_err().to_string();
    assert!(error.contains("no config.json"), "{error}");
    save(checkpoint(0.5), model.path());
    let (first, _) = open(&resolver, &source).await;
    let bytes = fs::read(first.path()).unwrap();
    fs::write(model.path().join("README.md"), "A note.").unwrap();
    assert_eq!(open(&resolver, &source).await.1, []);

    fs::write(first.path(), &bytes[..1000]).unwrap();
    assert!(fs::read(open(&resolver, &source).await.0.path()).unwrap() == bytes);

    let mut rotten = bytes.clone();
    rotten[bytes.len() - 40] ^= 1;
    fs::write(first.path(), rotten).unwrap();
    assert!(fs::read(open(&resolver, &source).await.0.path()).unwrap() == bytes);

    save(checkpoint(0.25), model.path());
    let (tuned, _) = open(&resolver, &source).await;
    assert_eq!(tuned.header(), first.header());
    assert!(fs::read(tuned.path()).unwrap() != bytes && !first.path().exists());
}

#[actix::test]
async fn a_node_that_cannot_read_a_model_gets_its_header_from_a_peer() {
    let nodes = Node::pair().await;
    let [holder, asker] = nodes.each_ref().map(|node| store(node, None));
    let path = nodes[0].folder.path().join(GGUF);
    fs::write(&path, gguf()).unwrap();
    let ModelDescription { header, digest, .. } = described(&holder, named(path)).await;
    let holders = [covey_proto::NodeId::from_key([1; 32]), nodes[0].id()];
    assert!(asker.header(&[0; 32], &holders).await.is_err());
    assert!(asker.header(&digest, &[]).await.is_err());
    assert_eq!(asker.header(&digest, &holders).await.unwrap(), header);
    assert_eq!(asker.header(&digest, &[]).await.unwrap(), header);
}
