//! Reads every queue of a region, and works out which of them hold dead letters.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use super::client::{CallError, PARALLEL_CALLS, SqsClient};
use super::queue::SqsQueue;
use crate::model::Span;
use crate::sources::format::queue_names::{self, NameVerdict};
use crate::sources::{SourceConfig, SourceError};

/// The queues of a region at one moment.
#[derive(Default)]
pub struct RegionListing {
    pub queues: BTreeMap<String, SqsQueue>,
    /// The queues whose attributes dlqd may not read, each with the permission that is missing.
    pub forbidden: BTreeMap<String, String>,
    /// The names to which a redrive policy points. Such a queue may not exist.
    pub redrive_targets: BTreeSet<String>,
}

/// A dead letter queue, and where its messages come from.
#[derive(Clone, Default)]
pub struct SqsDlq {
    pub queue: SqsQueue,
    /// The names of the work queues whose redrive policy points to it.
    pub origins: Vec<String>,
    /// About how long a message was in its work queue before SQS moved it here.
    pub time_in_origin: Span,
    /// The permission without which `origins` is unknown, if it is missing.
    pub origins_error: Option<String>,
}

impl SqsDlq {
    /// The work queue from which every dead letter is taken to come.
    pub fn sole_origin(&self) -> Option<&str> {
        if let [only] = &self.origins[..] { Some(only) } else { None }
    }
}

impl RegionListing {
    /// Fails if the region has queues and dlqd may read none of them.
    pub async fn read(client: &SqsClient, source: &SourceConfig) -> Result<Self, SourceError> {
        let urls = Vec::from_iter(client.queue_urls(source.sqs.prefix.as_deref()).await?);
        let mut listing = Self::default();
        for chunk in urls.chunks(PARALLEL_CALLS) {
            let answers = join_all(chunk.iter().map(|(_, url)| client.describe(url))).await;
            for ((name, _), answer) in chunk.iter().zip(answers) {
                match answer {
                    Ok(queue) => listing.add(queue),
                    Err(CallError::Forbidden(reason)) => _ = listing.forbidden.insert(name.clone(), reason),
                    // The list can show a queue for a minute after its deletion.
                    Err(CallError::NoSuchQueue(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        match listing.forbidden.values().next() {
            Some(reason) if listing.queues.is_empty() => Err(SourceError::Denied(reason.clone())),
            _ => Ok(listing),
        }
    }

    pub fn add(&mut self, queue: SqsQueue) {
        if let Some(policy) = &queue.redrive {
            self.redrive_targets.insert(policy.target.clone());
        }
        self.queues.insert(queue.name.clone(), queue);
    }

    /// Whether a redrive policy, the queue's name or the config says that it holds dead letters.
    pub fn holds_dead_letters(&self, name: &str, source: &SourceConfig) -> bool {
        self.redrive_targets.contains(name)
            || judge_name(name) == NameVerdict::DeadLetters
            || source.sqs.queues.matches(name)
    }

    /// The queues in this listing whose redrive policy points to `dlq`.
    pub fn feeders<'a>(&'a self, dlq: &'a str) -> impl Iterator<Item = &'a SqsQueue> {
        self.queues.values().filter(move |queue| queue.redrives_to(dlq))
    }

    /// Finds the origins of each queue that `is_wanted`. SQS is asked, because this listing may not show them all.
    pub async fn dead_letter_queues(
        &self,
        client: &SqsClient,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<SqsDlq>, SourceError> {
        let wanted: Vec<_> = self.queues.values().filter(|queue| is_wanted(&queue.name)).cloned().collect();
        let mut dlqs = Vec::new();
        for chunk in wanted.chunks(PARALLEL_CALLS) {
            let answers = join_all(chunk.iter().map(|queue| client.origins(queue))).await;
            for (queue, answer) in chunk.iter().zip(answers) {
                let time_in_origin = self.feeders(&queue.name).map(SqsQueue::retry_time).max().unwrap_or_default();
                let mut dlq = SqsDlq { queue: queue.clone(), time_in_origin, ..SqsDlq::default() };
                match answer {
                    Ok(origins) => dlq.origins = origins,
                    Err(CallError::Forbidden(reason)) => dlq.origins_error = Some(reason),
                    Err(CallError::NoSuchQueue(_)) => continue,
                    Err(error) => return Err(error.into()),
                }
                dlqs.push(dlq);
            }
        }
        Ok(dlqs)
    }
}

/// Judges a name by the rule for all brokers. The ending of a FIFO queue's name says nothing about its use.
pub fn judge_name(name: &str) -> NameVerdict {
    queue_names::judge(name.trim_end_matches(".fifo"))
}
