//! A map that forgets its oldest entries, so that its memory is bounded.

use std::mem;

use foldhash::HashMap;

/// A map from hashes to values. It holds at least the latest `capacity` keys, and at most twice as many.
///
/// New keys go into `newer`. When that is full, it becomes `older`, and the previous `older` is dropped.
pub struct Recent<V> {
    capacity: usize,
    newer: HashMap<u64, V>,
    older: HashMap<u64, V>,
}

impl<V> Recent<V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, newer: HashMap::default(), older: HashMap::default() }
    }

    pub fn get(&self, key: u64) -> Option<&V> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    /// Adds or renews a key. Returns true if the key was not known.
    pub fn insert(&mut self, key: u64, value: V) -> bool {
        if self.newer.len() >= self.capacity {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, value).is_none() && !self.older.contains_key(&key)
    }
}
