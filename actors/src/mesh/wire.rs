//! Length-prefixed protobuf on a QUIC stream, and the ways in which a connection ends.
//!
//! A frame is a big-endian `u32` and then that many bytes.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use covey_proto::{Body, peer::Frame};
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len},
};
use quinn::{Connection, ConnectionError, ReadError, RecvStream, SendStream, VarInt, WriteError};

use super::buffer_pool::BufferPool;

const PREFIX_BYTES: usize = size_of::<u32>();

/// A frame may take any time to start, but once it has, its bytes must keep coming.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// A stream keeps its buffers for this long after a frame.
const BUFFER_LIFETIME: Duration = Duration::from_secs(2);

/// Why this node closes a connection. The numbers are QUIC application codes, and never change.
#[derive(Clone, Copy, Debug)]
pub(super) enum CloseCode {
    Stopping = 1,
    /// The two nodes already have a connection.
    Duplicate = 2,
    /// Another process has connected with the peer's key.
    Replaced = 3,
    /// The reason phrase says what went wrong.
    Fault = 4,
    /// A process that started earlier runs with the peer's key.
    DuplicateKey = 5,
}

impl CloseCode {
    pub fn code(self) -> VarInt {
        VarInt::from_u32(self as u32)
    }

    pub fn close(self, connection: &Connection, reason: &str) {
        connection.close(self.code(), reason.as_bytes());
    }
}

/// Why a link failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("a frame of {bytes} bytes is over the limit of {limit_bytes}")]
    TooLarge { bytes: usize, limit_bytes: usize },
    #[error("a frame is malformed: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error("a frame holds no message that this version knows")]
    UnknownMessage,
    #[error("a frame stopped part of the way through for {} s", STALL_LIMIT.as_secs())]
    Stalled,
    #[error("a stream ended while its connection was open")]
    StreamEnded,
    #[error("nothing has been heard from it for {:.1} s", .0.as_secs_f32())]
    Silent(Duration),
    #[error("{}", .0.to_string().escape_debug())]
    Closed(#[from] ConnectionError),
}

impl LinkError {
    /// Whether the peer closed the connection with this code.
    pub(super) fn is(&self, code: CloseCode) -> bool {
        matches!(self, Self::Closed(ConnectionError::ApplicationClosed(close))
            if close.error_code == code.code())
    }
}

/// A frame's bytes, in two pieces. The second is the message's own payload, and may be empty.
pub(super) type EncodedFrame = [Bytes; 2];

/// Frames a message without copying its payload, or returns its size if that is over the limit.
///
/// The first piece has the message without its payload, and then the start of a second message of the
/// same kind that has nothing else. A protobuf decoder merges the two.
pub(super) fn encode(mut body: Body, limit_bytes: usize) -> Result<EncodedFrame, usize> {
    let payload = body.take_payload();
    let frame = Frame { body: Some(body) };
    let Some(payload) = payload else {
        return Ok([start_frame(&frame, 0, limit_bytes)?.into(), Bytes::new()]);
    };
    let field_bytes = |number, bytes| key_len(number) + encoded_len_varint(bytes as u64) + bytes;
    let message_bytes = field_bytes(payload.field, payload.bytes.len());
    let rest_bytes = field_bytes(payload.frame_field, message_bytes);
    let mut head = start_frame(&frame, rest_bytes, limit_bytes)?;
    for (number, bytes) in
        [(payload.frame_field, message_bytes), (payload.field, payload.bytes.len())]
    {
        encode_key(number, WireType::LengthDelimited, &mut head);
        encode_varint(bytes as u64, &mut head);
    }
    Ok([head.into(), payload.bytes])
}

/// Encodes the length of a frame that has a message and `rest_bytes` more, and then the message.
fn start_frame(
    message: &impl Message,
    rest_bytes: usize,
    limit_bytes: usize,
) -> Result<Vec<u8>, usize> {
    /// This has room for the keys and lengths of two fields.
    const SPARE_BYTES: usize = 16;
    let message_bytes = message.encoded_len();
    let bytes = message_bytes + rest_bytes;
    let prefix = u32::try_from(bytes).ok().filter(|_| bytes <= limit_bytes).ok_or(bytes)?;
    let mut frame = Vec::with_capacity(PREFIX_BYTES + message_bytes + SPARE_BYTES);
    frame.put_u32(prefix);
    message.encode(&mut frame).map_err(|_| bytes)?;
    Ok(frame)
}

/// Frames a message and writes it.
pub(super) async fn write(
    stream: &mut SendStream,
    message: &impl Message,
    limit_bytes: usize,
) -> Result<(), LinkError> {
    let frame = start_frame(message, 0, limit_bytes);
    let frame = frame.map_err(|bytes| LinkError::TooLarge { bytes, limit_bytes })?;
    write_frame(stream, [frame.into(), Bytes::new()]).await
}

