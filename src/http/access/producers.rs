//! What a producer can do: push events, poll the leases, and report the jobs that it held back.

use std::sync::Arc;

use tokio::sync::watch;

use super::{App, Caller, Rights};
use crate::config::{Config, Scope};
use crate::engine::{Engine, Pushed, Receipt};
use crate::http::ApiError;
use crate::intake::QueueMask;
use crate::model::{Deploy, Fact, Globs, Identity, Name, PUSH, QueuePattern, Span};
use crate::throttle::{Lease, ProducerReport};

/// The leases in force, and how soon a producer must ask again to renew them.
pub struct Leases {
    pub leases: Vec<Lease>,
    pub renewal: Span,
}

impl App {
    /// The caller for a webhook whose signature or token the handler has checked. It may push events, and nothing else.
    pub fn verified_webhook(&self) -> Caller {
        self.caller("webhook".into(), Rights::everywhere(Scope::Producer))
    }
}

impl Caller {
    /// The config and the mask with which pushed lines are turned into events.
    pub async fn intake_settings(&self) -> Result<(Arc<Config>, QueueMask), ApiError> {
        Ok(self.engine.call(|engine| (engine.config().clone(), engine.queue_mask().clone())).await?)
    }

    /// Says why the caller may not push this event.
    pub fn check_may_push(&self, fact: &Fact) -> Result<(), String> {
        let own = &self.rights.produce;
        let is_allowed = match fact {
            Fact::DeadLetter(death) => own.has_queue(PUSH, &death.queue),
            Fact::Replay { queue, .. } | Fact::Throughput { queue, .. } => own.has_queue(PUSH, queue),
            Fact::Deploy(deploy) if !self.may_announce(deploy) => {
                return Err(format!("a deploy must name its queues, and may concern only these on all sources: {own}"));
            }
            Fact::Deploy(_) => true,
            _ => false,
        };
        if is_allowed { Ok(()) } else { Err(format!("you may push events only for: {own}")) }
    }

    /// What tells this caller's idempotency keys from other teams'. Callers with no limit share their keys.
    pub fn key_space(&self) -> Option<String> {
        (!self.rights.produce.is_all()).then(|| self.rights.produce.to_string())
    }

    /// Records events, and says whether they are on disk. `request` identifies the request, for when it is sent again.
    pub async fn push(
        &self,
        events: Vec<Pushed>,
        idempotency_key: Option<Identity>,
        request: Identity,
    ) -> Result<(Receipt, bool), ApiError> {
        if !self.rights.produce.is_all() {
            events.iter().try_for_each(|event| self.check_may_push(&event.fact)).map_err(ApiError::forbidden)?;
        }
        // A request that got a 503 is counted in memory. When it is sent again, it must not count a second time.
        let record = move |engine: &mut Engine| {
            if engine.take_awaited_retry(request) {
                Receipt { accepted: 0, duplicates: events.len() }
            } else {
                engine.push(events, idempotency_key)
            }
        };
        let (receipt, is_durable) = self.engine.call_checked(record).await?;
        if !is_durable {
            self.engine.call(move |engine| engine.await_retry(request)).await?;
        }
        Ok((receipt, is_durable))
    }

    /// Changes when producers should be told something new.
    pub fn lease_revisions(&self) -> watch::Receiver<u64> {
        self.engine.throttle_revision.clone()
    }

    /// Returns the leases, and notes that a producer asked for them.
    pub async fn poll_leases(&self, producer: Option<Name>) -> Result<Leases, ApiError> {
        let caller = self.clone();
        let poll = move |engine: &mut Engine| {
            engine.on_lease_poll(producer);
            caller.leases_in(engine)
        };
        Ok(self.engine.call(poll).await?)
    }

    pub async fn leases(&self) -> Result<Leases, ApiError> {
        let caller = self.clone();
        Ok(self.engine.call(move |engine| caller.leases_in(engine)).await?)
    }

    /// Records which jobs a producer has held back. Entries for other queues than the caller's are ignored.
    pub async fn report_held_jobs(&self, report: ProducerReport) -> Result<(), ApiError> {
        let rights = self.rights.clone();
        let record = move |engine: &mut Engine| {
            engine.record_producer_report(report, |scope| rights.produce.has_queue(&scope.source, &scope.queue));
        };
        Ok(self.engine.call(record).await?)
    }

    fn leases_in(&self, engine: &Engine) -> Leases {
        let own = if self.rights.produce.is_empty() { &self.rights.read } else { &self.rights.produce };
        let renewal = engine.throttles().renewal();
        let leases = engine.leases_for_producers(|lease| own.has_queue(&lease.source, &lease.queue));
        Leases { leases, renewal }
    }

    /// A deploy becomes the latest of its service, so the queues that the config gives that service count too.
    fn may_announce(&self, deploy: &Deploy) -> bool {
        let own = &self.rights.produce;
        let config = self.config();
        let is_own = |queues: &Globs| own.contains(&QueuePattern::on_any_source(queues).into());
        match config.services.get(&*deploy.service) {
            Some(service) => is_own(&service.queues) && (deploy.queues.is_empty() || is_own(&deploy.queues)),
            None => is_own(&deploy.queues),
        }
    }
}
