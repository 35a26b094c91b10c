//! The past 15 days of a series, as counts in five-minute slots. Dead letters may be added in any order.

use serde::{Deserialize, Serialize};

use crate::detect::inflow::counts::{self, CLUMP, Counts};
use crate::model::{Span, Time};

/// The length of a slot. Shorter slots would place a batch more exactly, but take more memory. An estimate.
pub const SLOT: Span = Span::from_mins(5);
/// How long history is kept. It is just enough to hold two earlier runs of a weekly batch.
pub const HISTORY_LENGTH: Span = Span::from_days(15);
/// The unit of `HistorySlot::clump_start`. It lets any moment of a slot fit into 16 bits.
const OFFSET_MILLIS: i64 = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct SlotHistory {
    /// The slots that have dead letters, oldest first.
    slots: Vec<HistorySlot>,
    /// Slots before this time were dropped early to save memory, so nothing is known of that time.
    pub trimmed_until: Time,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct HistorySlot {
    /// The number of slots between 1970 and this one.
    pub index: u32,
    pub deaths: u32,
    pub clumps: u16,
    /// When the clump that was last added to began, from the start of the slot.
    clump_start: u16,
}

/// The index of the slot that contains `at`.
pub fn slot_at(at: Time) -> u32 {
    (at.millis() / SLOT.millis()) as u32
}

/// The index of the first slot that begins at or after `at`.
pub fn first_slot_from(at: Time) -> u32 {
    ((at.millis() + SLOT.millis() - 1) / SLOT.millis()) as u32
}

pub fn slot_start(index: u32) -> Time {
    Time::from_millis(i64::from(index) * SLOT.millis())
}

impl HistorySlot {
    pub const MAX_CLUMPS: u16 = (SLOT.millis() / CLUMP.millis()) as u16;

    pub fn counts(&self) -> Counts {
        [self.deaths.into(), self.clumps.into()]
    }
}

impl SlotHistory {
    /// Adds dead letters. Returns whether that needed a new slot.
    pub fn add(&mut self, at: Time, deaths: u32) -> bool {
        let index = slot_at(at);
        let offset = (at.millis() % SLOT.millis() / OFFSET_MILLIS) as u16;
        // Most dead letters belong at the end, so that is checked before a search.
        let search = match self.slots.last() {
            Some(last) if last.index == index => Ok(self.slots.len() - 1),
            Some(last) if last.index < index => Err(self.slots.len()),
            _ => self.slots.binary_search_by_key(&index, |slot| slot.index),
        };
        match search {
            Ok(position) => {
                let slot = &mut self.slots[position];
                slot.deaths = slot.deaths.saturating_add(deaths);
                if i64::from(offset.abs_diff(slot.clump_start)) * OFFSET_MILLIS >= CLUMP.millis() {
                    slot.clumps = (slot.clumps + 1).min(HistorySlot::MAX_CLUMPS);
                    slot.clump_start = offset;
                }
                false
            }
            Err(position) => {
                // The list grows by a quarter. Doubling it would waste memory in thousands of series.
                if self.slots.len() == self.slots.capacity() {
                    self.slots.reserve_exact(1 + self.slots.len() / 4);
                }
                self.slots.insert(position, HistorySlot { index, deaths, clumps: 1, clump_start: offset });
                true
            }
        }
    }

    /// The number of slots that have dead letters.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// The slots with dead letters from the index `from` up to the index `to`, which is not included.
    pub fn range(&self, from: u32, to: u32) -> &[HistorySlot] {
        let later = &self.slots[self.slots.partition_point(|slot| slot.index < from)..];
        // The range cannot hold more slots than it has indexes, which shortens the second search.
        let candidates = &later[..later.len().min(to.saturating_sub(from) as usize)];
        &candidates[..candidates.partition_point(|slot| slot.index < to)]
    }

    /// The sum of the slots in the same range as for [`Self::range`].
    pub fn sum(&self, from: u32, to: u32) -> Counts {
        self.range(from, to).iter().map(HistorySlot::counts).fold([0.0; 2], counts::add)
    }

    /// Drops the slots that are too old, and the oldest slots beyond `max_slots`.
    pub fn trim(&mut self, now: Time, max_slots: usize) {
        let expired = self.slots.partition_point(|slot| slot.index < slot_at(now - HISTORY_LENGTH));
        let surplus = self.slots.len().saturating_sub(max_slots);
        if surplus > expired {
            self.trimmed_until = slot_start(self.slots[surplus - 1].index + 1);
        }
        self.slots.drain(..surplus.max(expired));
        self.slots.shrink_to(self.slots.len() * 5 / 4);
    }
}
