//! An answer, cut before its first stop string.

/// Cuts a text before the stop string that is complete first; of two that end together, the longer.
#[derive(Debug, Clone, Default)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    /// Text that may yet turn out to begin a stop string.
    held: String,
    stopped_at: Option<usize>,
}

impl StopStrings {
    /// Empty strings stop nothing.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// Takes more text, and returns what is now certain. After a stop string that is nothing.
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
        if let Some((start, index)) = self.first_stop() {
            self.stopped_at = Some(index);
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_begin_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_stop);
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    /// Where in the held text the first complete stop string starts, and which one it is.
    fn first_stop(&self) -> Option<(usize, usize)> {
        self.stops
            .iter()
            .enumerate()
            // A search prepares its whole needle, so a long stop string would tax every token.
            .filter(|(_, stop)| stop.len() <= self.held.len())
            .filter_map(|(index, stop)| {
                self.held.find(stop.as_str()).map(|start| (start + stop.len(), start, index))
            })
            .min()
            .map(|(_, start, index)| (start, index))
    }
}
