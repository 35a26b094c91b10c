//! What the watcher keeps in the ledger, so that a restart counts no death twice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Time;
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::depth::DepthAccount;
use crate::sources::interval::Interval;
use crate::sources::rabbitmq::removals::RemovalDetector;
use crate::sources::recent_format::RecentFormat;
use crate::sources::{Cursor, SourceError};

const DLQ_KEY_PREFIX: &str = "queue/";

/// The saved state of one dead letter queue. It is committed together with the deaths that it accounts for.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DlqCursor {
    pub vhost: String,
    pub name: String,
    /// Whether a work queue has ever dead-lettered into it. It then stays watched when that work queue is deleted.
    #[serde(rename = "fed")]
    pub had_feeder: bool,
    /// The period in which dlqd has seen every arrival. A replay's success can be inferred only within it.
    #[serde(rename = "cover")]
    pub fully_seen: Option<Interval>,
    /// Whether the copies that wait in its tap still need counting. It is false once depth has stood in for them.
    #[serde(rename = "tap_is_owed")]
    pub tap_is_uncounted: bool,
    #[serde(rename = "tally")]
    pub account: DepthAccount,
    /// How many copies from its tap have been counted. It gives the next position in `CountedCopies`.
    #[serde(rename = "tapped_count")]
    pub copies_counted: usize,
    /// Whether its deaths are counted by reading the queue itself, and not from depth.
    #[serde(default)]
    pub is_peeked: bool,
    /// How a recent dead letter was read.
    #[serde(default)]
    pub format: RecentFormat,
    #[serde(default)]
    pub removals: RemovalDetector,
}

/// When a vhost was last polled.
pub struct PolledAt(pub Time);

impl DlqCursor {
    /// Reads the cursor of every queue, each with the queue's label.
    pub fn load_all(saved: &BTreeMap<String, String>) -> Result<Vec<(&str, Self)>, SourceError> {
        let mut all = Vec::new();
        for label in saved.keys().filter_map(|key| key.strip_prefix(DLQ_KEY_PREFIX)) {
            if let Some(cursor) = Self::load(saved, label)? {
                all.push((label, cursor));
            }
        }
        Ok(all)
    }

    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Option<Self>, SourceError> {
        load_cursor(saved, &Self::key(label), &format!("the state of the queue {label}"))
    }

    pub fn key(label: &str) -> String {
        format!("{DLQ_KEY_PREFIX}{label}")
    }
}

json_cursor!(DlqCursor);

impl PolledAt {
    pub fn load(saved: &BTreeMap<String, String>, vhost: &str) -> Result<Option<Self>, SourceError> {
        load_cursor(saved, &Self::key(vhost), &format!("the last poll of the vhost {vhost}"))
    }

    pub fn key(vhost: &str) -> String {
        format!("polled/{vhost}")
    }
}

impl Cursor for PolledAt {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        self.0.millis().to_string()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }
}
