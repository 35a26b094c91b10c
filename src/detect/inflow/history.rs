//! A series' past in five-minute slots, filled in any order.

use serde::{Deserialize, Serialize};

use super::{CLUMP, Counts};
use crate::model::{Span, Time};

pub const SLOT: Span = Span::from_mins(5);
/// Enough for two earlier runs of a weekly batch.
pub const RETENTION: Span = Span::from_days(15);

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    /// Only slots with deaths, in order.
    slots: Vec<Slot>,
    /// What came before this was dropped to save memory.
    pub trimmed: Time,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slot {
    pub index: u32,
    pub deaths: u32,
    pub clumps: u16,
    /// Where in the slot the clump last added to began, in tenths of a second.
    clump_start: u16,
}

pub fn slot_of(at: Time) -> u32 {
    (at.millis() / SLOT.millis()) as u32
}

/// The first slot that begins at or after `at`.
pub fn slot_from(at: Time) -> u32 {
    ((at.millis() + SLOT.millis() - 1) / SLOT.millis()) as u32
}

pub fn start_of(slot: u32) -> Time {
    Time::from_millis(i64::from(slot) * SLOT.millis())
}

impl Slot {
    pub const MAX_CLUMPS: u16 = (SLOT.millis() / CLUMP.millis()) as u16;

    pub fn counts(&self) -> Counts {
        [self.deaths.into(), self.clumps.into()]
    }
}

impl History {
    /// Whether that took a new slot.
    pub fn add(&mut self, at: Time, deaths: u32) -> bool {
        let index = slot_of(at);
        let offset = (at.millis() % SLOT.millis() / 100) as u16;
        let place = match self.slots.last() {
            Some(last) if last.index == index => Ok(self.slots.len() - 1),
            Some(last) if last.index < index => Err(self.slots.len()),
            _ => self.slots.binary_search_by_key(&index, |slot| slot.index),
        };
        match place {
            Ok(place) => {
                let slot = &mut self.slots[place];
                slot.deaths = slot.deaths.saturating_add(deaths);
                if i64::from(offset.abs_diff(slot.clump_start)) * 100 >= CLUMP.millis() {
                    slot.clumps = (slot.clumps + 1).min(Slot::MAX_CLUMPS);
                    slot.clump_start = offset;
                }
            }
            Err(place) => {
                if self.slots.len() == self.slots.capacity() {
                    self.slots.reserve_exact(1 + self.slots.len() / 4);
                }
                self.slots.insert(place, Slot { index, deaths, clumps: 1, clump_start: offset });
            }
        }
        place.is_err()
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// From slot `from` up to, and without, slot `to`.
    pub fn range(&self, from: u32, to: u32) -> &[Slot] {
        let rest = &self.slots[self.slots.partition_point(|slot| slot.index < from)..];
        let near = &rest[..rest.len().min(to.saturating_sub(from) as usize)];
        &near[..near.partition_point(|slot| slot.index < to)]
    }

    pub fn sum(&self, from: u32, to: u32) -> Counts {
        self.range(from, to).iter().fold([0.0; 2], |sum, slot| super::add(sum, slot.counts()))
    }

    pub fn trim(&mut self, now: Time, max_slots: usize) {
        let expired = self.slots.partition_point(|slot| slot.index < slot_of(now - RETENTION));
        let surplus = self.slots.len().saturating_sub(max_slots);
        if surplus > expired {
            self.trimmed = start_of(self.slots[surplus - 1].index + 1);
        }
        self.slots.drain(..surplus.max(expired));
        self.slots.shrink_to(self.slots.len() * 5 / 4);
    }
}
