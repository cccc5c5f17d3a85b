//! The values of `format` that are enforced, as regular expressions.

const DATE: &str = concat!(
    "(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])",
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    // The leap years follow.
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = concat!(
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?",
    "(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])",
);
const LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";

/// The expression of a whole string in a format of JSON Schema's, if the format is known.
pub(super) fn expression(format: &str) -> Option<String> {
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => duration(),
        "email" => {
            let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
            format!(r"{atom}(?:\.{atom})*@{LABEL}(?:\.{LABEL})*")
        }
        "hostname" => format!(r"{LABEL}(?:\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(?:\.{OCTET}){{3}}"),
        "ipv6" => ipv6(),
        "uuid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        // pydantic names the version.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let version = &format["uuid".len()..];
            format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}")
        }
        "uri" => uri(),
        _ => return None,
    })
}

/// RFC 3339 lets no unit be left out between two that are there.
fn duration() -> String {
    let units = |[large, middle, small]: [char; 3]| {
        let from_middle = format!("[0-9]+{middle}(?:[0-9]+{small})?");
        format!("(?:[0-9]+{large}(?:{from_middle})?|{from_middle}|[0-9]+{small})")
    };
    let date = units(['Y', 'M', 'D']);
    let time = units(['H', 'M', 'S']);
    format!("P(?:{date}(?:T{time})?|T{time}|[0-9]+W)")
}

/// An address has eight groups, or at most seven around one `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let at_most = |count: usize| match count {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", count - 1),
    };
    let short = (0..=7).map(|before| format!("|{}::{}", at_most(before), at_most(7 - before)));
    format!("{group}(?::{group}){{7}}") + &short.collect::<String>()
}

fn uri() -> String {
    let letter = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let host = format!(r"(?:{}*|\[(?:{})\])", letter(""), ipv6());
    let authority = format!("(?:{}*@)?{host}(?::[0-9]{{1,5}})?", letter(":"));
    let path = letter(":@/") + "*";
    let query = letter(":@/?") + "*";
    let place = format!("//{authority}(?:/{path})?|/?{}{path}", letter(":@"));
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{place})(?:\?{query})?(?:#{query})?")
}
