//! Decides whether a dead letter belongs to a selection. The rows in the ledger and the candidates of a replay go
//! through the same rules, so a replay takes what the list shows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{LetterId, LetterStatus, Selection, words};
use crate::intake::{SHORTEST_CUT_VALUE, comparable_value, is_masked_value};
use crate::model::{Cause, CauseId, Death, LetterKey, Name, QueuePatterns, Time};

/// A selection that is ready for use. `EngineHandle::letter_filter` makes it.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The masked selection.
    pub selection: Selection,
    /// The queues that whoever asks may see.
    pub allowed: QueuePatterns,
    /// What the selection's incident covers.
    pub incident: Option<IncidentScope>,
    /// The rows that the selection names by their ids, as far as they may still be in their queues. Only a plan
    /// needs them.
    pub named_rows: Vec<NamedRow>,
    /// The name in the config of each source that has another in the ledger.
    pub renamed_sources: BTreeMap<Name, Name>,
    /// The sources that dlqd cannot see now. What was dead there has the status `unknown` meanwhile.
    pub unobserved_sources: BTreeSet<Name>,
    /// The selection's ids that name rows.
    row_ids: BTreeSet<LetterId>,
    /// Its other ids, in the form in which values are compared.
    job_ids: BTreeSet<String>,
    /// The terms of the search's words.
    search_terms: Vec<u64>,
}

/// The dead letters of an incident.
#[derive(Clone, Debug, Default)]
pub struct IncidentScope {
    /// A dead letter must belong to one of these.
    pub parts: Vec<IncidentPart>,
    pub since: Time,
    /// The end of the period, which is not part of it. `None` while the incident lasts.
    pub until: Option<Time>,
}

/// What one alert of an incident is about. `None` stands for all.
#[derive(Clone, Debug, Default)]
pub struct IncidentPart {
    pub source: Name,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
}

/// Where the broker has a row's dead letter.
#[derive(Clone, Debug)]
pub struct NamedRow {
    pub source: Name,
    pub queue: Name,
    pub key: Option<LetterKey>,
}

/// What many dead letters have in common.
#[derive(Clone, Debug)]
pub struct LetterGroup {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub cause: Arc<Cause>,
}

/// The masked text of one dead letter that a selection can ask about.
pub struct RowText<'a> {
    pub job_id: Option<&'a str>,
    pub error_class: Option<&'a str>,
    pub error: &'a str,
    pub fields: &'a [(&'a str, &'a str)],
}

impl Filter {
    /// `selection` must be masked.
    pub fn new(selection: Selection) -> Self {
        let mut filter = Self::default();
        for id in &selection.ids {
            if let Ok(row) = id.parse() {
                filter.row_ids.insert(row);
            } else {
                filter.job_ids.insert(comparable_value(id).into());
            }
        }
        if let Some(search) = &selection.search {
            // The hash at the end of a masked text is no word of an error. A text that was masked whole, such as an
            // address, has no words: `<email>` would find every other address too.
            let is_one_value = is_masked_value(search) && !search.contains(' ');
            let text = if is_masked_value(search) { search.rsplit_once('~').unwrap_or_default().0 } else { search };
            if !is_one_value {
                filter.search_terms = words::terms(text).collect();
            }
            if is_masked_value(search) && text.len() >= SHORTEST_CUT_VALUE {
                // The cut may have split the last word.
                filter.search_terms.pop();
            }
        }
        Self { selection, ..filter }
    }

    /// Whether a dead letter that is in its queue now belongs to the selection. `source` is its name in the config.
    pub fn admits_death(&self, source: &Name, death: &Death, died_at: Time) -> bool {
        let Death { queue, job_type, cause, .. } = death;
        let group = LetterGroup {
            source: source.clone(),
            queue: queue.clone(),
            job_type: job_type.clone(),
            cause: cause.clone(),
        };
        let fields: Vec<_> = death.fields.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let text = RowText {
            job_id: death.id.as_deref(),
            error_class: cause.class.as_deref(),
            error: &death.error,
            fields: &fields,
        };
        let key = death.detail.key;
        let is_named = key.is_some()
            && self.named_rows.iter().any(|row| row.key == key && row.queue == *queue && row.source == *source);
        (self.admits_status(LetterStatus::Dead) || self.admits_status(LetterStatus::Unknown))
            && self.admits_group(&group)
            && self.admits_time(died_at)
            && self.admits_text(&text, is_named, is_named)
    }

    /// Whether a queue can hold dead letters of the selection.
    pub fn admits_queue(&self, source: &Name, queue: &Name) -> bool {
        let has_queue = |part: &IncidentPart| part.source == *source && is_all_or(&part.queue, queue);
        self.selection.source.as_ref().is_none_or(|wanted| wanted == source)
            && self.selection.queue.admits(queue)
            && self.allowed.has_queue(source, queue)
            && self.incident.as_ref().is_none_or(|incident| incident.parts.iter().any(has_queue))
    }

