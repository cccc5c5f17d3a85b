use std::fs;

use super::*;

fn read(file: &str, variables: &[(&str, &str)], flags: NodeFlags) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.toml"), file).unwrap();
    let home = Some(folder.path().join("home"));
    let environment = Environment { home, ..Environment::with(variables) };
    let location = LocationFlags { data_dir: Some(folder.path().into()), admin: None };
    Settings::read(location, flags, &environment)
}

fn refusal(file: &str, variables: &[(&str, &str)]) -> String {
    let checked = read(file, variables, NodeFlags::default()).and_then(|read| read.check_access());
    format!("{:#}", checked.unwrap_err())
}

#[test]
fn a_flag_wins_over_a_variable_which_wins_over_the_file() {
    let file = "name = 'file'\nthreads = 3\nmemory = '600MiB'\npeer = ['a:1', 'b:2']";
    let variables = [("COVEY_NAME", "variable"), ("COVEY_THREADS", "5"), ("COVEY_MEMORY", "")];
    let machine = MachineFlags { name: Some("flag".into()), ..MachineFlags::default() };
    let settings = read(file, &variables, (&machine).into()).unwrap();
    assert_eq!((settings.name.as_str(), settings.threads), ("flag", Some(5)));
    assert_eq!(settings.memory_cap_bytes, Some(600 << 20));
    assert_eq!(settings.peers, ["a:1", "b:2"]);
}

#[test]
fn a_file_saved_by_notepad_is_read() {
    let file = "\u{feff}name = \"Büro\"\r\nno_mdns = true\r\napi-key = 0x10\r\n";
    let settings = read(file, &[], NodeFlags::default()).unwrap();
    assert_eq!((settings.name.as_str(), settings.mdns), ("Büro", false));
    assert_eq!(settings.api_keys, ["0x10"]);
}

#[test]
fn a_bad_setting_is_named_with_its_place() {
    assert!(refusal("name = 'a'\napi-kye = 'k'", &[]).contains("line 2, key `api-kye`"));
    assert!(refusal("memory = 600", &[]).contains("600MiB"));
    assert!(refusal("", &[("COVEY_THREADS", "0")]).contains("COVEY_THREADS"));
    assert!(refusal("", &[("COVEY_SECRET", "abc")]).contains("64 hex digits"));
}

#[test]
fn a_syntax_error_does_not_quote_the_key_on_its_line() {
    let message = refusal("api-key = sesame", &[]);
    assert!(message.contains("line 1") && !message.contains("sesame"), "{message}");
}

#[test]
fn an_api_beyond_loopback_needs_a_key_or_leave_to_have_none() {
    assert!(refusal("api = '0.0.0.0:80'", &[]).contains("--no-auth"));
    assert!(refusal("api-key = 'k'\nno-auth = true", &[]).contains("keep one"));
    for access in ["api-key = 'k'", "no-auth = true"] {
        let settings = read(&format!("api = '0.0.0.0:80'\n{access}"), &[], NodeFlags::default());
        settings.unwrap().check_access().unwrap();
    }
}

#[test]
fn hosts_origins_and_tls_files_are_read_and_checked() {
    let file = "name = 'desk'\nallow-host = ['llm.example']\ntls-cert = 'c.pem'\ntls-key = 'k.pem'";
    let variables = [("COVEY_ALLOW_ORIGIN", "https://a.example/,app://b")];
    let settings = read(file, &variables, NodeFlags::default()).unwrap();
    for host in ["desk", "desk.local", "llm.example"] {
        assert!(settings.allowed_hosts.iter().any(|allowed| allowed == host), "{host}");
    }
    assert_eq!(settings.allowed_origins, ["https://a.example", "app://b"]);
    let [certificate, key] = ["c.pem", "k.pem"].map(|name| settings.data_dir.join(name));
    assert_eq!(settings.tls, Some(TlsFiles { certificate, key }));
    assert!(refusal("tls-cert = 'c.pem'", &[]).contains("--tls-key"));
    assert!(refusal("allow-origin = 'a.example'", &[]).contains("a scheme and a host"));
    assert!(refusal("allow-host = 'https://a.example'", &[]).contains("no scheme"));
}
