//! Remembers which producer versions have been seen on dead letters, so that a new version can be blamed even if
//! nobody announced its deploy.

use serde::{Deserialize, Serialize};

use crate::model::{Name, Time};

/// The most versions to remember for a queue or a job type. More take memory, but with fewer an old version
/// looks new sooner. The value is an estimate.
const MAX_VERSIONS: usize = 8;

/// The versions that were seen most recently. The latest is last.
#[derive(Default, Serialize, Deserialize)]
pub struct SeenVersions(Vec<SeenVersion>);

#[derive(Serialize, Deserialize)]
struct SeenVersion {
    /// `None` stands for the dead letters that carry no version.
    version: Option<Name>,
    first_seen: Time,
}

impl SeenVersions {
    pub fn add(&mut self, version: &Option<Name>, at: Time) {
        if let Some(index) = self.0.iter().rposition(|seen| seen.version == *version) {
            self.0[index].first_seen = self.0[index].first_seen.min(at);
            self.0[index..].rotate_left(1);
        } else {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_VERSIONS));
            self.0.push(SeenVersion { version: version.clone(), first_seen: at });
        }
    }

    /// The time of the first dead letter with this version.
    pub fn first_seen(&self, version: &Name) -> Option<Time> {
        self.0.iter().find(|seen| seen.version.as_ref() == Some(version)).map(|seen| seen.first_seen)
    }

    /// The time of the first dead letter with any of the remembered versions.
    pub fn earliest(&self) -> Option<Time> {
        self.0.iter().map(|seen| seen.first_seen).min()
    }
}
