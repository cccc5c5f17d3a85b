//! Whole files from a hub that misbehaves, and their removal.

use covey_convert::SINGLE_SHARD;
use covey_proto::peer::WantedModel;

use super::*;
use crate::weights::hub_cache::listing;

async fn hub_with_gguf() -> Hub {
    Hub::start([(GGUF.into(), gguf())].into()).await
}

#[actix::test]
async fn a_download_goes_on_through_more_cuts_than_it_would_bear_without_progress() {
    let hub = hub_with_gguf().await;
    let folder = tempdir().unwrap();
    hub.served().cuts_after = Some(gguf().len() / 20);
    let (file, _) = open(&resolver(&folder, Some(&hub)), &named(REPO)).await;
    assert!(fs::read(file.path()).unwrap() == gguf());
    assert_eq!(hub.served().sent[GGUF], gguf().len());
}

#[actix::test]
async fn a_rate_limit_is_waited_out_and_shown() {
    let hub = hub_with_gguf().await;
    let folder = tempdir().unwrap();
    hub.served().limited_requests = 1;
    let (_, progress) = open(&resolver(&folder, Some(&hub)), &named(REPO)).await;
    assert_eq!(progress[0].activity, "waiting 1 s for the hub's rate limit");
}

#[actix::test]
async fn wrong_bytes_of_the_right_size_never_take_a_name_in_the_cache() {
    let hub = hub_with_gguf().await;
    let folder = tempdir().unwrap();
    let resolver = resolver(&folder, Some(&hub));
    hub.served().is_corrupting = true;
    let error = resolver.open(&named(REPO), drop).await.unwrap_err().to_string();
    assert!(error.contains("SHA-256"), "{error}");
    let left = listing(&folder.path().join("hub"));
    assert!(left.values().all(|&bytes| bytes < 100), "{left:?}");

    hub.served().is_corrupting = false;
    assert!(fs::read(open(&resolver, &named(REPO)).await.0.path()).unwrap() == gguf());
}

#[actix::test]
async fn a_cached_file_with_wrong_bytes_is_downloaded_again_or_refused() {
    let hub = hub_with_gguf().await;
    let folder = tempdir().unwrap();
    let path = open(&resolver(&folder, Some(&hub)), &named(REPO)).await.0.path().to_owned();
    // Without its record, the file is like one that another program has left.
    for has_record in [true, false] {
        fs::write(&path, identity::tuned()).unwrap();
        if has_record {
            let error = resolver(&folder, None).open(&named(REPO), drop).await.unwrap_err();
            assert!(error.to_string().contains("has changed"), "{error}");
        } else {
            fs::remove_dir_all(folder.path().join("cache")).unwrap();
        }
        open(&resolver(&folder, Some(&hub)), &named(REPO)).await;
        assert!(fs::read(&path).unwrap() == gguf());
    }
}

#[actix::test]
async fn removal_keeps_a_download_or_a_conversion_that_a_model_was_loaded_from_by_its_path() {
    for (files, loads_folder) in
        [([(GGUF.into(), gguf())].into(), false), (checkpoint(0.5), false), (checkpoint(0.5), true)]
    {
        let hub = Hub::start(files).await;
        let folder = tempdir().unwrap();
        let resolver = resolver(&folder, Some(&hub));
        let mut path = open(&resolver, &named(REPO)).await.0.path().to_owned();
        if loads_folder {
            path = resolver.fetch(&named(REPO), drop).await.unwrap();
        }
        let by_path = named(&path);
        let other = WantedModel { source: Some(by_path.clone()), ..WantedModel::default() };
        assert_eq!(resolver.remove(&named(REPO), &[other]), Removal::InUse);
        open(&resolver, &by_path).await;

        assert_eq!(resolver.remove(&named(REPO), &[]), Removal::Removed);
        assert!(resolver.open(&by_path, drop).await.is_err());
    }
}

#[actix::test]
async fn a_single_file_on_the_hub_wins_over_a_stale_index() {
    let mut files = checkpoint(0.5);
    files.retain(|name, _| name.ends_with(".json"));
    let single = fixture::checkpoint_in([SINGLE_SHARD; 2], 0.5).remove_entry(SINGLE_SHARD);
    files.extend(single);
    let hub = Hub::start(files).await;
    let folder = tempdir().unwrap();
    let resolver = resolver(&folder, Some(&hub));
    let planned = resolver.read_header(&named(REPO), drop).await.unwrap().header;
    assert!(*open(&resolver, &named(REPO)).await.0.header() == *planned);
}

#[actix::test]
async fn a_checkpoint_that_cannot_load_is_refused_before_its_download_but_still_tokenizes() {
    let cases = [
        (r#""num_hidden_layers":1"#, r#""num_hidden_layers":2"#, "model.layers.1.", 2000),
        (r#""llama""#, r#""idefics3""#, "\"idefics3\" is not supported", 0),
    ];
    for (setting, changed, expected, most_bytes) in cases {
        let mut files = fixture::checkpoint_in([SINGLE_SHARD; 2], 0.5);
        files.retain(|name, _| !name.contains("index"));
        let config = String::from_utf8_lossy(&files["config.json"]).replace(setting, changed);
        files.insert("config.json".into(), config.into());
        let hub = Hub::start(files).await;
        let folder = tempdir().unwrap();
        let resolver = resolver(&folder, Some(&hub));
        let planned = resolver.identify(&named(REPO), &|_| {}).await.map(drop);
        let loaded = resolver.open(&named(REPO), drop).await.map(drop);
        for error in [planned, loaded].map(|result| result.unwrap_err().to_string()) {
            assert!(error.contains(expected) && !error.contains("again"), "{error}");
        }
        assert!(hub.served().sent.get(SINGLE_SHARD).is_none_or(|&sent| sent <= 2 * most_bytes));
        let vocabulary = resolver.read_vocabulary(&named(REPO), drop).await.unwrap();
        assert_eq!(vocabulary.required("tokenizer.ggml.pre"), Ok("gpt-2"));
    }
}
