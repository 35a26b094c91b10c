//! Tests that an upgrade keeps the detector's state: its layout is fixed, and released checkpoints are restored.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::detect::CheckpointError;
use crate::detect::checkpoint::{LAYOUT_VERSION, split_header};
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

#[test]
fn released_checkpoints_are_restored_with_nothing_lost() {
    for ledger in ["1", "1-kafka-rabbitmq"] {
        let released = released_checkpoint(ledger);
        let detector = Detector::from_checkpoint(&DetectConfig::default(), &released).unwrap();
        assert!(!detector.firing().is_empty(), "{ledger}");
        assert_eq!(split_header(&detector.checkpoint()), split_header(&released), "{ledger}");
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
