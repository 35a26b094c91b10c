//! An admin's view of one dead letter's payload. It is read from the broker and masked. Only the view is stored.

use axum::http::StatusCode;

use super::Caller;
use crate::engine::{Engine, TrailAction};
use crate::http::ApiError;
use crate::letters::LetterView;
use crate::model::{PUSH, QueuePatterns};
use crate::sources::{SoughtLetters, SourceError};

impl Caller {
    /// Says why an admin cannot ask for this dead letter's payload.
    pub fn check_payload_offered(&self, letter: &LetterView) -> Result<(), String> {
        let source = &letter.source;
        if *source == PUSH {
            return Err("this dead letter was pushed to dlqd, so dlqd cannot reach its queue".into());
        }
        if !self.config().sources.get(source).is_some_and(|source| source.show_payloads) {
            return Err(format!("the source {source} does not show payloads: set show_payloads = true in its config"));
        }
        // Another job may have the same id by now.
        if !letter.status.is_open() {
            return Err("this dead letter has left its queue, and dlqd stores no payloads".into());
        }
        Ok(())
    }

    /// Reads and masks the payload, and records that the caller has viewed it.
    pub async fn view_payload(&self, letter: &LetterView) -> Result<String, ApiError> {
        let refused = |message: String| ApiError::new(StatusCode::CONFLICT, message);
        let unavailable = |message: String| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message);
        let queues = QueuePatterns::exactly([(&*letter.source, &*letter.queue)]);
        self.rights.check_admin_of(&queues, "this dead letter is in a queue that is not yours")?;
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
        let id = letter.id.to_string();
        let by = self.name.clone();
        let text = format!("Viewed the payload of {id} in {} on {}.", letter.queue, letter.source);
        let record = move |engine: &mut Engine| engine.record_action(&by, TrailAction::ViewPayload, &id, &text, queues);
        let ((), is_durable) = self.engine.call_checked(record).await?;
        if !is_durable {
            return Err(unavailable("the ledger cannot be written, so the view cannot be recorded".into()));
        }
        tokio::task::spawn_blocking(move || open.intake.masked_payload(&payload)).await.map_err(ApiError::internal)
    }
}
