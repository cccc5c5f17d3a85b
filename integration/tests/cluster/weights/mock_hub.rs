//! A hub on loopback with one GGUF file, which spoils some of its answers.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use serde_json::json;

pub const REPO: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The connection ends halfway through the body.
    Cut,
    /// The connection goes silent halfway through the body.
    Stall,
    /// A 429 asks for a wait of two seconds.
    Limit,
}

#[derive(Default)]
pub struct Served {
    pub requests: usize,
    pub bytes: u64,
    /// The faults that are still to come, by the number of the request for weights that meets each.
    pub faults: BTreeMap<usize, Fault>,
    weight_requests: usize,
}

/// The hub serves on threads of its own, since a test blocks while a command runs.
pub struct MockHub {
    pub endpoint: String,
    served: Arc<Mutex<Served>>,
}

impl MockHub {
    pub fn start(file: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = Arc::<Mutex<Served>>::default();
        let shared = Arc::clone(&served);
        let file = file.to_owned();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let served = Arc::clone(&shared);
                let file = File::open(&file).unwrap();
                // A node may hang up at any time.
                thread::spawn(move || answer(stream, file, &served).ok());
            }
        });
        Self { endpoint, served }
    }

    pub fn served(&self) -> MutexGuard<'_, Served> {
        self.served.lock().unwrap()
    }
}

fn answer(mut stream: TcpStream, mut file: File, served: &Mutex<Served>) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    served.lock().unwrap().requests += 1;
    let mut begin = |status: &str, header: &str, bytes: u64| {
        write!(
            stream,
            "HTTP/1.1 {status}\r\n{header}\r\ncontent-length: {bytes}\r\nconnection: close\r\n\r\n"
        )
    };
    let size = file.metadata()?.len();
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let Some((first, last)) = range else {
        let body = match head.iter().any(|line| line.contains("/tree/")) {
            true => json!([{"type": "file", "path": "model.gguf", "size": size}]).to_string(),
            false => json!({"sha": COMMIT}).to_string(),
        };
        begin("200 OK", "content-type: application/json", body.len() as u64)?;
        return stream.write_all(body.as_bytes());
    };
    let start: u64 = first.parse().unwrap();
    let bytes = last.parse::<u64>().unwrap() + 1 - start;
    let fault = {
        let served = &mut *served.lock().unwrap();
        served.weight_requests += usize::from(start > 0);
        served.faults.remove(&served.weight_requests)
    };
    if let Some(Fault::Limit) = fault {
        return begin("429 Too Many Requests", r#"ratelimit: "resolvers";r=0;t=2"#, 0);
    }
    begin("206 Partial Content", &format!("content-range: bytes {first}-{last}/{size}"), bytes)?;
    file.seek(SeekFrom::Start(start))?;
    let sent =
        io::copy(&mut file.take(if fault.is_some() { bytes / 2 } else { bytes }), &mut stream)?;
    served.lock().unwrap().bytes += sent;
    if let Some(Fault::Stall) = fault {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
