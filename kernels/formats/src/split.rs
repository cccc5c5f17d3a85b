//! A model that is split over several GGUF files, named `STEM-00001-of-00003.gguf` and so on. The
//! first file has the metadata, and each has some of the tensors.

use crate::{FormatError, Header, MAX_HEADER_BYTES, ollama};

/// This is more parts than any published model has.
const MAX_PARTS: u32 = 999;

/// A file name's place in a split model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartName<'a> {
    /// The text before the numbers.
    pub stem: &'a str,
    /// The part's number, counted from 1.
    pub number: u32,
    /// The number of parts in the model.
    pub count: u32,
}

impl<'a> PartName<'a> {
    /// Reads a name or a path, if it is that of a part.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let part = Self { stem, number: number.parse().ok()?, count: count.parse().ok()? };
        let is_possible = (1..=part.count).contains(&part.number) && part.count <= MAX_PARTS;
        (is_possible && number.len() == 5 && count.len() == 5).then_some(part)
    }

    /// Returns the names of all parts of the model that `name` belongs to, or `name` alone if it is
    /// not a part.
    pub fn all(name: &str) -> Vec<String> {
        match PartName::parse(name) {
            Some(PartName { stem, count, .. }) => {
                (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
            }
            None => vec![name.to_owned()],
        }
    }
}

impl Header {
    /// The number of files that the model has.
    pub(crate) fn part_count(&self) -> usize {
        self.metadata.optional("split.count").ok().flatten().unwrap_or(1).max(1)
    }

    /// Checks that the parts read so far fit in one header, before another is read.
    pub fn check_parts<'a>(parts: impl Iterator<Item = &'a Self>) -> Result<(), FormatError> {
        match parts.map(Self::encoded_len).sum::<u64>() {
            ..=MAX_HEADER_BYTES => Ok(()),
            bytes => Err(FormatError::Malformed(format!("its parts' headers have {bytes} bytes"))),
        }
    }

    /// Joins the headers of all of a model's parts, in order, into the header of one file in
    /// llama.cpp's conventions. The tensors keep their order, but only the parts' own headers say
    /// where their bytes are.
    pub fn join(parts: Vec<Self>) -> Result<Self, FormatError> {
        let mut header = Self::concatenate(parts)?;
        ollama::translate(&mut header);
        header.check()?;
        Ok(header)
    }

    fn concatenate(mut parts: Vec<Self>) -> Result<Self, FormatError> {
        let found = parts.len();
        let count = parts.first().map_or(1, Self::part_count);
        if found != count {
            return Err(FormatError::PartsNotFound { count });
        } else if count == 1 {
            return Ok(parts.remove(0));
        }
        let tensors: Vec<_> = parts.iter().flat_map(|part| &part.tensors).cloned().collect();
        let stated = |part: &Self, key| part.metadata.optional::<usize>(key).ok().flatten();
        let fits = |(index, part)| {
            stated(part, "split.no") == Some(index)
                && stated(part, "split.tensors.count") == Some(tensors.len())
        };
        if !parts.iter().enumerate().all(fits) {
            return Err(FormatError::Malformed("its parts are not those of one model".into()));
        }
        let mut metadata = parts.swap_remove(0).metadata;
        metadata.entries.retain(|(key, _)| !key.starts_with("split."));
        Self::new(metadata, tensors)
    }
}
