//! Groups alerts into incidents, so that one problem is one page. It reads no clock and does no I/O.
//!
//! This is the stage between the detector and the outbox. [`Incidents::group`] puts each change of an alert into an
//! [`Incident`], and says whether it should page. The daemon and `dlqd backtest` both call it.

mod grouping;
mod identity;
mod incident;
mod markdown;
mod recent_places;
mod report;
#[cfg(test)]
mod tests;
mod timeline;

pub use grouping::{Incidents, Placement, Significance};
pub use incident::{Acknowledgement, Incident, IncidentPlace, IncidentStatus, title_of};
pub use report::{Impact, ImpactGroup, IncidentDeploy, IncidentReport, IncidentSummary, remaining_sentence};
pub use timeline::{EntryKind, TimelineEntry};
