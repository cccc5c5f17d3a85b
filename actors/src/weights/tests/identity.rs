//! Files that have one header and other weights.

use covey_proto::peer::SourceAccess;

use super::*;

/// The file of [`gguf`], with one weight changed.
pub fn tuned() -> Vec<u8> {
    let mut bytes = gguf();
    let at = bytes.len() - 40;
    bytes[at] ^= 1;
    bytes
}

/// Writes over a file and puts its time back, as `cp -p` may.
fn overwrite(path: &Path, bytes: &[u8]) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    fs::write(path, bytes).unwrap();
    // Other systems tell a change by this time alone.
    if cfg!(unix) {
        fs::File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
    }
}

/// The revision that `node` computes for the source at `path`, of which it is the reader.
async fn load(store: &WeightStore, node: &Node, path: &Path) -> ModelRevision {
    let ModelDescription { source, digest, inventory, .. } = described(store, named(path)).await;
    ModelRevision {
        source: Some(source),
        header_digest: digest.to_vec().into(),
        id: inventory.model_revision,
        readers: vec![node.id()],
        origin: Some(node.id()),
        ..ModelRevision::default()
    }
}

async fn acquire(
    store: &WeightStore,
    model_revision: &ModelRevision,
) -> Result<AcquiredWeights, covey_proto::Failure> {
    store.acquire(model_revision, store.header_of(model_revision).await?, Vec::new(), drop).await
}

fn read_first_byte(source: &dyn TensorSource) -> Result<(), covey_formats::FormatError> {
    source.read(&source.header().tensors[0], 0, &mut [0])
}

#[actix::test]
async fn a_file_or_a_checkpoint_is_used_only_while_it_has_the_model_revisions_weights() {
    let gguf_files = [gguf(), tuned()].map(|bytes| Files::from([(GGUF.into(), bytes)]));
    for [original, tuned] in [gguf_files, [checkpoint(0.5), checkpoint(0.25)]] {
        let node = Node::start(&crate::Secret::generate(), &[]).await;
        let store = store(&node, None);
        let folder = tempdir().unwrap();
        save(original.clone(), folder.path());
        let model_revision = load(&store, &node, folder.path()).await;
        acquire(&store, &model_revision).await.unwrap();

        tuned.iter().for_each(|(name, bytes)| overwrite(&folder.path().join(name), bytes));
        let inventory = store.describe(&model_revision, drop).await.unwrap().inventory;
        assert_eq!(
            (inventory.access(), &inventory.model_revision),
            (SourceAccess::Peers, &model_revision.id)
        );
        assert!(inventory.source_error.contains("has changed"), "{inventory:?}");
        assert!(
            acquire(&store, &model_revision).await.err().unwrap().message.contains("has changed")
        );

        save(original, folder.path());
        assert_eq!(
            store.describe(&model_revision, drop).await.unwrap().inventory.access(),
            SourceAccess::Local
        );
        acquire(&store, &model_revision).await.unwrap();
    }
}

#[actix::test]
async fn an_open_file_that_is_overwritten_fails_its_reads() {
    let node = Node::start(&crate::Secret::generate(), &[]).await;
    let store = store(&node, None);
    let path = node.folder.path().join(GGUF);
    fs::write(&path, gguf()).unwrap();
    let open = acquire(&store, &load(&store, &node, &path).await).await.unwrap();
    read_first_byte(&*open.source).unwrap();
    overwrite(&path, &tuned());
    let error = read_first_byte(&*open.source).unwrap_err().to_string();
    assert!(error.contains("has changed") && error.contains(GGUF), "{error}");
}

#[cfg(unix)]
#[actix::test]
async fn an_open_file_that_is_renamed_over_goes_on_serving_its_model_revision() {
    let node = Node::start(&crate::Secret::generate(), &[]).await;
    let store = store(&node, None);
    let [path, other] = [GGUF, "other"].map(|name| node.folder.path().join(name));
    fs::write(&path, gguf()).unwrap();
    let model_revision = load(&store, &node, &path).await;
    let open = acquire(&store, &model_revision).await.unwrap();
    fs::write(&other, tuned()).unwrap();
    fs::rename(other, &path).unwrap();

    read_first_byte(&*open.source).unwrap();
    assert_eq!(
        store.describe(&model_revision, drop).await.unwrap().inventory.access(),
        SourceAccess::Local
    );
    assert_eq!(acquire(&store, &model_revision).await.unwrap().fingerprint, open.fingerprint);
    assert_ne!(load(&store, &node, &path).await.id, model_revision.id);
}