/// Writes a frame from [`encode`], without copying it.
pub(super) async fn write_frame(
    stream: &mut SendStream,
    mut frame: EncodedFrame,
) -> Result<(), LinkError> {
    let pieces = if frame[1].is_empty() { &mut frame[..1] } else { &mut frame[..] };
    stream.write_all_chunks(pieces).await.map_err(|error| match error {
        WriteError::ConnectionLost(cause) => cause.into(),
        _ => LinkError::StreamEnded,
    })
}

/// Reads one frame in a task of tokio's.
pub(super) async fn read<M: Message + Default>(
    stream: &mut RecvStream,
    limit_bytes: usize,
) -> Result<M, LinkError> {
    let sleep_until = |deadline: Instant| tokio::time::sleep_until(deadline.into());
    FrameReader::new(stream, limit_bytes, sleep_until).read().await
}

/// Reads a stream's frames. `S` makes the timers of the executor on which it runs.
pub(super) struct FrameReader<'a, S> {
    stream: &'a mut RecvStream,
    limit_bytes: usize,
    sleep_until: S,
    buffers: BufferPool,
}

impl<'a, S: Fn(Instant) -> T, T: Future<Output = ()>> FrameReader<'a, S> {
    pub fn new(stream: &'a mut RecvStream, limit_bytes: usize, sleep_until: S) -> Self {
        Self { stream, limit_bytes, sleep_until, buffers: BufferPool::default() }
    }

    /// Reads one frame. Its length is checked before any memory is taken for it.
    pub async fn read<M: Message + Default>(&mut self) -> Result<M, LinkError> {
        let mut prefix = [0; PREFIX_BYTES];
        let mut filled = self.read_start(&mut prefix).await?;
        while filled < PREFIX_BYTES {
            let chunk = self.read_chunk(PREFIX_BYTES - filled).await?;
            prefix[filled..][..chunk.len()].copy_from_slice(&chunk);
            filled += chunk.len();
        }
        let bytes = u32::from_be_bytes(prefix) as usize;
        if bytes > self.limit_bytes {
            return Err(LinkError::TooLarge { bytes, limit_bytes: self.limit_bytes });
        }
        // Decoding from `Bytes` lets the message's byte fields share the frame's memory.
        Ok(M::decode(self.read_exactly(bytes).await?)?)
    }

    /// Waits for the first bytes of a frame. A stream that stays idle frees its buffers.
    async fn read_start(&mut self, prefix: &mut [u8]) -> Result<usize, LinkError> {
        if !self.buffers.is_empty() {
            tokio::select! {
                biased;
                read = read_some(self.stream, prefix) => return read,
                () = (self.sleep_until)(Instant::now() + BUFFER_LIFETIME) => {}
            }
            self.buffers = BufferPool::default();
        }
        read_some(self.stream, prefix).await
    }

    /// Bytes that came in one packet stay where they were decrypted. Others are joined in a buffer.
    async fn read_exactly(&mut self, bytes: usize) -> Result<Bytes, LinkError> {
        let first = if bytes == 0 { Bytes::new() } else { self.read_chunk(bytes).await? };
        if first.len() == bytes {
            return Ok(first);
        }
        let mut buffer = self.buffers.take(bytes);
        buffer.put(first);
        while buffer.len() < bytes {
            let chunk = self.read_chunk(bytes - buffer.len()).await?;
            buffer.put(chunk);
        }
        Ok(self.buffers.share(buffer))
    }

    /// Reads at most `bytes` of a frame that has started.
    async fn read_chunk(&mut self, bytes: usize) -> Result<Bytes, LinkError> {
        let sleep_until = &mut self.sleep_until;
        // The timer is made only if the stream has nothing yet.
        let stall = async move { sleep_until(Instant::now() + STALL_LIMIT).await };
        tokio::select! {
            biased;
            read = self.stream.read_chunk(bytes, true) => Ok(unless_ended(read)?.bytes),
            () = stall => Err(LinkError::Stalled),
        }
    }
}

async fn read_some(stream: &mut RecvStream, buffer: &mut [u8]) -> Result<usize, LinkError> {
    unless_ended(stream.read(buffer).await)
}

fn unless_ended<T>(read: Result<Option<T>, ReadError>) -> Result<T, LinkError> {
    match read {
        Ok(Some(read)) => Ok(read),
        Err(ReadError::ConnectionLost(cause)) => Err(cause.into()),
        Ok(None) | Err(_) => Err(LinkError::StreamEnded),
    }
}
