//! The routes that take events in (`POST /v1/events`) and give the stored events back (`GET /v1/export`).

use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::{OpenApi, ToSchema};

use super::access::{Caller, Can, CanPush, CanRead};
use super::{ApiError, App, ReceivedBody};
use crate::causes::Classifier;
use crate::config::Config;
use crate::engine::Pushed;
use crate::intake::{HashKey, Intake, Line};
use crate::ledger::LedgerError;
use crate::model::{Fact, PUSH, Time};

/// The limits on one batch. Larger batches would take more memory, and hold up the engine for longer.
const MAX_BATCH_BYTES: usize = 16 << 20;
const MAX_EVENTS: usize = 50_000;
const MAX_ERRORS_LISTED: usize = 100;
/// The most intakes that are kept between requests. More keep warm caches for more parallel pushes, but take memory.
const MAX_IDLE_INTAKES: usize = 4;
/// The `Retry-After` of a push that could not be written. A full disk is rarely cleared sooner.
const RETRY_AFTER_SECONDS: &str = "10";

#[derive(OpenApi)]
#[openapi(paths(push, export))]
pub struct EventsApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/events", post(push)).route("/v1/export", get(export))
}

/// What became of the events in a batch.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct PushReply {
    /// How many events were counted.
    pub accepted: usize,
    /// How many events were dropped because they had been counted before.
    pub duplicates: usize,
    /// How many lines were not valid. They do not affect the other lines.
    pub rejected: usize,
    /// The first hundred lines that were rejected.
    pub errors: Vec<RejectedLine>,
    /// Whether the events are on disk. If not, the status is 503.
    pub durable: bool,
    /// Why the request must be sent again. It is present only when `durable` is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A line of a batch that is not a valid event.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Rejection)]
pub struct RejectedLine {
    /// The line's number. The first is 1.
    pub line: usize,
    pub error: String,
}

/// Turns the body of a push into masked events.
#[derive(Clone)]
pub(super) struct BatchParser {
    key: HashKey,
    /// Intakes are kept between requests, because their caches make masking faster.
    idle_intakes: Arc<Mutex<Vec<IdleIntake>>>,
}

struct IdleIntake {
    intake: Intake,
    /// The config that the intake was built from. After a reload, the intake is thrown away.
    config: Arc<Config>,
}

impl BatchParser {
    pub fn new(key: HashKey) -> Self {
        Self { key, idle_intakes: Arc::default() }
    }

    /// Returns the events of the valid lines, and a reply that lists the other lines.
    fn parse(&self, body: &[u8], mut idle: IdleIntake, caller: &Caller) -> Result<(Vec<Pushed>, PushReply), ApiError> {
        let mut events = Vec::new();
        let mut reply = PushReply::default();
        let now = Time::now();
        for (number, bytes) in (1..).zip(split_events(body)) {
            match self.parse_line(bytes, &mut idle.intake, caller, now) {
                Ok(event) => events.extend(event),
                Err(error) => {
                    reply.rejected += 1;
                    if reply.errors.len() < MAX_ERRORS_LISTED {
                        reply.errors.push(RejectedLine { line: number, error });
                    }
                }
            }
            if events.len() + reply.rejected > MAX_EVENTS {
                return Err(ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("a batch holds up to {MAX_EVENTS} events; none was accepted"),
                ));
            }
        }
        self.keep_intake(idle);
        Ok((events, reply))
    }

    async fn take_intake(&self, caller: &Caller) -> Result<IdleIntake, ApiError> {
        let idle = self.idle_intakes.lock().unwrap_or_else(PoisonError::into_inner).pop();
        if let Some(idle) = idle
            && Arc::ptr_eq(&idle.config, &caller.config())
        {
            return Ok(idle);
        }
        let (config, queue_mask) = caller.intake_settings().await?;
        let classifier = Classifier::new(&config.causes).map_err(ApiError::internal)?;
        Ok(IdleIntake { intake: Intake::with_queue_mask(classifier, queue_mask), config })
    }

    fn keep_intake(&self, idle: IdleIntake) {
        let mut idle_intakes = self.idle_intakes.lock().unwrap_or_else(PoisonError::into_inner);
        idle_intakes.truncate(MAX_IDLE_INTAKES - 1);
        idle_intakes.push(idle);
    }

    /// Returns `None` for a blank line. The error says why the line is rejected.
    fn parse_line(
        &self,
        bytes: &[u8],
        intake: &mut Intake,
        caller: &Caller,
        now: Time,
    ) -> Result<Option<Pushed>, String> {
        let Some(line) = Line::parse(bytes).map_err(|error| error.to_string())? else { return Ok(None) };
        let mut fact = line.fact(intake, line.at.unwrap_or(now).min(now)).map_err(|error| error.to_string())?;
        caller.check_may_push(&fact)?;
        if let Fact::DeadLetter(death) = &mut fact {
            death.identity = line.id().map(|id| self.key.identity((PUSH, &*death.queue, id, line.at)));
        }
        Ok(Some(Pushed { at: line.at, fact }))
    }
}

