//! Escapes for text that came from a peer or a file, and units.

use bytesize::ByteSize;

/// Whether a terminal would act on the character: a control, or a change of writing direction
/// that reorders the text after it.
fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, keep: &[char], spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_terminal_control(character) && !keep.contains(&character) {
            escaped.push_str(&spell(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escapes text so that it stays on its line and cannot drive the terminal.
pub fn line(text: &str) -> String {
    escape(text, &[], |character| character.escape_default().to_string())
}

/// Escapes text so that it cannot drive the terminal, but keeps its line breaks and tabs.
pub fn paragraphs(text: &str) -> String {
    let text = text.replace("\r\n", "\n");
    escape(&text, &['\n', '\t'], |character| character.escape_default().to_string())
}

/// Escapes JSON so that it is safe to print and has the same value. JSON itself escapes only the
/// controls below U+0020.
pub fn json(json: &str) -> String {
    escape(json, &['\n'], |character| format!("\\u{:04x}", u32::from(character)))
}

/// A size in the binary units that `--memory` takes.
pub fn bytes(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// A rate or a time, to at least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// A share, such as `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b]0;title\x07\u{9b}2J\u{202e}\r\nb\x7f";

    #[test]
    fn a_line_spells_out_whatever_a_terminal_would_act_on() {
        assert_eq!(line(HOSTILE), r"a\u{1b}]0;title\u{7}\u{9b}2J\u{202e}\r\nb\u{7f}");
    }

    #[test]
    fn ordinary_text_in_any_script_is_unchanged() {
        let text = "C:\\models\\\"café\" 模型 👩‍💻 שלום";
        assert_eq!(line(text), text);
    }

    #[test]
    fn paragraphs_keep_their_layout_but_cannot_overwrite_a_line() {
        assert_eq!(paragraphs("a\r\n\tb\rc\x1b[A"), "a\n\tb\\rc\\u{1b}[A");
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let escaped = json(&serde_json::to_string_pretty(&[HOSTILE]).unwrap());
        assert!(escaped.is_ascii() && !escaped.contains('\x7f'), "{escaped}");
        assert_eq!(serde_json::from_str::<[String; 1]>(&escaped).unwrap(), [HOSTILE]);
    }

    #[test]
    fn figures_lose_decimals_as_they_grow() {
        assert_eq!([0.126, 81.54, 1234.4].map(figure), ["0.13", "81.5", "1234"]);
    }
}
