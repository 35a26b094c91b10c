//! The options that choose dead letters. `dlqd letters` and `dlqd replay` share them.

use super::deploy::moment;
use crate::letters::{FieldValue, LetterStatus, Selection, parse_nature};
use crate::model::{CauseId, Globs, Name, Nature, Time};

#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Only those on this source
    #[arg(long)]
    source: Option<Name>,
    /// Only those in this dead letter queue, given as a name or a pattern
    #[arg(long)]
    queue: Vec<String>,
    /// Only those of this job type, given as a name or a pattern
    #[arg(long)]
    job_type: Vec<String>,
    /// Only those with this cause, given as an id from dlqd causes
    #[arg(long)]
    cause: Vec<CauseId>,
    /// Only those whose cause is transient, persistent or unknown
    #[arg(long, value_parser = parse_nature)]
    nature: Option<Nature>,
    /// Only those of this incident, given as an id from dlqd incidents
    #[arg(long, value_name = "ID")]
    incident: Option<String>,
    /// Only this one, given as the id of its row, such as dl_42, or as the id of the job or message
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only those in which a kept field has this value, as in order=ORD-1150
    #[arg(long = "where", value_name = "FIELD=VALUE")]
    fields: Vec<FieldValue>,
    /// Only those that are dead, replayed, dismissed, gone or unknown
    #[arg(long, value_delimiter = ',')]
    status: Vec<LetterStatus>,
    /// Only those that died since this time, or within this long, as in 2h
    #[arg(long, visible_alias = "newer-than", value_parser = moment)]
    since: Option<Time>,
    /// Only those that died before this time, or more than this long ago
    #[arg(long, visible_alias = "older-than", value_parser = moment)]
    until: Option<Time>,
    /// Only those with this id or kept value, or with all these words in the error
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

impl SelectionArgs {
    pub fn selection(&self) -> Selection {
        Selection {
            source: self.source.clone(),
            queue: Globs::new(&self.queue),
            job_type: Globs::new(&self.job_type),
            causes: self.cause.clone(),
            nature: self.nature,
            incident: self.incident.clone(),
            ids: self.ids.clone(),
            fields: self.fields.clone(),
            status: self.status.clone(),
            since: self.since,
            until: self.until,
            search: self.search.clone(),
        }
    }
}