/// Splits a body into the text of each event. Usually each line is one event. The body may also be a JSON array of
/// events, or one event that spans several lines, as templates in CI tools write it.
fn split_events(body: &[u8]) -> Box<dyn Iterator<Item = &[u8]> + '_> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut json = serde_json::Deserializer::from_slice(body);
    if let Ok(array) = json.deserialize_seq(EventArrayVisitor)
        && json.end().is_ok()
    {
        Box::new(array.into_iter().map(|event| event.get().as_bytes()))
    } else if serde_json::from_slice::<&RawValue>(body).is_ok() {
        Box::new(std::iter::once(body))
    } else {
        let line_ends = memchr::memchr_iter(b'\n', body).chain([body.len()]);
        let mut start = 0;
        Box::new(line_ends.map(move |end| {
            let line = &body[start..end];
            start = end + 1;
            line
        }))
    }
}

/// Collects the elements of a JSON array. It keeps one more than `MAX_EVENTS` at most, which is enough to refuse the
/// batch and bounds the memory.
struct EventArrayVisitor;

impl<'de> Visitor<'de> for EventArrayVisitor {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut events = Vec::new();
        while let Some(event) = array.next_element::<&RawValue>()? {
            if events.len() <= MAX_EVENTS {
                events.push(event);
            }
        }
        Ok(events)
    }
}

/// Push dead letters, deploys, replay outcomes and throughput. Scope: producer.
#[utoipa::path(
    post, path = "/v1/events",
    params(("Idempotency-Key" = Option<String>, Header, description = "A batch that repeats a key is dropped whole")),
    request_body(content = String, content_type = "application/x-ndjson", description = "One JSON event a line"),
    responses(
        (status = 200, description = "Every line was taken", body = PushReply),
        (status = 207, description = "Some lines were rejected, and the rest taken", body = PushReply),
        (status = 400, description = "Every line was rejected", body = PushReply),
        (status = 413, description = "Over 16 MiB or 50,000 events. Nothing was taken"),
        (status = 503, description = "The ledger cannot be written. Send the same request again", body = PushReply),
    ),
)]
async fn push(
    Can(caller): CanPush,
    State(app): State<App>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let body = ReceivedBody::read(body, MAX_BATCH_BYTES).await?;
    push_batch(&app, caller, body, headers.get("idempotency-key").map(|key| key.as_bytes())).await
}

/// Masks and records a batch of events, and returns the answer for its sender.
pub(super) async fn push_batch(
    app: &App,
    caller: Caller,
    body: impl Deref<Target = [u8]> + Send + 'static,
    idempotency_key: Option<&[u8]>,
) -> Result<Response, ApiError> {
    let parser = app.batch_parser.clone();
    let intake = parser.take_intake(&caller).await?;
    let key = idempotency_key.map(|key| match caller.key_space() {
        Some(team) => parser.key.identity(("batch", key, team)),
        None => parser.key.identity(("batch", key)),
    });
    let sender = caller.clone();
    // The body is kept until the events are stored, so that the limit on bodies also limits the parsed events.
    let parse = move || (parser.parse(&body, intake, &sender), parser.key.hash_bytes(&body), body);
    let (parsed, body_hash, _body) = tokio::task::spawn_blocking(parse).await.map_err(ApiError::internal)?;
    let (events, mut reply) = parsed?;
    if events.is_empty() {
        let status = if reply.rejected == 0 { StatusCode::OK } else { StatusCode::BAD_REQUEST };
        return Ok((status, Json(PushReply { durable: true, ..reply })).into_response());
    }

    let request = app.batch_parser.key.identity((body_hash.0, key.map(|key| key.0)));
    let (receipt, durable) = caller.push(events, key, request).await?;
    reply.accepted = receipt.accepted;
    reply.duplicates = receipt.duplicates;
    reply.durable = durable;
    if !durable {
        reply.error = Some("dlqd cannot write its ledger: send the same request again later".into());
        return Ok((StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, RETRY_AFTER_SECONDS)], Json(reply)).into_response());
    }
    let status = if reply.rejected == 0 { StatusCode::OK } else { StatusCode::MULTI_STATUS };
    Ok((status, Json(reply)).into_response())
}

/// Get every stored event, masked, in the form that `dlqd backtest` reads. Scope: read.
#[utoipa::path(
    get, path = "/v1/export",
    responses((status = 200, description = "One JSON event a line", body = String, content_type = "application/x-ndjson")),
)]
async fn export(Can(caller): CanRead) -> Result<impl IntoResponse, ApiError> {
    let pages = caller.export().await?.map(|events| {
        let mut text = Vec::new();
        for event in events? {
            serde_json::to_writer(&mut text, &event)?;
            text.push(b'\n');
        }
        Ok::<_, LedgerError>(Bytes::from(text))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(pages)))
}
