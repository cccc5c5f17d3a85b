//! Ends the streamed arguments of a tool call that turns out to be malformed.
//!
//! A stream cannot take back what it has sent, and unfinished JSON does not keep a call from
//! running: Anthropic's libraries and LangChain close whatever is open, and would run the tool with
//! half of its arguments. So the arguments get a suffix that no parser can repair.

/// Follows the JSON text of one call's arguments.
#[derive(Clone, Default)]
pub(crate) struct PartialArguments {
    in_string: bool,
    after_backslash: bool,
    open_arrays: usize,
}

impl PartialArguments {
    pub fn push(&mut self, fragment: &str) {
        for byte in fragment.bytes() {
            match (byte, self.in_string) {
                _ if self.after_backslash => self.after_backslash = false,
                (b'\\', true) => self.after_backslash = true,
                (b'"', _) => self.in_string = !self.in_string,
                (b'[', false) => self.open_arrays += 1,
                (b']', false) => self.open_arrays = self.open_arrays.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// Gives a last fragment that makes the JSON invalid. It ends any open string, and then closes
    /// an array that was never opened.
    pub fn invalidating_suffix(&self) -> String {
        let escaped = if self.after_backslash { "\\" } else { "" };
        let quote = if self.in_string { "\"" } else { "" };
        format!("{escaped}{quote}{}", "]".repeat(self.open_arrays + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_that_break_anywhere_are_wrong_and_not_merely_unfinished() {
        let whole = r#"{"a":"x\"[\\\u00e9","b":[[1,2],{"c":[true]}],"d":-1.5}"#;
        for end in 1..whole.len() {
            let mut arguments = PartialArguments::default();
            arguments.push(&whole[..end]);
            // The spaces complete an escape that was cut, so that the reader meets no end in it.
            let text = format!("{}{}    ", &whole[..end], arguments.invalidating_suffix());
            let error = serde_json::from_str::<serde_json::Value>(&text).unwrap_err();
            assert!(error.is_syntax(), "{text}: {error}");
        }
    }
}
