//! Opens the catalogs of releases that kept a draft model as an entry of its own, named `NAME:draft`.
//!
//! A draft model is a field of its model's entry. Files of either format version may have the old form, and
//! folding one that has the new form changes nothing.

use covey_proto::{
    PipelineId,
    peer::{self, PipelineRole},
};

use crate::catalog::Catalog;

/// Moves each draft model that has an entry of its own into the entry of its model. One whose model is
/// gone, or no longer has `--draft`, is dropped.
pub fn fold_into_models(stored: &mut peer::Catalog) {
    let mut standing = Catalog::default();
    standing.merge(stored.clone());
    // Tombstones stay, since they say which cached weights are to be deleted.
    stored.entries.retain(|entry| {
        entry.model.is_none() || PipelineId::from_name(&entry.name).role() != PipelineRole::Draft
    });
    for entry in &mut stored.entries {
        let Some(model) = &mut entry.model else { continue };
        let drafting = model.options.as_ref().and_then(|options| options.drafting.as_ref());
        // A load that does not stand may have named another draft model. It is profiled if it ever does.
        if drafting.is_some_and(|drafting| drafting.model.is_some())
            && standing.get(&entry.name) == Some(model)
            && let Some(draft) = standing.get(&PipelineId::drafting(&entry.name).to_string())
        {
            model.draft = Some(Box::new(draft.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_proto::{
        NodeId,
        peer::{Drafting, LoadOptions, ModelSource, StoredState, WantedModel, model_source::Place},
    };

    use prost::Message;

    use super::*;
    use crate::store::{FILE_NAME, load, save, stored_models};

    fn model(path: &str, draft: Option<&WantedModel>) -> WantedModel {
        let drafting =
            draft.map(|draft| Drafting { model: draft.source.clone(), ..Default::default() });
        WantedModel {
            source: Some(ModelSource { place: Some(Place::Path(path.into())), quant: "".into() }),
            options: Some(LoadOptions { drafting, ..LoadOptions::default() }),
            header_digest: path.to_owned().into(),
            model_revision: format!("revision of {path}").into(),
            origin: Some(NodeId::from_key([1; 32])),
            draft: None,
        }
    }

    /// Stores loads and unloads as a release did, and opens the file.
    fn reopen(
        format_version: u32,
        writes: &[(&str, Option<&WantedModel>)],
    ) -> (Catalog, tempfile::TempDir) {
        let mut old = Catalog::default();
        for &(name, model) in writes {
            old.put(name, model.cloned(), NodeId::from_key([1; 32]));
            old.record_context(name, 4096);
        }
        let folder = tempfile::tempdir().unwrap();
        let catalog = Some(old.to_message());
        let state = StoredState { format_version, catalog, ..StoredState::default() };
        std::fs::write(folder.path().join(FILE_NAME), state.encode_to_vec()).unwrap();
        let mut opened = Catalog::default();
        opened.merge(load(folder.path()).unwrap().catalog.unwrap());
        (opened, folder)
    }

    #[test]
    fn a_draft_entry_becomes_part_of_its_model_and_stays_so_when_stored_again() {
        let small = model("/small.gguf", None);
        let large = model("/large.gguf", Some(&small));
        let other = model("/other.gguf", None);
        let whole = WantedModel { draft: Some(Box::new(small.clone())), ..large.clone() };
        let writes = [("m:draft", Some(&small)), ("m", Some(&large)), ("n", Some(&other))];
        for format_version in [1, 2] {
            let (opened, folder) = reopen(format_version, &writes);
            assert_eq!(opened.wanted().collect::<Vec<_>>(), [("m", &whole), ("n", &other)]);
            assert_eq!(opened.context("m"), Some(4096));
            assert!(stored_models(folder.path()).unwrap().contains(&small));

            let state = load(folder.path()).unwrap();
            save(folder.path(), state.clone()).unwrap();
            assert_eq!(load(folder.path()).unwrap(), state);
        }
    }

    #[test]
    fn a_draft_entry_that_no_model_uses_is_dropped() {
        let small = model("/small.gguf", None);
        let plain = model("/large.gguf", None);
        let (opened, _folder) = reopen(
            2,
            &[("m:draft", Some(&small)), ("m", Some(&plain)), ("gone:draft", Some(&small))],
        );
        assert_eq!(opened.wanted().collect::<Vec<_>>(), [("m", &plain)]);
    }
}
