//! Cuts an answer before its first stop string.

/// Cuts a text before the stop string that is complete first. Of two that end together, the longer
/// one counts.
#[derive(Debug, Clone, Default)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    /// Text that may yet turn out to begin a stop string.
    held: String,
    /// The index of the stop string that was found.
    stopped_at: Option<usize>,
}

/// Where a stop string is in the held text. The order of the fields decides which match counts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StopMatch {
    end: usize,
    start: usize,
    index: usize,
}

impl StopStrings {
    /// Empty strings among `stops` are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// Takes more text, and returns what can now be sent. After a stop string it returns nothing.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped_at.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        self.release()
    }

    /// Returns what was held back for a stop string that never came.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    /// The stop string that ended the text.
    pub fn found(&self) -> Option<&str> {
        self.stopped_at.map(|index| self.stops[index].as_str())
    }

    fn release(&mut self) -> String {
        if let Some(StopMatch { start, index, .. }) = self.first_stop() {
            self.stopped_at = Some(index);
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_begin_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_stop);
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    /// Finds the first complete stop string in the held text.
    fn first_stop(&self) -> Option<StopMatch> {
        self.stops
            .iter()
            .enumerate()
            // A search prepares its whole needle, so a long stop string would tax every token.
            .filter(|(_, stop)| stop.len() <= self.held.len())
            .filter_map(|(index, stop)| {
                self.held.find(stop.as_str()).map(|start| StopMatch {
                    end: start + stop.len(),
                    start,
                    index,
                })
            })
            .min()
    }
}
