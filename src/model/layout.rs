//! Lets a type in the detector's checkpoint gain a field, while older checkpoints stay readable.
//!
//! The checkpoint stores fields by position, without names. Mark a new field with
//! `#[serde(deserialize_with = "layout::since::<2, _, _>")]`, where 2 is the first layout that has it. An older
//! checkpoint then gives it its default. Serde cannot pass a value down to a field, so the layout that is being read
//! is kept in a thread-local variable.

use std::cell::Cell;

use serde::{Deserialize, Deserializer};

thread_local! {
    static BEING_READ: Cell<u32> = const { Cell::new(u32::MAX) };
}

/// Calls `decode`, in which the fields that are newer than `layout` are not read.
pub fn reading<T>(layout: u32, decode: impl FnOnce() -> T) -> T {
    let outer = BEING_READ.replace(layout);
    let decoded = decode();
    BEING_READ.set(outer);
    decoded
}

/// Reads a field that was added in the layout `FIRST`.
pub fn since<'de, const FIRST: u32, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Deserialize<'de> + Default,
    D: Deserializer<'de>,
{
    if BEING_READ.get() < FIRST { Ok(T::default()) } else { T::deserialize(deserializer) }
}
