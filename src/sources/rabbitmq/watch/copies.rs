//! Remembers which copies from a tap were counted, so that a copy which is delivered again is not counted twice.
//!
//! dlqd commits a copy first and acknowledges it afterwards. If dlqd or its connection dies in between, a tap that
//! outlives the connection delivers the copy again. A message has no id, so copies are compared by a hash of their
//! content. A new copy can be mistaken for an identical old one. The queue's depth then reveals the missing death.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::{Feed, SourceError};

/// The fingerprints form a ring of pages, which holds four times as many as a tap leaves unacknowledged.
/// A commit writes only the pages that changed, so smaller pages mean smaller writes but more keys in the ledger.
const PAGES: usize = 64;
const PAGE_SIZE: usize = 64;

/// The fingerprints of the copies that were counted last.
#[derive(Default)]
pub struct CountedCopies {
    pages: BTreeMap<usize, FingerprintPage>,
    changed_pages: BTreeSet<usize>,
    /// For each fingerprint, how many counted copies may still come again to the present consumer.
    expected_again: HashMap<u64, u32>,
}

#[derive(Default, Serialize, Deserialize)]
struct FingerprintPage(Vec<u64>);

json_cursor!(FingerprintPage);

fn page_key(label: &str, page: usize) -> String {
    format!("recent/{page}/{label}")
}

impl CountedCopies {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Self, SourceError> {
        let what = format!("the last dead letters of the queue {label}");
        let mut copies = Self::default();
        for number in 0..PAGES {
            if let Some(page) = load_cursor(saved, &page_key(label, number), &what)? {
                copies.pages.insert(number, page);
            }
        }
        Ok(copies)
    }

    /// Call this when a new consumer starts. Any remembered copy may be delivered to it once more.
    pub fn expect_redeliveries(&mut self) {
        self.expected_again.clear();
        for &fingerprint in self.pages.values().flat_map(|page| &page.0) {
            *self.expected_again.entry(fingerprint).or_default() += 1;
        }
    }

    /// Whether a redelivered copy was counted before. Each remembered copy accounts for one redelivery.
    pub fn take_expected(&mut self, fingerprint: u64) -> bool {
        let Some(left @ 1..) = self.expected_again.get_mut(&fingerprint) else { return false };
        *left -= 1;
        true
    }

    /// Remembers a copy. `position` is the number of copies that were counted before it.
    pub fn remember(&mut self, fingerprint: u64, position: usize) {
        let number = position / PAGE_SIZE % PAGES;
        let FingerprintPage(page) = self.pages.entry(number).or_default();
        page.truncate(position % PAGE_SIZE);
        page.push(fingerprint);
        self.changed_pages.insert(number);
    }

    pub fn save(&mut self, feed: &mut Feed, label: &str) {
        for number in std::mem::take(&mut self.changed_pages) {
            feed.save_cursor(page_key(label, number), &self.pages[&number]);
        }
    }

    pub fn forget(self, feed: &mut Feed, label: &str) {
        for number in self.pages.into_keys() {
            feed.forget(page_key(label, number));
        }
    }
}
