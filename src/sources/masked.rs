//! Wraps a source, so that the real name of a masked queue does not leave it.
//!
//! A source works with real names, and the rest of dlqd with masked ones. `Feed` masks what a source reports while it
//! watches. This wrapper masks everything else: errors, findings, plans, and what a replay stores.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::{
    Candidate, Delivery, Feed, Inventory, Item, Pending, Reach, Replayer, Selector, SoughtLetters, Source, SourceError,
    Survey,
};
use crate::intake::{QueueMask, SealKey};
use crate::model::{Finding, Outcome};

/// What a locator or receipt starts with when it holds a user's id. Such a text is always stored encrypted.
pub(super) const PRIVATE: &str = "private:";

/// A source whose answers are masked.
pub struct MaskedSource {
    source: Arc<dyn Source>,
    names: NameTranslator,
}

struct MaskedReplayer {
    replayer: Box<dyn Replayer>,
    names: NameTranslator,
}

struct MaskedSelector<'a> {
    selector: &'a mut dyn Selector,
    names: &'a NameTranslator,
}

/// Converts between what a source uses and what dlqd may store.
#[derive(Clone)]
struct NameTranslator {
    mask: QueueMask,
    seal_key: SealKey,
}

impl MaskedSource {
    pub fn new(source: Arc<dyn Source>, mask: QueueMask, seal_key: SealKey) -> Self {
        Self { source, names: NameTranslator { mask, seal_key } }
    }
}

#[async_trait]
impl Source for MaskedSource {
    fn broker(&self) -> &'static str {
        self.source.broker()
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        self.names.mask_error(self.source.watch(feed, stop).await)
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        self.names.mask_error(self.source.scan(reach, inventory).await)
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let mut findings = self.names.mask_error(self.source.audit().await)?;
        let mask = &self.names.mask;
        // The names come first, because a message may mention the queue of another finding.
        for finding in &mut findings {
            finding.queue = mask.name(&finding.queue);
        }
        for finding in &mut findings {
            finding.problem = mask.message(&finding.problem);
            finding.fix = mask.message(&finding.fix);
        }
        Ok(findings)
    }

    async fn cleanup(&self) -> Result<Vec<String>, SourceError> {
        self.names.mask_error(self.source.cleanup().await)
    }

    async fn payload(&self, queue: &str, sought: &SoughtLetters, feed: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        let queue = self.names.real_name(queue)?;
        self.names.mask_error(self.source.payload(&queue, sought, feed).await)
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        let queue = self.names.real_name(queue)?;
        let target = target.map(|target| self.names.real_name(target)).transpose()?;
        let replayer = self.names.mask_error(self.source.replayer(&queue, target.as_deref(), feed).await)?;
        Ok(Box::new(MaskedReplayer { replayer, names: self.names.clone() }))
    }
}

#[async_trait]
impl Replayer for MaskedReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let names = &self.names;
        let mut survey = names.mask_error(self.replayer.survey(&mut MaskedSelector { selector, names }).await)?;
        for consumer in &mut survey.other_consumers {
            *consumer = names.mask.name(consumer).to_string();
        }
        for note in &mut survey.notes {
            *note = names.mask.message(note);
        }
        Ok(survey)
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let items = self.names.unseal_items(items)?;
        self.names.mask_deliveries(self.replayer.send(&items).await)
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        let mut pending = pending.to_vec();
        for item in &mut pending {
            item.receipt = self.names.unseal(&item.receipt)?;
        }
        self.names.mask_error(self.replayer.infer(&pending).await)
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        let Some(target) = self.names.mask.real_name(target) else { return Ok(None) };
        self.names.mask_error(self.replayer.waiting(&target).await)
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let items = self.names.unseal_items(items)?;
        self.names.mask_deliveries(self.replayer.dismiss(&items).await)
    }

    async fn close(&mut self) {
        self.replayer.close().await;
    }
}

impl Selector for MaskedSelector<'_> {
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool {
        let target = self.names.mask.name(candidate.target);
        let locator = self.names.seal_if_revealing(candidate.locator);
        let obstacle = candidate.obstacle.map(|obstacle| self.names.mask.message(obstacle));
        self.selector.consider(&Candidate {
            target: &target,
            locator: &locator,
            obstacle: obstacle.as_deref(),
            ..*candidate
        })
    }

    fn needs_contents(&self) -> bool {
        self.selector.needs_contents()
    }

    fn sought(&self) -> Option<&SoughtLetters> {
        self.selector.sought()
    }
}

impl NameTranslator {
    fn real_name(&self, name: &str) -> Result<String, SourceError> {
        let unknown = || SourceError::Unavailable(format!("dlqd has not seen the queue {name} since it started"));
        self.mask.real_name(name).ok_or_else(unknown)
    }

    fn mask_error<T>(&self, mut result: Result<T, SourceError>) -> Result<T, SourceError> {
        use SourceError::{Config, Denied, Refused, Stopping, Unavailable};
        match &mut result {
            Err(Config(message) | Denied(message) | Unavailable(message) | Refused(message)) => {
                *message = self.mask.message(message);
            }
            Ok(_) | Err(Stopping) => {}
        }
        result
    }

    fn mask_deliveries(&self, result: Result<Vec<Delivery>, SourceError>) -> Result<Vec<Delivery>, SourceError> {
        let mut deliveries = self.mask_error(result)?;
        for delivery in &mut deliveries {
            match delivery {
                Delivery::Done { receipt } => *receipt = self.seal_if_revealing(receipt),
                Delivery::Skipped { reason } | Delivery::Left { reason } => *reason = self.mask.message(reason),
                Delivery::Unconfirmed => {}
            }
        }
        Ok(deliveries)
    }

    fn seal_if_revealing(&self, text: &str) -> String {
        let is_revealing = text.starts_with(PRIVATE) || self.mask.is_revealed_by(text);
        if is_revealing { self.seal_key.seal(text) } else { text.to_owned() }
    }

    fn unseal_items(&self, items: &[Item]) -> Result<Vec<Item>, SourceError> {
        items.iter().map(|item| Ok(Item { locator: self.unseal(&item.locator)?, ..item.clone() })).collect()
    }

    fn unseal(&self, stored: &str) -> Result<String, SourceError> {
        let problem = "this plan was made with another names.key in the data folder: make a new plan";
        self.seal_key.unseal(stored).ok_or_else(|| SourceError::Refused(problem.into()))
    }
}
