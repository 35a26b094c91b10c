//! Frames on a socket, with heartbeats.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::table::{put_long, take_array, take_long};

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const END: u8 = 0xCE;

pub const HEARTBEAT_SECONDS: u16 = 10;
/// The broker sends something at least twice in each heartbeat period.
pub const SILENCE: Duration = Duration::from_secs(2 * HEARTBEAT_SECONDS as u64);
/// Headers that the broker adds can take a frame past the agreed size, so that is no limit.
const MAX_FRAME_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;

pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

/// Reads only when asked, so a slow reader holds the broker back and nothing piles up here.
pub struct Wire {
    input: Box<dyn AsyncRead + Send + Sync + Unpin>,
    buffer: Vec<u8>,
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

    /// A failure to write shows as a failure of the next read.
    pub fn send(&self, kind: u8, channel: u16, payload: &[u8]) {
        _ = self.output.send(frame(kind, channel, payload));
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Frame<'_>> {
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

/// `None` until the frame is whole.
fn split<'a>(rest: &mut &'a [u8]) -> io::Result<Option<Frame<'a>>> {
    let Some(&[kind, high, low, ref size @ ..]) = rest.first_chunk::<7>() else { return Ok(None) };
    if ![METHOD, HEADER, BODY, HEARTBEAT].contains(&kind) {
        return Err(io::Error::other("the answer is not AMQP 0-9-1: check the port, and amqp:// against amqps://"));
    }
    if u32::from_be_bytes(*size) as usize > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a frame is larger than {} MiB", MAX_FRAME_BYTES >> 20)));
    }
    *rest = &rest[3..];
    let payload = take_long(rest).filter(|_| take_array::<1>(rest).is_some());
    Ok(payload.map(|payload| Frame { kind, channel: u16::from_be_bytes([high, low]), payload }))
}

fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(payload.len() + 8);
    out.push(kind);
    out.extend(channel.to_be_bytes());
    put_long(&mut out, payload);
    out.push(END);
    out
}

async fn write(socket: impl AsyncWrite + Unpin, mut queued: mpsc::UnboundedReceiver<Vec<u8>>) -> io::Result<()> {
    let mut socket = tokio::io::BufWriter::new(socket);
    while let Some(bytes) = timeout(SILENCE / 4, queued.recv()).await.unwrap_or_else(|_| Some(frame(HEARTBEAT, 0, &[])))
    {
        socket.write_all(&bytes).await?;
        if queued.is_empty() {
            socket.flush().await?;
        }
    }
    Ok(())
}
