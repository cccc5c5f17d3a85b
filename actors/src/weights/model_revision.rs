//! A model's identity, which covers its tensors' bytes.
//!
//! An id has three fields: a hash of the source, the header and the weights; a hash of the weights
//! alone; and the kind of source. The weights' hash comes from the bytes of a user's files, or from
//! a hub model's commit, which fixes the hub's own hash of each file.
//!
//! Version 0.1.0 stored ids of one field, which say nothing of a user's bytes.

use bytes::Bytes;
use covey_proto::peer::{ModelRevision, ModelSource, model_source::Place};

use super::Digest;

const HASH_BYTES: usize = 16;
const UNCHECKED_ID_BYTES: usize = 32;

/// The kind of source. Each number is also the version of the id's layout.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Gguf = 1,
    Checkpoint = 2,
}

/// How a node's own copy of a source compares with a revision in the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RevisionMatch {
    Same,
    /// The copy has the same weights, but an earlier release gave them another id or converted them
    /// differently.
    Successor,
    /// Only the node that computed the revision's id can tell which weights were meant.
    Unknown,
    Other,
}

pub(super) fn id(source: &ModelSource, header: &Digest, kind: Kind, weights: &Digest) -> Bytes {
    // The header says which type a checkpoint is converted to, however the user spelled that.
    let place = ModelSource { place: source.place.clone(), quant: String::new() }.to_string();
    let whole =
        blake3::Hasher::new_keyed(header).update(weights).update(place.as_bytes()).finalize();
    [&whole.as_bytes()[..HASH_BYTES], &weights[..HASH_BYTES], &[kind as u8]].concat().into()
}

/// Whether every node's copy has yet to be hashed for the first time, as after an upgrade from 0.1.0.
pub(super) fn awaits_first_check(model_revision: &ModelRevision) -> bool {
    model_revision.id.len() == UNCHECKED_ID_BYTES && !is_on_hub(model_revision)
}

fn is_on_hub(model_revision: &ModelRevision) -> bool {
    matches!(model_revision.source, Some(ModelSource { place: Some(Place::Hub(_)), .. }))
}

/// Compares a copy that has the id `own` and this header with `model_revision`.
pub(super) fn compare(
    own: &[u8],
    header: &Digest,
    model_revision: &ModelRevision,
    is_origin: bool,
) -> RevisionMatch {
    let has_same_header = model_revision.header_digest == header[..];
    let is_checkpoint = own.last() == Some(&(Kind::Checkpoint as u8));
    let is_unchecked = model_revision.id.len() == UNCHECKED_ID_BYTES;
    let is_same = model_revision.id.is_empty()
        || model_revision.id == own
        || (is_unchecked && is_on_hub(model_revision));
    let may_succeed = if is_unchecked {
        has_same_header || is_checkpoint
    } else {
        is_checkpoint && model_revision.id.get(HASH_BYTES..) == own.get(HASH_BYTES..)
    };
    if has_same_header && is_same {
        RevisionMatch::Same
    } else if !may_succeed {
        RevisionMatch::Other
    } else if is_origin {
        RevisionMatch::Successor
    } else {
        RevisionMatch::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, RevisionMatch::*, *};
    use crate::parse_source;

    #[test]
    fn only_the_same_weights_are_the_same_model_revision_or_succeed_it() {
        let path = ModelSource { place: Some(Place::Path("/m".into())), quant: String::new() };
        let hub = parse_source("owner/repo", None).unwrap();
        // The model revision has header 1 and weights 1.
        for (source, kind, is_unchecked, header, weights, on_origin, elsewhere) in [
            (&path, Gguf, false, 1, 1, Same, Same),
            (&path, Gguf, false, 1, 2, Other, Other),
            (&path, Gguf, false, 2, 1, Other, Other),
            (&path, Checkpoint, false, 2, 1, Successor, Unknown),
            (&path, Checkpoint, false, 2, 2, Other, Other),
            (&path, Gguf, true, 1, 1, Successor, Unknown),
            (&path, Gguf, true, 2, 1, Other, Other),
            (&path, Checkpoint, true, 2, 1, Successor, Unknown),
            (&hub, Gguf, true, 1, 1, Same, Same),
            (&hub, Checkpoint, true, 2, 1, Successor, Unknown),
        ] {
            let model_revision = ModelRevision {
                source: Some(source.clone()),
                header_digest: vec![1; 32].into(),
                id: match is_unchecked {
                    true => vec![9; UNCHECKED_ID_BYTES].into(),
                    false => id(source, &[1; 32], kind, &[1; 32]),
                },
                ..ModelRevision::default()
            };
            let own = id(source, &[header; 32], kind, &[weights; 32]);
            let found =
                [true, false].map(|origin| compare(&own, &[header; 32], &model_revision, origin));
            assert_eq!(found, [on_origin, elsewhere], "{source} {is_unchecked} {header} {weights}");
        }
    }
}
