//! A set of offsets in one partition, such as those of the records that were replayed.
//!
//! It is a bitmap in blocks of 4,096 offsets. A block that is full or empty takes almost no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;

/// The size of a block. Larger blocks need fewer rows in the ledger, but each change writes more bytes.
const WORDS: usize = 64;
const BLOCK: i64 = 64 * WORDS as i64;
const EMPTY: &Words = &[0; WORDS];
const FULL: &Words = &[u64::MAX; WORDS];

type Words = [u64; WORDS];

/// A set of offsets. It is saved one block at a time, so that a change writes only its own blocks.
#[derive(Clone, Debug, Default)]
pub struct OffsetSet {
    /// The blocks by their number. `None` is a full block, and an empty block is left out.
    blocks: BTreeMap<i64, Option<Box<Words>>>,
    /// The blocks that have changed since `take_changes`.
    changed: BTreeSet<i64>,
}

impl OffsetSet {
    pub const NONE: &Self = &Self { blocks: BTreeMap::new(), changed: BTreeSet::new() };

    pub fn insert(&mut self, offset: i64) {
        self.edit(offset / BLOCK, |words| words[(offset % BLOCK / 64) as usize] |= 1 << (offset % 64));
    }

    pub fn contains(&self, offset: i64) -> bool {
        self.words(offset / BLOCK)[(offset % BLOCK / 64) as usize] >> (offset % 64) & 1 == 1
    }

    /// Counts the offsets in `range` that are not in `except`. Also returns the first of them.
    pub fn count_except(&self, except: &Self, range: Range<i64>) -> (u64, Option<i64>) {
        let mut count = 0;
        let mut first = None;
        for &index in self.blocks.range(range.start / BLOCK..).map(|(index, _)| index) {
            for (position, (own, other)) in self.words(index).iter().zip(except.words(index)).enumerate() {
                let base = index * BLOCK + 64 * position as i64;
                let word = own & !other & mask(base, &range);
                count += u64::from(word.count_ones());
                if word != 0 && first.is_none() {
                    first = Some(base + i64::from(word.trailing_zeros()));
                }
            }
        }
        (count, first)
    }

    /// The offsets in `range` that are not in `except`, as sorted ranges without gaps inside.
    pub fn runs_except(&self, except: &Self, range: Range<i64>) -> Vec<Range<i64>> {
        let mut runs: Vec<Range<i64>> = Vec::new();
        for &index in self.blocks.range(range.start / BLOCK..).map(|(index, _)| index) {
            for (position, (own, other)) in self.words(index).iter().zip(except.words(index)).enumerate() {
                let base = index * BLOCK + 64 * position as i64;
                let mut word = own & !other & mask(base, &range);
                while word != 0 {
                    let start = base + i64::from(word.trailing_zeros());
                    let end = start + i64::from((word >> word.trailing_zeros()).trailing_ones());
                    word &= !mask(base, &(start..end));
                    match runs.last_mut() {
                        Some(last) if last.end == start => last.end = end,
                        _ => runs.push(start..end),
                    }
                }
            }
        }
        runs
    }

    /// Removes the offsets in `range` that are not in `except`.
    pub fn remove(&mut self, except: &Self, range: Range<i64>) {
        if range.is_empty() {
            return;
        }
        let touched = self.blocks.range(range.start / BLOCK..=(range.end - 1) / BLOCK);
        for index in touched.map(|(&index, _)| index).collect::<Vec<_>>() {
            let mut kept = *self.words(index);
            for (position, (word, other)) in kept.iter_mut().zip(except.words(index)).enumerate() {
                *word &= other | !mask(index * BLOCK + 64 * position as i64, &range);
            }
            if kept != *self.words(index) {
                self.edit(index, |words| *words = kept);
            }
        }
    }

    /// The blocks that changed since the last call, as entries to save under `prefix`. `None` deletes one.
    pub fn take_changes(&mut self, prefix: &str) -> Vec<(String, Option<String>)> {
        let encode = |block: &Option<Box<Words>>| {
            let bytes: Vec<_> = block.iter().flat_map(|words| words.iter()).flat_map(|it| it.to_le_bytes()).collect();
            BASE64.encode(&bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)])
        };
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|index| (format!("{prefix}{index}"), self.blocks.get(&index).map(encode))).collect()
    }

    /// Adds a block that `take_changes` gave. Returns `None` if its text is damaged.
    pub fn restore(&mut self, index: &str, saved: &str) -> Option<()> {
        let index = index.parse().ok()?;
        let bytes = BASE64.decode(saved).ok()?;
        let was_changed = self.changed.contains(&index);
        self.edit(index, |words| {
            if bytes.is_empty() {
                *words = *FULL;
            }
            for (place, &byte) in bytes.iter().enumerate().take(8 * WORDS) {
                words[place / 8] |= u64::from(byte) << (place % 8 * 8);
            }
        });
        if !was_changed {
            self.changed.remove(&index);
        }
        Some(())
    }

    fn words(&self, index: i64) -> &Words {
        self.blocks.get(&index).map_or(EMPTY, |block| block.as_deref().unwrap_or(FULL))
    }

    fn edit(&mut self, index: i64, change: impl FnOnce(&mut Words)) {
        let block = self.blocks.entry(index).or_insert_with(|| Some(Box::new(*EMPTY)));
        let words = block.get_or_insert_with(|| Box::new(*FULL));
        change(words);
        if **words == *FULL {
            *block = None;
        } else if **words == *EMPTY {
            self.blocks.remove(&index);
        }
        self.changed.insert(index);
    }
}

/// The bits of the word that starts at `base` whose offsets are in `range`.
fn mask(base: i64, range: &Range<i64>) -> u64 {
    let from = |offset: i64| u64::MAX.checked_shl((offset - base).clamp(0, 64) as u32).unwrap_or(0);
    from(range.start) & !from(range.end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn runs() -> impl Strategy<Value = BTreeSet<i64>> {
        let run = (0..3 * BLOCK, prop_oneof![1..70i64, 1..2 * BLOCK]).prop_map(|(start, length)| start..start + length);
        prop::collection::vec(run, 0..4).prop_map(|runs| runs.into_iter().flatten().collect())
    }

    fn set(offsets: &BTreeSet<i64>) -> OffsetSet {
        let mut set = OffsetSet::default();
        for &offset in offsets {
            set.insert(offset);
        }
        set
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_plain_set_and_survives_saving(own in runs(), other in runs(), start in 0..2 * BLOCK, length in 0..3 * BLOCK) {
            let mut offsets = set(&own);
            let except = set(&other);
            let range = start..start + length;
            let open: BTreeSet<_> = own.difference(&other).copied().filter(|offset| range.contains(offset)).collect();
            prop_assert_eq!(offsets.count_except(&except, range.clone()), (open.len() as u64, open.first().copied()));

            let mut saved: BTreeMap<_, _> = offsets.take_changes("").into_iter().collect();
            offsets.remove(&except, range);
            saved.extend(offsets.take_changes(""));
            let mut restored = OffsetSet::default();
            for (index, block) in saved {
                if let Some(block) = block {
                    restored.restore(&index, &block).unwrap();
                }
            }
            prop_assert!((0..5 * BLOCK).filter(|&offset| restored.contains(offset)).eq(own.difference(&open).copied()));
        }
    }
}
