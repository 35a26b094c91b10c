//! Reads a list from some position to its end, one page at a time.
//!
//! Pages are cut by position and never by offset, so entries that leave meanwhile cannot make it skip others.

use std::ops::RangeInclusive;

use super::list::{DeadList, Entry};
use crate::sources::SourceError;

/// Pages shrink until they are about this large. Larger ones need fewer round trips, and hold up the server longer.
const PAGE_BYTES: usize = 2 << 20;
/// Entries that share a position must fit in one page. This bounds the memory for that.
const MAX_TIED_ENTRIES: usize = 1 << 20;

pub struct Pager {
    /// The lowest position that has not been read. It is `None` after the last page.
    next: Option<i64>,
    limit: usize,
}

/// All the entries in a range of positions.
pub struct EntryPage {
    pub entries: Vec<Entry>,
    pub covers: RangeInclusive<i64>,
}

impl Pager {
    pub fn new(list: &dyn DeadList, from: i64) -> Self {
        Self { next: Some(from), limit: list.info().page_size }
    }

    pub fn is_done(&self) -> bool {
        self.next.is_none()
    }

    /// Reads the next page. Returns `None` after the last.
    pub async fn next(&mut self, list: &dyn DeadList) -> Result<Option<EntryPage>, SourceError> {
        let Some(from) = self.next else { return Ok(None) };
        let mut limit = self.limit;
        loop {
            let mut entries = list.entries(from, limit).await?;
            if entries.len() < limit {
                self.next = None;
                return Ok(Some(EntryPage { entries, covers: from..=i64::MAX }));
            }
            let bytes: usize = entries.iter().map(|entry| entry.bytes.len()).sum();
            self.limit = (PAGE_BYTES / (bytes / limit).max(1)).clamp(2, list.info().page_size);

            // More entries may have the last position, so all that have it are left for the next page.
            let last = entries[limit - 1].job.position;
            entries.retain(|entry| entry.job.position < last);
            if !entries.is_empty() {
                self.next = Some(last);
                return Ok(Some(EntryPage { entries, covers: from..=last - 1 }));
            }
            if limit >= MAX_TIED_ENTRIES {
                let key = &list.info().key;
                return Err(SourceError::Unavailable(format!(
                    "{key}: over a million dead jobs have exactly the same time of death, which is too many to list"
                )));
            }
            limit *= 2;
        }
    }
}