    pub fn admits_group(&self, group: &LetterGroup) -> bool {
        let Selection { job_type, causes, nature, .. } = &self.selection;
        let has_group = |part: &IncidentPart| {
            part.source == group.source
                && is_all_or(&part.queue, &group.queue)
                && is_all_or(&part.job_type, &group.job_type)
                && is_all_or(&part.cause, &group.cause.id)
        };
        self.admits_queue(&group.source, &group.queue)
            && job_type.admits(&group.job_type)
            && (causes.is_empty() || causes.contains(&group.cause.id))
            && nature.is_none_or(|nature| nature == group.cause.nature)
            && self.incident.as_ref().is_none_or(|incident| incident.parts.iter().any(has_group))
    }

    pub fn admits_status(&self, status: LetterStatus) -> bool {
        self.selection.status.is_empty() || self.selection.status.contains(&status)
    }

    pub fn admits_time(&self, died_at: Time) -> bool {
        self.since().is_none_or(|since| died_at >= since) && self.until().is_none_or(|until| died_at < until)
    }

    /// Whether the row passes the selection's ids, kept values and search.
    pub fn admits_row(&self, id: LetterId, text: &RowText<'_>) -> bool {
        self.admits_text(text, self.row_ids.contains(&id), self.searched_row() == Some(id))
    }

    pub fn since(&self) -> Option<Time> {
        self.selection.since.max(self.incident.as_ref().map(|incident| incident.since))
    }

    pub fn until(&self) -> Option<Time> {
        self.selection.until.into_iter().chain(self.incident.as_ref().and_then(|incident| incident.until)).min()
    }

    /// Whether the selection leaves out some groups or statuses.
    pub fn narrows_groups(&self) -> bool {
        let Selection { source, queue, job_type, causes, nature, status, .. } = &self.selection;
        let has_lists = !(queue.is_empty() && job_type.is_empty() && causes.is_empty() && status.is_empty());
        has_lists || source.is_some() || nature.is_some() || self.incident.is_some() || !self.allowed.is_all()
    }

    /// Whether the selection asks about more than a row's group and status.
    pub fn narrows_rows(&self) -> bool {
        let Selection { ids, fields, search, .. } = &self.selection;
        !ids.is_empty() || !fields.is_empty() || search.is_some() || self.since().is_some() || self.until().is_some()
    }

    /// The rows among the selection's ids.
    pub fn row_ids(&self) -> &BTreeSet<LetterId> {
        &self.row_ids
    }

    /// The ids of jobs or messages among the selection's ids.
    pub fn job_ids(&self) -> &BTreeSet<String> {
        &self.job_ids
    }

    /// The row whose id is the text of the search.
    pub fn searched_row(&self) -> Option<LetterId> {
        self.selection.search.as_ref()?.parse().ok()
    }

    pub fn search_terms(&self) -> &[u64] {
        &self.search_terms
    }

    /// The name that a source of the ledger has in the config.
    pub fn source_name(&self, in_ledger: &Name) -> Name {
        self.renamed_sources.get(in_ledger).unwrap_or(in_ledger).clone()
    }

    /// The status to show for a row of `source` that has the status `stored` in the ledger.
    pub fn shown_status(&self, source: &Name, stored: LetterStatus) -> LetterStatus {
        if stored == LetterStatus::Dead && self.unobserved_sources.contains(source) {
            LetterStatus::Unknown
        } else {
            stored
        }
    }

    /// The two flags say whether the ids and the search name this dead letter's row.
    fn admits_text(&self, text: &RowText<'_>, is_among_ids: bool, is_searched_row: bool) -> bool {
        let Selection { ids, fields, search, .. } = &self.selection;
        let has_job_id = || text.job_id.is_some_and(|id| self.job_ids.contains(comparable_value(id)));
        let has_field = |field: &str| {
            let Some((_, value)) = text.fields.iter().find(|(name, _)| *name == field) else { return false };
            fields.iter().any(|wanted| wanted.field == field && is_same_value(&wanted.value, value))
        };
        (ids.is_empty() || is_among_ids || has_job_id())
            && fields.iter().all(|wanted| has_field(&wanted.field))
            && search.as_ref().is_none_or(|search| is_searched_row || self.is_found_by(search, text))
    }

    fn is_found_by(&self, search: &str, text: &RowText<'_>) -> bool {
        let values = || text.fields.iter().map(|(_, value)| *value);
        if values().chain(text.job_id).any(|value| is_same_value(search, value)) {
            return true;
        }
        let has_term = |term: &u64| {
            let texts = [text.error].into_iter().chain(text.error_class).chain(values());
            texts.flat_map(words::terms).any(|found| found == *term)
        };
        !self.search_terms.is_empty() && self.search_terms.iter().all(has_term)
    }
}

fn is_same_value(left: &str, right: &str) -> bool {
    comparable_value(left) == comparable_value(right)
}

fn is_all_or(wanted: &Option<Name>, name: &Name) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == name)
}
