//! Replays and dismisses the dead letters of one SQS queue.
//!
//! A replay receives a message, sends a copy to its work queue, and only then deletes it. So a crash can send a
//! message twice, but cannot lose one. SQS's own move task is not used, because it has no count and no filter.
//!
//! `survey` shows the queue to a plan, and `fetch` finds the planned messages again. `route` builds each copy, `send`
//! moves it, and `outcome` infers what became of it.

mod fetch;
mod outcome;
mod route;
mod send;
mod survey;

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};

use async_trait::async_trait;
use foldhash::HashMap;
use tokio::sync::Mutex;

use self::outcome::{FifoBalance, ReturnWatch, TurnTimers};
use self::route::CopyRouter;
use self::send::{SentLog, TakeOut};
use super::Sqs;
use super::client::{CallError, SqsClient};
use super::discovery::SqsDlq;
use super::hold::QueueHold;
use super::queue::SqsQueue;
use crate::model::{Outcome, Time};
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceError, Survey};

/// The reader of each queue, by name. A run that only waits for outcomes can overlap with the next plan or run. They
/// share one reader, or each would hide the messages from the other.
#[derive(Default)]
pub struct SharedReaders(std::sync::Mutex<HashMap<String, Arc<Mutex<DlqReader>>>>);

/// What dlqd holds of one dead letter queue, and what it has seen come back there.
#[derive(Default)]
struct DlqReader {
    /// `None` while dlqd is not reading the queue.
    hold: Option<QueueHold>,
    returns: ReturnWatch,
    balance: FifoBalance,
}

pub struct SqsReplayer {
    source: Sqs,
    client: SqsClient,
    feed: Feed,
    dlq: SqsDlq,
    /// The URL of every queue in the region, by name.
    urls: BTreeMap<String, String>,
    /// The queue that the user chose. Without one, each message goes to its origin.
    target: Option<String>,
    reader: Arc<Mutex<DlqReader>>,
    log: SentLog,
    timers: TurnTimers,
    last_sent_at: Time,
}

impl SqsReplayer {
    pub async fn open(source: &Sqs, queue: &str, target: Option<&str>, feed: Feed) -> Result<Self, SourceError> {
        let config = &source.settings.source;
        let profile = config.sqs.replay_profile.as_deref().or(config.sqs.profile.as_deref());
        let client = SqsClient::new(&source.settings, &config.replay_endpoint()?, profile)?;
        let urls = client.queue_urls(None).await?;
        let url_of = |name: &str| urls.get(name).ok_or_else(|| CallError::NoSuchQueue(name.to_owned()));
        if target == Some(queue) {
            return Err(SourceError::Refused(format!("{queue} cannot be its own target: name the queue to replay to")));
        }
        target.map(url_of).transpose()?;
        let described = client.describe(url_of(queue)?).await?;
        let origins = client.origins(&described).await?;

        let saved = feed.saved().await?;
        let reader = source.readers.of_queue(queue);
        reader.lock().await.returns.restore(&saved)?;
        Ok(Self {
            source: source.clone(),
            dlq: SqsDlq { queue: described, origins, ..SqsDlq::default() },
            target: target.map(str::to_owned),
            log: SentLog::load(&saved, queue)?,
            timers: TurnTimers::default(),
            last_sent_at: Time::EPOCH,
            client,
            feed,
            urls,
            reader,
        })
    }

    /// Returns the hold on the queue. If there is none, it checks that reading is safe and begins one.
    async fn hold<'a>(&self, hold: &'a mut Option<QueueHold>) -> Result<&'a mut QueueHold, SourceError> {
        match hold {
            Some(hold) => Ok(hold),
            vacant => {
                let queue = self.describe_dlq().await?;
                let hash_key = self.feed.identity("message id").0;
                let config = &self.source.settings.source.sqs;
                Ok(vacant.insert(QueueHold::begin(&self.client, &queue, config, hash_key).await?))
            }
        }
    }

    async fn describe_dlq(&self) -> Result<SqsQueue, SourceError> {
        Ok(self.client.describe(&self.dlq.queue.url).await?)
    }

    /// Returns the attributes of a work queue, or `None` if it does not exist.
    async fn describe_target(&self, name: &str) -> Result<Option<SqsQueue>, SourceError> {
        let Some(url) = self.urls.get(name) else { return Ok(None) };
        match self.client.describe(url).await {
            Ok(queue) => Ok(Some(queue)),
            Err(CallError::NoSuchQueue(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn router(&self) -> CopyRouter<'_> {
        CopyRouter { dlq: &self.dlq, urls: &self.urls, target: self.target.as_deref() }
    }
}

impl SharedReaders {
    fn of_queue(&self, queue: &str) -> Arc<Mutex<DlqReader>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(queue.to_owned()).or_default().clone()
    }
}

impl DlqReader {
    /// Lets every held message show again. Whoever reads the queue next starts from the beginning.
    async fn release(&mut self, client: &SqsClient) -> Result<(), SourceError> {
        self.returns.start_again();
        match self.hold.take() {
            Some(mut hold) => hold.release_all(client).await,
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Replayer for SqsReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.offer_candidates(selector).await
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.take_out(items, TakeOut::Send).await
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.take_out(items, TakeOut::Dismiss).await
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        self.judge(pending).await
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        Ok(self.describe_target(target).await?.map(|queue| queue.counts.waiting))
    }

    async fn close(&mut self) {
        if let Err(error) = self.reader.lock().await.release(&self.client).await {
            tracing::warn!("some dead letters stay hidden until their hold ends: {error}");
        }
    }
}
