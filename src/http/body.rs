//! Reads request bodies into memory, within a limit that all requests share.
//!
//! A small body takes memory only for the bytes that have arrived, so a client that stalls delays nobody.
//! A large body first waits for room for its whole size. Without that step, many half-read bodies could fill
//! the memory, and none of them could finish.

use std::ops::Deref;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::ApiError;

/// The size up to which a body does not wait its turn. A higher value lets more batches skip the wait, but
/// fewer stalled clients can then use up `SMALL_BODIES`.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// The free bytes for small bodies, and for the start of large ones.
static SMALL_BODIES: Semaphore = Semaphore::const_new(16 << 20);
/// The free bytes for large bodies: enough for two of the largest batches of events.
static LARGE_BODIES: Semaphore = Semaphore::const_new(32 << 20);
/// How long a body may take to arrive, not counting the wait for its turn.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a large body may pause while it holds its turn. Other large bodies can be delayed by this much.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// A whole request body. Its memory counts against the shared limit until it is dropped.
#[derive(Default)]
pub struct ReceivedBody {
    bytes: Vec<u8>,
    small_share: Option<SemaphorePermit<'static>>,
    large_share: Option<SemaphorePermit<'static>>,
}

impl ReceivedBody {
    /// Reads `body` to its end. Fails if it has more than `limit` bytes, or arrives too slowly.
    pub async fn read(body: Body, limit: usize) -> Result<Self, ApiError> {
        let too_large =
            || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes"));
        let declared_size = body.size_hint().exact();
        if declared_size.is_some_and(|size| size > limit as u64) {
            return Err(too_large());
        }
        let largest_size = declared_size.map_or(limit, |size| size as usize);

        let mut received = Self::default();
        let mut chunks = body.into_data_stream();
        let mut deadline = Instant::now() + BODY_TIMEOUT;
        loop {
            let has_turn = received.large_share.is_some();
            let next_chunk_by = if has_turn { deadline.min(Instant::now() + STALL_TIMEOUT) } else { deadline };
            let chunk = match timeout_at(next_chunk_by, chunks.next()).await {
                Ok(Some(Ok(chunk))) => chunk,
                Ok(None) => return Ok(received),
                Ok(Some(Err(_))) => return Err(ApiError::bad_request("the body is cut short")),
                Err(_) => return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")),
            };
            if received.len() + chunk.len() > limit {
                return Err(too_large());
            }
            if !has_turn && !received.grow_as_small_body(chunk.len()) {
                received.wait_for_turn(largest_size).await?;
                deadline = Instant::now() + BODY_TIMEOUT;
            }
            received.bytes.extend_from_slice(&chunk);
        }
    }

    /// Takes room for more bytes without waiting. Returns false if the body is no longer small, or there is no room.
    fn grow_as_small_body(&mut self, more_bytes: usize) -> bool {
        if self.len() + more_bytes > SMALL_BODY_BYTES {
            return false;
        }
        let Ok(more) = SMALL_BODIES.try_acquire_many(more_bytes as u32) else { return false };
        match &mut self.small_share {
            Some(share) => share.merge(more),
            None => self.small_share = Some(more),
        }
        true
    }

    async fn wait_for_turn(&mut self, whole_size: usize) -> Result<(), ApiError> {
        self.large_share = Some(LARGE_BODIES.acquire_many(whole_size as u32).await.map_err(ApiError::internal)?);
        self.small_share = None;
        self.bytes.reserve_exact(whole_size - self.len());
        Ok(())
    }
}

impl Deref for ReceivedBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
