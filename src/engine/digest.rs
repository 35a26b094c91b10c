//! Gives the daily digest the engine's figures, and passes it to the outbox.

use tracing::info;

use super::{Engine, EngineHandle, setting};
use crate::alerts::{Audience, Notice, NoticePaging};
use crate::digest::{DigestBursts, Draft, period_start};
use crate::ledger::{LedgerError, Record};
use crate::model::{Severity, SourceStatus, Time};

impl Engine {
    /// Starts a digest of the time up to now. `EngineHandle::complete_digest` must finish it.
    pub fn draft_digest(&self) -> Draft {
        let from = period_start(self.last_digest_at, self.now);
        let unobserved = self.sources().into_iter().filter(|source| source.sight != SourceStatus::Up);
        let mut draft = Draft::new(from, self.now, unobserved.map(|source| source.name).collect());
        for queue in self.totals.queues(self.now) {
            let owner = self.outbox.routing().queue_info(&queue.queue).owner;
            let source_in_journal = self.journal_names.in_journal(&queue.source);
            draft.add_queue(queue, owner, source_in_journal, self.first_watched(&queue.source));
        }
        for bursts in self.detector.quiet_bursts(from) {
            draft.add_bursts(DigestBursts {
                source: self.journal_names.in_config(&bursts.source),
                queue: bursts.queue,
                job_type: bursts.job_type,
                cause: bursts.cause.as_ref().map(|cause| cause.id.clone()),
                title: bursts.cause.as_ref().map(|cause| cause.title.clone()),
                bursts: bursts.bursts,
                dead_letters: bursts.dead_letters,
                largest: bursts.largest,
            });
        }
        draft
    }

    /// Starts the daily digest, if its time has come.
    pub fn due_digest(&mut self) -> Option<Draft> {
        let previous = self.last_digest_at?;
        if previous > self.now {
            // The clock was set back.
            self.set_last_digest(self.now);
        }
        self.config.digest.is_due(previous, self.now).then(|| self.draft_digest())
    }

    /// Sends the daily digest. The same commit records that it was sent, so a crash cannot repeat or lose it.
    pub fn send_due_digest(&mut self, draft: &Draft) {
        self.send_digest(draft);
        self.set_last_digest(draft.until());
    }

    /// Sends each of the digest's receivers the part that passes its filters.
    pub fn send_digest(&mut self, draft: &Draft) {
        let config = self.config.clone();
        for (name, receiver) in config.receivers.iter().filter(|(name, _)| config.digest.receivers.contains(name)) {
            let digest = draft.digest(|place| receiver.wants_place(place));
            info!("digest for {name}: {:?}", digest.title());
            let notice = Notice {
                kind: "digest".into(),
                subject: "digest".into(),
                at: digest.until,
                severity: Severity::Info,
                title: digest.title(),
                sections: digest.sections(),
                link: Some(format!("{}/", config.http.base_url())),
                incident: None,
                data: serde_json::to_value(&digest).expect("plain data always encodes"),
                paging: NoticePaging::None,
            };
            self.send_notice(notice, Audience::Receivers(vec![name.clone()]));
        }
    }

    /// Starts the schedule when the digest is first turned on, so that the first one comes at its time of day.
    pub(super) fn configure_digest(&mut self) {
        if self.config.digest.receivers.is_empty() {
            self.last_digest_at = None;
            self.ledger.writes.delete(Record::Setting, setting::LAST_DIGEST_AT);
        } else if self.last_digest_at.is_none() {
            self.set_last_digest(self.now);
        }
    }

    fn set_last_digest(&mut self, at: Time) {
        self.last_digest_at = Some(at);
        self.ledger.writes.put(Record::Setting, setting::LAST_DIGEST_AT, &at);
    }
}

impl EngineHandle {
    /// Reads what a draft needs from the ledger. It does so in parts, so that other queries get their turn.
    pub async fn complete_digest(&self, mut draft: Draft) -> Result<Draft, LedgerError> {
        loop {
            let (advanced, is_done) = self.read(move |ledger| draft.read_some(ledger).map(|it| (draft, it))).await?;
            if is_done {
                return Ok(advanced);
            }
            draft = advanced;
        }
    }
}
