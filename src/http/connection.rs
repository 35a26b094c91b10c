//! A client's TCP connection, with a limit on the memory that large request headers take.
//!
//! The server buffers a request's headers until they are complete. Thousands of slow clients with large headers
//! would fill the memory, so only a few connections at a time may send large headers.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The size of unfinished headers that every connection may hold. Producers and most browsers send far less.
const SMALL_HEADER_BYTES: usize = 4 << 10;
/// The free places for connections with larger headers, such as browsers with many cookies. Each can cost 80 KiB.
static LARGE_HEADER_PLACES: Semaphore = Semaphore::const_new(256);

/// The answer to a client for which there is no room.
pub const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\r\ntoo many connections\n";

/// Wraps a stream, and fails a read if the client's headers are large and no place is free.
pub struct ClientConnection {
    stream: TcpStream,
    in_request: Arc<AtomicBool>,
    /// How many bytes of the next request's headers have been read.
    header_bytes: usize,
    /// Kept until the connection closes, because the server's buffer does not shrink.
    large_header_place: Option<SemaphorePermit<'static>>,
}

impl ClientConnection {
    /// The server must set `in_request` when a request's headers are complete, and clear it when it has answered.
    pub fn new(stream: TcpStream, in_request: Arc<AtomicBool>) -> Self {
        Self { stream, in_request, header_bytes: 0, large_header_place: None }
    }

    /// Called when an answer is written, since the bytes that arrive after it belong to a new request.
    fn start_next_request(&mut self) {
        self.header_bytes = 0;
    }
}

impl AsyncRead for ClientConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.in_request.load(Ordering::Relaxed) {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        if self.header_bytes > SMALL_HEADER_BYTES && self.large_header_place.is_none() {
            let Ok(place) = LARGE_HEADER_PLACES.try_acquire() else {
                _ = self.stream.try_write(BUSY);
                return Poll::Ready(Err(io::Error::other("too many connections have large headers")));
            };
            self.large_header_place = Some(place);
        }
        let filled_before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.header_bytes += buffer.filled().len() - filled_before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientConnection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.start_next_request();
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.start_next_request();
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
