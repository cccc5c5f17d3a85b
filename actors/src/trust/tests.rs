use std::fs;

use quinn::Side;

use super::{invite::seal, *};

fn invite() -> Invite {
    let addresses = ["192.0.2.1:7470", "[fd00::2]:7470"].map(|text| text.parse().unwrap());
    Invite { secret: Secret([7; 32]), addresses: addresses.into() }
}

#[test]
fn an_invite_is_one_word_that_survives_being_pasted() {
    let word = invite().to_string();
    assert!(word.starts_with("covey1") && word.chars().all(|c| c.is_ascii_alphanumeric()));
    for pasted in [word.clone(), format!("\u{feff} {word}\r\n"), word.to_uppercase()] {
        assert_eq!(pasted.parse(), Ok(invite()));
    }
}

#[test]
fn every_cut_and_every_slip_in_an_invite_is_noticed() {
    let word = invite().to_string();
    for at in "covey1".len()..word.len() {
        assert_eq!(word[..at].parse::<Invite>(), Err(InviteError::Damaged));
        let other = if &word[at..=at] == "0" { "g" } else { "0" };
        let slipped = [&word[..at], other, &word[at + 1..]].concat();
        assert_eq!(slipped.parse::<Invite>(), Err(InviteError::Damaged));
    }
    for text in ["", "192.0.2.1:7470", "cövey1"] {
        assert_eq!(text.parse::<Invite>(), Err(InviteError::NotAnInvite));
    }
    assert_eq!(seal(vec![1, 2, 3]).parse::<Invite>(), Err(InviteError::Damaged));
    assert_eq!(seal(vec![2, 0]).parse::<Invite>(), Err(InviteError::Version(2)));
}

#[test]
fn a_secret_is_64_hex_digits_and_is_never_shown() {
    assert_eq!(format!(" {}\n", "0A".repeat(32)).parse(), Ok(Secret([10; 32])));
    assert_eq!("0a".repeat(31).parse::<Secret>(), Err(ParseSecretError::Length(62)));
    assert_eq!("0aé".parse::<Secret>(), Err(ParseSecretError::Digit(3)));
    let shown = format!("{:?} {}", invite(), invite().secret.admin_token());
    assert!(!shown.contains("0707") && !shown.contains("7, 7"), "{shown}");
}

#[test]
fn a_proof_holds_for_one_secret_one_side_and_one_session() {
    let secret = Secret([1; 32]);
    let proof = secret.proof(Side::Client, b"session");
    assert!(secret.accepts(Side::Client, b"session", proof.as_ref()));
    assert!(!secret.accepts(Side::Server, b"session", proof.as_ref()));
    assert!(!secret.accepts(Side::Client, b"another", proof.as_ref()));
    assert!(!secret.accepts(Side::Client, b"session", &[]));
    assert!(!Secret([2; 32]).accepts(Side::Client, b"session", proof.as_ref()));
}

#[test]
fn identity_and_secret_outlive_a_restart_and_an_editor() {
    let folder = tempfile::tempdir().unwrap();
    let data_dir = folder.path().join("new");
    assert_eq!(Secret::load(&data_dir).unwrap(), None);
    let id = Identity::load_or_create(&data_dir).unwrap().id();
    let secret = Secret::generate();
    secret.store(&data_dir).unwrap();
    for path in ["identity", "secret"].map(|name| data_dir.join(name)) {
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o77, 0);
        let saved = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
        fs::write(path, saved).unwrap();
    }
    assert_eq!(Identity::load_or_create(&data_dir).unwrap().id(), id);
    assert_eq!(Secret::load(&data_dir).unwrap(), Some(secret));
}

#[test]
fn a_damaged_or_newer_file_is_reported_and_left_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let [identity, secret] = ["identity", "secret"].map(|name| folder.path().join(name));
    fs::write(&identity, "covey-identity 1\nabc").unwrap();
    fs::write(&secret, "covey-secret 2\nanything").unwrap();
    assert!(matches!(Identity::load_or_create(folder.path()), Err(FileError::Damaged { .. })));
    let stored = Secret::generate().store(folder.path());
    assert!(matches!(stored, Err(FileError::Newer { found: 2, .. })));
    assert_eq!(fs::read_to_string(identity).unwrap(), "covey-identity 1\nabc");
    assert_eq!(fs::read_to_string(secret).unwrap(), "covey-secret 2\nanything");
}
