//! Recognises what a durable tap delivers again because dlqd died between its commit and its ack.
//!
//! A message has no id, so this goes by content. It may take a new message for its counted twin;
//! depth then shows the shortfall.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::sources::Feed;

/// Together they hold several times what a tap leaves unacknowledged. A commit rewrites only the pages that changed.
const PAGES: usize = 64;
const PAGE_SIZE: usize = 64;

/// The fingerprints of the last messages that were counted.
#[derive(Default)]
pub struct Recent {
    pages: BTreeMap<usize, Vec<u64>>,
    changed: Vec<usize>,
    /// Those that may come again on this consumer.
    expected: HashMap<u64, u32>,
}

fn key(label: &str, page: usize) -> String {
    format!("recent/{page}/{label}")
}

impl Recent {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Self {
        let page = |page| Some((page, serde_json::from_str(saved.get(&key(label, page))?).ok()?));
        Self { pages: (0..PAGES).filter_map(page).collect(), ..Self::default() }
    }

    pub fn expect_redeliveries(&mut self) {
        self.expected.clear();
        for &fingerprint in self.pages.values().flatten() {
            *self.expected.entry(fingerprint).or_default() += 1;
        }
    }

    /// Whether to count a delivery. `counted` is how many have been so far.
    pub fn admit(&mut self, fingerprint: u64, redelivered: bool, counted: &mut usize) -> bool {
        if let Some(left @ 1..) = self.expected.get_mut(&fingerprint).filter(|_| redelivered) {
            *left -= 1;
            return false;
        }
        let number = *counted / PAGE_SIZE % PAGES;
        let page = self.pages.entry(number).or_default();
        page.truncate(*counted % PAGE_SIZE);
        page.push(fingerprint);
        if self.changed.last() != Some(&number) {
            self.changed.push(number);
        }
        *counted = counted.wrapping_add(1);
        true
    }

    pub fn save(&mut self, feed: &mut Feed, label: &str) {
        for page in self.changed.drain(..) {
            feed.save(key(label, page), serde_json::json!(self.pages[&page]).to_string());
        }
    }

    pub fn forget(self, feed: &mut Feed, label: &str) {
        self.pages.into_keys().for_each(|page| feed.forget(key(label, page)));
    }
}
