//! A value between tags may quote a whole call, as a file about tool calls does. The markers that
//! close the quoted call then belong to the value.

use super::formats::{MAX_HEAD_BYTES, Tags, ToolFormat, is_name};

/// Follows the text of one value.
#[derive(Debug, Clone, Default)]
pub(super) struct QuotedCall {
    /// Inside a quoted call, this is everything after the marker of its first key. Otherwise it is
    /// the end of the value so far.
    text: String,
    is_open: bool,
}

impl QuotedCall {
    /// Whether the value has begun a call with a name and a key, and has not closed it.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the open call has gone on to a further key, which may have been the outer call's.
    pub fn has_second_key(&self, tags: &Tags) -> bool {
        let after_value = self.text.split_once(tags.value.close.trim());
        after_value.is_some_and(|(_, rest)| rest.contains(tags.key.open))
    }

    pub fn push(&mut self, c: char, format: &ToolFormat, tags: &Tags) {
        self.text.push(c);
        let has_changed = if self.is_open {
            self.text.ends_with(format.call.close.trim())
        } else {
            self.ends_with_first_key(format, tags)
        };
        if has_changed {
            self.is_open = !self.is_open;
            self.text.clear();
        } else if !self.is_open && self.text.len() > 2 * MAX_HEAD_BYTES {
            self.text.drain(..self.text.floor_char_boundary(MAX_HEAD_BYTES));
        }
    }

    fn ends_with_first_key(&self, format: &ToolFormat, tags: &Tags) -> bool {
        let before_key = self.text.strip_suffix(tags.key.open);
        let head = before_key.and_then(|text| text.rsplit_once(format.call.open));
        let name = head.and_then(|(_, head)| head.trim_end().strip_suffix(tags.after_name.trim()));
        name.is_some_and(|name| is_name(name) && !name.contains(' '))
    }
}
