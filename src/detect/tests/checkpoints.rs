//! Tests that an upgrade keeps the detector's state: its layout is fixed, and released checkpoints are restored.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::detect::CheckpointError;
use crate::detect::checkpoint::LAYOUT_VERSION;
use crate::detect::state::DetectorState;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// The checkpoint in a ledger of format 1.
fn released_checkpoint(ledger: &str) -> Vec<u8> {
    let dump = fs::read_to_string(fixtures().join("ledgers").join(ledger).join("ledger.sql")).unwrap();
    let connection = rusqlite::Connection::open_in_memory().unwrap();
    connection.execute_batch(&dump).unwrap();
    connection.query_row("SELECT state FROM checkpoint", [], |row| row.get(0)).unwrap()
}

#[test]
fn the_layout_of_the_state_is_the_recorded_layout_of_its_version() {
    let path = fixtures().join(format!("checkpoints/layout-{LAYOUT_VERSION}.txt"));
    let layout = layout::describe::<DetectorState>();
    if fs::read_to_string(&path).ok().as_ref() != Some(&layout) {
        let new_path = path.with_extension("new");
        fs::write(&new_path, layout).unwrap();
        panic!(
            "The detector's state has changed: compare {path:?} with {new_path:?}. If only names differ, keep the new \
             file. Otherwise stored checkpoints need a migration, as src/detect/checkpoint.rs explains."
        );
    }
}

/// The types of the stored values, without the fields' names and without what takes no bytes.
fn stored_types(layout: &str) -> Vec<&str> {
    let types = layout.lines().filter_map(|line| Some(line.split_once(": ")?.1));
    types.filter(|kind| !matches!(*kind, "nothing" | "group")).collect()
}

#[test]
fn every_earlier_layout_is_still_read_as_it_was_recorded() {
    for version in 1..LAYOUT_VERSION {
        let recorded = fs::read_to_string(fixtures().join(format!("checkpoints/layout-{version}.txt"))).unwrap();
        let read = crate::model::layout::reading(version, layout::describe::<DetectorState>);
        // An option and a list of at most one item have the same encoding.
        let as_lists = |layout: &str| layout.replace(" optional ", " list\n item: ");
        assert_eq!(stored_types(&as_lists(&read)), stored_types(&as_lists(&recorded)), "layout {version}");
    }
}

#[test]
fn released_checkpoints_are_restored_with_their_alerts() {
    for ledger in ["1", "1-kafka-rabbitmq"] {
        let detector = Detector::from_checkpoint(&DetectConfig::default(), &released_checkpoint(ledger)).unwrap();
        let firing = detector.firing();
        assert!(!firing.is_empty() && firing.iter().all(|alert| !alert.id.is_empty()), "{ledger}");
        let restored_again = Detector::from_checkpoint(&DetectConfig::default(), &detector.checkpoint()).unwrap();
        assert_eq!(restored_again.firing(), firing, "{ledger}");
    }
}

#[test]
fn a_newer_or_damaged_checkpoint_is_refused_with_the_reason() {
    let error = |checkpoint: &[u8]| Detector::from_checkpoint(&DetectConfig::default(), checkpoint).err();
    let valid = released_checkpoint("1");
    assert_eq!(error(b"dlqd detect 999\n"), Some(CheckpointError::Newer(999)));
    for damaged in [&[], &valid[..valid.len() - 1], &[&valid[..], &[0]].concat()[..]] {
        assert_eq!(error(damaged), Some(CheckpointError::Damaged));
    }
}
