//! Length-prefixed protobuf on a QUIC stream, and the ways in which a connection ends.
//!
//! A frame is a big-endian `u32` and then that many bytes.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use prost::Message;
use quinn::{Connection, ConnectionError, ReadError, RecvStream, SendStream, VarInt, WriteError};

const PREFIX_BYTES: usize = size_of::<u32>();

/// A frame may take any time to start, but once it has, its bytes must keep coming.
const STALL_LIMIT: Duration = Duration::from_secs(30);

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

/// Frames a message, or returns its size if that is over the limit.
pub(super) fn encode(message: &impl Message, limit_bytes: usize) -> Result<Bytes, usize> {
    let bytes = message.encoded_len();
    if bytes > limit_bytes {
        return Err(bytes);
    }
    let prefix = u32::try_from(bytes).map_err(|_| bytes)?;
    let mut frame = Vec::with_capacity(PREFIX_BYTES + bytes);
    frame.put_u32(prefix);
    message.encode(&mut frame).map_err(|_| bytes)?;
    Ok(frame.into())
}

/// Frames a message and writes it.
pub(super) async fn write(
    stream: &mut SendStream,
    message: &impl Message,
    limit_bytes: usize,
) -> Result<(), LinkError> {
    let frame = encode(message, limit_bytes);
    write_frame(stream, frame.map_err(|bytes| LinkError::TooLarge { bytes, limit_bytes })?).await
}

/// Writes a frame from [`encode`], without copying it.
pub(super) async fn write_frame(stream: &mut SendStream, frame: Bytes) -> Result<(), LinkError> {
    stream.write_chunk(frame).await.map_err(|error| match error {
        WriteError::ConnectionLost(cause) => cause.into(),
        _ => LinkError::StreamEnded,
    })
}

/// Reads one frame. Its length is checked before any memory is taken for it.
pub(super) async fn read<M: Message + Default>(
    stream: &mut RecvStream,
    limit_bytes: usize,
) -> Result<M, LinkError> {
    let mut prefix = [0; PREFIX_BYTES];
    let started = read_some(stream, &mut prefix).await?;
    fill(stream, &mut prefix[started..]).await?;
    let bytes = u32::from_be_bytes(prefix) as usize;
    if bytes > limit_bytes {
        return Err(LinkError::TooLarge { bytes, limit_bytes });
    }
    let mut frame = vec![0; bytes];
    fill(stream, &mut frame).await?;
    // Decoding from `Bytes` lets the message's byte fields share the frame's memory.
    Ok(M::decode(Bytes::from(frame))?)
}

async fn fill(stream: &mut RecvStream, mut buffer: &mut [u8]) -> Result<(), LinkError> {
    while !buffer.is_empty() {
        let read = tokio::time::timeout(STALL_LIMIT, read_some(stream, buffer)).await;
        let bytes = read.map_err(|_| LinkError::Stalled)??;
        buffer = &mut buffer[bytes..];
    }
    Ok(())
}

async fn read_some(stream: &mut RecvStream, buffer: &mut [u8]) -> Result<usize, LinkError> {
    match stream.read(buffer).await {
        Ok(Some(bytes)) => Ok(bytes),
        Err(ReadError::ConnectionLost(cause)) => Err(cause.into()),
        Ok(None) | Err(_) => Err(LinkError::StreamEnded),
    }
}
