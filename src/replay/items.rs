//! The dead letters that a plan has chosen, held compactly until they are stored in the ledger.

use serde::{Deserialize, Serialize};

use crate::model::{CauseId, LetterKey, Name};

/// How many items are packed, and later stored, together. More would save commits, but hold up the engine for longer.
const CHUNK_SIZE: usize = 2000;

/// One chosen dead letter, as the ledger keeps it until the run ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedItem {
    /// The text by which the source finds it again.
    pub locator: String,
    pub job_type: Name,
    /// The cause that it died of. Plans in ledger format 1 do not have it.
    pub cause: Option<CauseId>,
    /// The key of its row, whose status the run changes. Plans in ledger format 1 do not have it.
    pub key: Option<LetterKey>,
}

/// A list of planned items. Full chunks are kept in a binary encoding, which takes about half the memory.
#[derive(Default)]
pub struct PlannedItems {
    packed: Vec<Box<[u8]>>,
    last_chunk: Vec<PlannedItem>,
}

impl PlannedItems {
    pub fn push(&mut self, item: PlannedItem) {
        self.last_chunk.push(item);
        if self.last_chunk.len() == CHUNK_SIZE {
            let bytes = postcard::to_stdvec(&self.last_chunk).expect("plain data always encodes");
            self.packed.push(bytes.into());
            self.last_chunk.clear();
        }
    }

    /// Gives the items back in order, a chunk at a time.
    pub fn into_chunks(self) -> impl Iterator<Item = Vec<PlannedItem>> {
        let unpack = |bytes: Box<[u8]>| postcard::from_bytes(&bytes).expect("`push` encoded it");
        self.packed.into_iter().map(unpack).chain([self.last_chunk])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_back_whole_and_in_order() {
        let item = |n: usize| PlannedItem {
            locator: n.to_string(),
            job_type: "job".into(),
            cause: Some("ab".into()),
            key: Some(LetterKey(7)),
        };
        let count = 2 * CHUNK_SIZE + 7;
        let mut items = PlannedItems::default();
        for n in 0..count {
            items.push(item(n));
        }
        assert!(items.into_chunks().flatten().eq((0..count).map(item)));
    }
}
