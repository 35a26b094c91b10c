//! Encodes the detector's state as a checkpoint, and decodes it.
//!
//! A checkpoint is the only copy of what was learned from events that retention has deleted, so every release
//! must read the checkpoints of all earlier ones. It has one header line that ends with the version of the
//! layout, followed by the state in the `postcard` encoding.
//!
//! That encoding has no field names: it depends on the order and types of all fields and enum variants in the
//! state, including the `model` types that the state holds. Renaming is safe. For any other change:
//!
//! 1. Raise [`LAYOUT_VERSION`].
//! 2. Mark a new field as `model/layout.rs` explains. For a deeper change, keep a copy of the old types, and convert
//!    from them in [`decode`].
//! 3. Record the new layout in `tests/fixtures/checkpoints`. A test fails until you do.

use super::state::DetectorState;
use crate::model::layout;

/// The version of the state's layout. It does not depend on the version of dlqd.
pub(super) const LAYOUT_VERSION: u32 = 2;

/// Why a checkpoint cannot be restored.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CheckpointError {
    #[error("a newer dlqd wrote it (layout {0})")]
    Newer(u32),
    #[error("it is damaged")]
    Damaged,
}

pub(super) fn encode(state: &DetectorState) -> Vec<u8> {
    let header = format!("dlqd detect {LAYOUT_VERSION}\n").into_bytes();
    postcard::to_extend(state, header).expect("plain data always encodes")
}

pub(super) fn decode(checkpoint: &[u8]) -> Result<DetectorState, CheckpointError> {
    let (version, body) = split_header(checkpoint).ok_or(CheckpointError::Damaged)?;
    match version {
        ..=LAYOUT_VERSION => layout::reading(version, || decode_body(body)),
        newer => Err(CheckpointError::Newer(newer)),
    }
}

/// Returns the layout version and the encoded state.
fn split_header(checkpoint: &[u8]) -> Option<(u32, &[u8])> {
    let end = memchr::memchr(b'\n', checkpoint)?;
    let (_, version) = str::from_utf8(&checkpoint[..end]).ok()?.rsplit_once(" detect ")?;
    Some((version.parse().ok()?, &checkpoint[end + 1..]))
}

fn decode_body(body: &[u8]) -> Result<DetectorState, CheckpointError> {
    match postcard::take_from_bytes(body) {
        Ok((state, [])) => Ok(state),
        _ => Err(CheckpointError::Damaged),
    }
}
