//! The `[ledger]` table of the config: where the ledger is, and how much it keeps.

use std::path::PathBuf;

use serde::Deserialize;

use crate::model::Span;

/// The smallest size limit. Half of it is kept free for the write-ahead log and the latest batch.
const SMALLEST_MIB: u32 = 16;

/// The `[ledger]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LedgerConfig {
    /// The folder that holds the ledger. One daemon uses it at a time.
    pub data_dir: PathBuf,
    /// How long single events are kept for `export`. Totals, charts and baselines are kept for longer.
    pub retention: Span,
    /// The oldest detail is deleted early to keep the ledger under this many mebibytes.
    pub max_size_mib: u32,
}

impl Default for LedgerConfig {
    fn default() -> Self {
        Self { data_dir: "dlqd-data".into(), retention: Span::from_days(30), max_size_mib: 1024 }
    }
}

impl LedgerConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.max_size_mib < SMALLEST_MIB {
            return Err(format!("ledger.max_size_mib must be at least {SMALLEST_MIB}"));
        }
        Ok(())
    }

    pub fn max_bytes(&self) -> i64 {
        i64::from(self.max_size_mib) << 20
    }
}
