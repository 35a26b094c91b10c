//! An admin's view of one dead letter's payload. It is read from the broker and masked. Only the view is stored.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::access::CanAdmin;
use super::{ApiError, App};
use crate::engine::PayloadView;
use crate::ledger::History;
use crate::letters::{LetterId, LetterView};
use crate::model::{PUSH, Time};
use crate::sources::{SoughtLetters, SourceError};

/// How many views of one payload are listed. The log has them all.
const MAX_LISTED_VIEWS: u32 = 20;

#[derive(OpenApi)]
#[openapi(paths(view))]
pub struct PayloadsApi;

pub fn routes() -> Router<App> {
    Router::new().route("/v1/letters/{id}/payload", post(view))
}

/// The payload of one dead letter.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MaskedPayload {
    /// It is text for people to read. After masking, it may no longer be valid JSON.
    pub payload: String,
}

/// Read a dead letter's payload from its broker, masked. The view is recorded. Scope: admin.
#[utoipa::path(
    post, path = "/v1/letters/{id}/payload",
    params(("id" = String, Path, description = "The id of a row, such as dl_42")),
    responses((status = 200, body = MaskedPayload), (status = 404), (status = 409), (status = 503)),
)]
async fn view(admin: CanAdmin, State(app): State<App>, Path(id): Path<String>) -> Result<impl IntoResponse, ApiError> {
    let letter = app.letter(id.parse()?).await?.letter;
    let payload = app.view_payload(&letter, &admin.0.name).await?;
    Ok(([(CACHE_CONTROL, "no-store")], Json(MaskedPayload { payload })))
}

impl App {
    /// Says why an admin cannot ask for this dead letter's payload.
    pub fn check_payload_offered(&self, letter: &LetterView) -> Result<(), String> {
        let source = &letter.source;
        if *source == PUSH {
            return Err("this dead letter was pushed to dlqd, so dlqd cannot reach its queue".into());
        }
        if !self.engine.config().sources.get(source).is_some_and(|source| source.show_payloads) {
            return Err(format!("the source {source} does not show payloads: set show_payloads = true in its config"));
        }
        // Another job may have the same id by now.
        if !letter.status.is_open() {
            return Err("this dead letter has left its queue, and dlqd stores no payloads".into());
        }
        Ok(())
    }

    /// Reads and masks the payload, and records that `by` has viewed it.
    pub async fn view_payload(&self, letter: &LetterView, by: &str) -> Result<String, ApiError> {
        let refused = |message: String| ApiError::new(StatusCode::CONFLICT, message);
        let unavailable = |message: String| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message);
        self.check_payload_offered(letter).map_err(refused)?;
        let key = letter
            .key
            .ok_or_else(|| refused("dlqd cannot tell this dead letter from the others in its queue".into()))?;
        let open = self.sources.borrow().get(&letter.source).cloned();
        let open = open.ok_or_else(|| unavailable("the source is being reloaded".into()))?;

        let sought = SoughtLetters { keys: [key].into(), shown_ids: letter.job_id.iter().cloned().collect() };
        let payload = match open.source.payload(&letter.queue, &sought, &open.feed).await {
            Ok(payload) => payload.ok_or_else(|| ApiError::not_found("the broker no longer has this dead letter"))?,
            Err(SourceError::Refused(reason)) => return Err(refused(reason)),
            Err(error) => return Err(unavailable(error.to_string())),
        };
        let id = letter.id;
        let by = by.to_owned();
        let ((), is_durable) = self.engine.call_checked(move |engine| engine.record_payload_view(id, &by)).await?;
        if !is_durable {
            return Err(unavailable("the ledger cannot be written, so the view cannot be recorded".into()));
        }
        tokio::task::spawn_blocking(move || open.intake.masked_payload(&payload)).await.map_err(ApiError::internal)
    }

    /// Who has viewed the payload, newest first.
    pub async fn payload_views(&self, letter: LetterId) -> Result<Vec<PayloadView>, ApiError> {
        let subject = letter.to_string();
        let views = self
            .engine
            .read(move |ledger| ledger.history(History::PayloadView, Some(&subject), Time::EPOCH, MAX_LISTED_VIEWS));
        Ok(views.await?)
    }
}
