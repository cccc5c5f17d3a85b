use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{StopStrings, StreamDecoder};
use crate::fixtures::chatml;

fn decode<'a>(stops: &[&str], chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let mut decoder = StreamDecoder::default();
    let mut stops = StopStrings::new(stops.iter().copied());
    let push = |chunk| stops.push(&decoder.push_bytes(chunk));
    let mut texts: Vec<_> = chunks.into_iter().map(push).collect();
    texts.push(stops.push(&decoder.finish()) + &stops.flush());
    texts
}

#[test]
fn a_stop_string_across_tokens_is_never_sent() {
    let texts = decode(&["red hat"], ["a re", "d h", "at on"].map(str::as_bytes));
    assert_eq!(texts, ["a ", "", "", ""]);
}

#[test]
fn text_that_only_began_a_stop_string_is_sent_at_the_end() {
    assert_eq!(decode(&["red hat", ""], [b"a red".as_slice()]), ["a ", "red"]);
}

#[test]
fn a_character_across_tokens_is_sent_whole() {
    assert_eq!(decode(&[], "🍐".as_bytes().chunks(3)), ["", "🍐", ""]);
}

#[test]
fn control_tokens_have_no_text() {
    let tokenizer = chatml();
    let mut decoder = StreamDecoder::default();
    assert_eq!([97, 257, 259].map(|token| decoder.push(&tokenizer, token)), ["a", "", "<think>"]);
}

#[test]
fn any_split_of_the_bytes_gives_the_text_up_to_the_first_stop() {
    let parts: [&[u8]; 8] =
        [b"a", b"b", b"ab", "é".as_bytes(), "🍐".as_bytes(), b"\xF0\x9F", b"\x80", b"\xFF"];
    let all_stops = ["aab", "ba", "abab", "é🍐", "bbb", "\u{FFFD}a"];
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let bytes: Vec<u8> =
            (0..12).flat_map(|_| *parts.choose(&mut rng).unwrap()).copied().collect();
        let stops: Vec<_> = all_stops.into_iter().filter(|_| rng.random_bool(0.3)).collect();

        let text = String::from_utf8_lossy(&bytes);
        let found = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
        let expected = &text[..found.min().map_or(text.len(), |(_, start)| start)];
        let chunks = bytes.split_inclusive(|_| rng.random_bool(0.4));
        assert_eq!(decode(&stops, chunks).concat(), expected, "seed {seed}");
    }
}
