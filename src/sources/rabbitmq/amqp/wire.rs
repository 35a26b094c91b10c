//! The lowest layer of the AMQP client: it reads and writes frames on a socket, and sends heartbeats.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::table::{put_long, take_array, take_long};

// The types of frame, and the byte that ends each frame.
pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const END: u8 = 0xCE;

/// The bytes of a frame that are not its payload: type, channel, size and the end byte.
pub const FRAME_OVERHEAD: usize = 8;

/// The heartbeat period. A shorter one finds a dead node sooner, but drops the connection to a node that is only busy.
pub const HEARTBEAT_SECONDS: u16 = 10;
/// The silence after which the broker counts as gone. It sends something at least twice in each heartbeat period.
pub const SILENCE: Duration = Duration::from_secs(2 * HEARTBEAT_SECONDS as u64);
/// The largest frame that is read. It is far above the agreed size, because the broker's own headers can exceed that.
const MAX_FRAME_BYTES: usize = 16 << 20;
/// How much is read from the socket at once.
const READ_BYTES: usize = 64 << 10;

pub struct AmqpFrame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

/// A socket that carries frames. It reads only when asked, so a slow reader slows the broker and nothing piles up here.
pub struct Wire {
    input: Box<dyn AsyncRead + Send + Sync + Unpin>,
    buffer: Vec<u8>,
    /// How many bytes at the start of `buffer` belong to frames that were already returned.
    consumed: usize,
    output: mpsc::UnboundedSender<Vec<u8>>,
    _writer: AbortOnDropHandle<io::Result<()>>,
}

impl Wire {
    pub fn new(socket: impl AsyncRead + AsyncWrite + Send + Sync + 'static) -> Self {
        let (input, socket) = tokio::io::split(socket);
        let (output, queued) = mpsc::unbounded_channel();
        _ = output.send(b"AMQP\0\0\x09\x01".to_vec());
        let writer = AbortOnDropHandle::new(tokio::spawn(write(socket, queued)));
        Self { input: Box::new(input), buffer: Vec::new(), consumed: 0, output, _writer: writer }
    }

    /// Queues a frame for writing. If the write fails, the next read fails too.
    pub fn send(&self, kind: u8, channel: u16, payload: &[u8]) {
        _ = self.output.send(frame(kind, channel, payload));
    }

    /// Waits for the next frame. It is safe to cancel.
    pub async fn next(&mut self) -> io::Result<AmqpFrame<'_>> {
        while split(&mut &self.buffer[self.consumed..])?.is_none() {
            self.buffer.drain(..self.consumed);
            self.consumed = 0;
            self.buffer.reserve(READ_BYTES);
            let silent = |_| io::Error::other(format!("the broker was silent for {SILENCE:?}"));
            if timeout(SILENCE, self.input.read_buf(&mut self.buffer)).await.map_err(silent)?? == 0 {
                return Err(io::Error::other("the broker closed the connection"));
            }
        }
        let mut rest = &self.buffer[self.consumed..];
        let frame = split(&mut rest)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        self.consumed = self.buffer.len() - rest.len();
        Ok(frame)
    }
}

/// Takes one frame off the start of `rest`. Returns `None` while the frame is incomplete.
fn split<'a>(rest: &mut &'a [u8]) -> io::Result<Option<AmqpFrame<'a>>> {
    let Some(&[kind, high, low, ref size @ ..]) = rest.first_chunk::<7>() else { return Ok(None) };
    if ![METHOD, HEADER, BODY, HEARTBEAT].contains(&kind) {
        return Err(io::Error::other("the answer is not AMQP 0-9-1: check the port, and amqp:// against amqps://"));
    }
    if u32::from_be_bytes(*size) as usize > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a frame is larger than {} MiB", MAX_FRAME_BYTES >> 20)));
    }
    *rest = &rest[3..];
    let Some(payload) = take_long(rest) else { return Ok(None) };
    let Some([_end]) = take_array(rest) else { return Ok(None) };
    Ok(Some(AmqpFrame { kind, channel: u16::from_be_bytes([high, low]), payload }))
}

fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(payload.len() + FRAME_OVERHEAD);
    out.push(kind);
    out.extend(channel.to_be_bytes());
    put_long(&mut out, payload);
    out.push(END);
    out
}

/// Writes the queued frames, and a heartbeat whenever there has been nothing to write for a while.
async fn write(socket: impl AsyncWrite + Unpin, mut queued: mpsc::UnboundedReceiver<Vec<u8>>) -> io::Result<()> {
    let mut socket = tokio::io::BufWriter::new(socket);
    loop {
        let bytes = match timeout(SILENCE / 4, queued.recv()).await {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Ok(()),
            Err(_idle) => frame(HEARTBEAT, 0, &[]),
        };
        socket.write_all(&bytes).await?;
        if queued.is_empty() {
            socket.flush().await?;
        }
    }
}
