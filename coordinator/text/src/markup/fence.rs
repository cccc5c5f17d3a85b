//! Follows Markdown's code fences, inside which a marker is only text.

/// Two or fewer are inline code, or a strike-through.
const MIN_LENGTH: usize = 3;

/// One character, repeated.
#[derive(Debug, Clone, Copy, Default)]
struct Run {
    letter: char,
    length: usize,
    is_mid_line: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Fence {
    /// The fence that was open before the last run.
    opening: Option<Run>,
    last: Run,
    is_mid_line: bool,
}

impl Fence {
    pub fn push(&mut self, c: char) {
        if c != self.last.letter {
            self.opening = self.after_last();
            self.last = Run { letter: c, length: 0, is_mid_line: self.is_mid_line };
        }
        self.last.length += 1;
        self.is_mid_line = c != '\n' && (self.is_mid_line || !c.is_whitespace());
    }

    pub fn is_open(&self) -> bool {
        self.after_last().is_some()
    }

    /// Models open and close backtick fences in the middle of a line too.
    fn after_last(&self) -> Option<Run> {
        let Run { letter, length, is_mid_line } = self.last;
        let is_fence = length >= MIN_LENGTH && (letter == '`' || (letter == '~' && !is_mid_line));
        match self.opening {
            None => is_fence.then_some(self.last),
            Some(opening) if is_fence && letter == opening.letter && length >= opening.length => {
                None
            }
            open => open,
        }
    }
}
