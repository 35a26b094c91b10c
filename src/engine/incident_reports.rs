//! Lists incidents and puts together the report of one. The ledger is read on another thread than the engine's.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{DeployView, Engine, EngineHandle, LettersError, Stopped};
use crate::alerts::Remaining;
use crate::incidents::{
    EntryKind, Impact, ImpactGroup, Incident, IncidentDeploy, IncidentReport, IncidentSummary, TimelineEntry,
};
use crate::ledger::{History, LedgerError, Reader};
use crate::letters::{BreakdownRequest, StatusCounts};
use crate::model::spelling::percent;
use crate::model::{Name, QueuePatterns, Span, Time};
use crate::throttle::{Change, Transition};

/// The most history rows of one kind that a report reads. More make the page of a long incident slow.
const MAX_ROWS: u32 = 2000;
/// The most values of each kept field in a report. They are stored with it.
const MAX_VALUES: usize = 5;
/// The most dead letters whose fields are counted. An open page counts them every few seconds.
const MAX_LETTERS: u64 = 100_000;
/// A deploy this long before an incident is shown with it. A longer time shows more that have nothing to do with it.
const RECENT_DEPLOY: Span = Span::from_hours(1);
/// How long after an incident its throttles may still be lifted.
const THROTTLE_AFTERMATH: Span = Span::from_hours(1);

/// What the ledger's history has about an incident.
struct IncidentHistory {
    deploys: Vec<IncidentDeploy>,
    timeline: Vec<TimelineEntry>,
}

impl EngineHandle {
    /// Up to `limit` incidents, as far as `select` lets them through. The open ones come first, the most severe first.
    /// The others follow, the latest first.
    pub async fn incident_list(
        &self,
        limit: u32,
        select: impl Fn(Incident) -> Option<Incident> + Clone + Send + 'static,
    ) -> Result<Vec<IncidentSummary>, LettersError> {
        let recent: Vec<Incident> = self.call(|engine| engine.incidents.iter().cloned().collect()).await?;
        let mut list: Vec<_> = recent.into_iter().filter_map(&select).map(|it| IncidentSummary::from(&it)).collect();
        let read = move |ledger: &Reader| ledger.history_where(History::Incident, None, Time::ALL, limit, select);
        let older = self.read(read).await?;
        // One may have moved to the history between the two reads.
        let known: BTreeSet<Name> = list.iter().map(|incident| incident.id.clone()).collect();
        list.extend(older.iter().filter(|incident| !known.contains(&incident.id)).map(IncidentSummary::from));
        list.sort_by_key(|it| Reverse((it.resolved_at.unwrap_or(Time::MAX), it.severity, it.opened_at)));
        list.truncate(limit as usize);
        Ok(list)
    }

    /// The report of an incident. It counts the dead letters in `queues`.
    pub async fn incident_report(
        &self,
        incident: Incident,
        queues: &QueuePatterns,
    ) -> Result<IncidentReport, LettersError> {
        let id = incident.id.clone();
        let (link, at) = self.call(move |engine| (engine.incident_link(&id), engine.now)).await?;
        let mut impact = self.count_impact(&incident, queues, at).await?;
        let mut impact_is_current = true;
        if let Some(at_end) = &incident.impact_at_end
            && at_end.statuses.total() > impact.statuses.total()
        {
            impact = at_end.clone();
            impact_is_current = false;
        }
        let subject = incident.clone();
        let IncidentHistory { deploys, timeline } = self.read(move |ledger| read_history(ledger, &subject, at)).await?;
        let status = incident.status();
        Ok(IncidentReport { incident, status, link, at, impact, impact_is_current, deploys, timeline })
    }

    /// What is left of an incident. It is `None` for one that is not about dead letters.
    pub async fn remaining_of(&self, id: &Name) -> Result<Option<Remaining>, Stopped> {
        let id = id.clone();
        let (found, link) = self.call(move |engine| (engine.incident(&id), engine.incident_link(&id))).await?;
        let Some(incident) = found.ok().flatten().filter(|incident| !incident.places.is_empty()) else {
            return Ok(None);
        };
        // A ledger that cannot be read must not hold up a notification.
        let dead_letters = self.count_letters_of(&incident).await.ok().filter(|counts| counts.total() > 0);
        Ok(Some(Remaining {
            dead_letters,
            plan_link: format!("{link}#remaining"),
            incident_is_open: incident.is_open(),
        }))
    }

    /// Counts the dead letters of one resolved incident that lacks its final counts, and stores them with it.
    /// Returns false if there is no such incident.
    pub async fn keep_next_impact(&self) -> Result<bool, LettersError> {
        let find = |engine: &mut Engine| {
            let uncounted = engine.incidents.iter().find(|it| !it.is_open() && it.impact_at_end.is_none());
            (uncounted.cloned(), engine.now)
        };
        let (Some(incident), now) = self.call(find).await? else { return Ok(false) };
        let impact = self.count_impact(&incident, &QueuePatterns::all(), now).await?;
        self.call(move |engine| engine.incidents.keep_impact(&incident.id, impact)).await?;
        Ok(true)
    }

    async fn count_letters_of(&self, incident: &Incident) -> Result<StatusCounts, LettersError> {
        let filter = self.letter_filter(&incident.selection(), &QueuePatterns::all()).await?;
        Ok(self.read(move |ledger| ledger.count_letters(&filter)).await?)
    }

    async fn count_impact(
        &self,
        incident: &Incident,
        queues: &QueuePatterns,
        now: Time,
    ) -> Result<Impact, LettersError> {
        let filter = self.letter_filter(&incident.selection(), queues).await?;
        let request = BreakdownRequest { fields: Vec::new(), top: MAX_VALUES, max_letters: MAX_LETTERS };
        let affected = self.breakdown(filter.clone(), request).await?;
        let counted = self.read(move |ledger| ledger.count_letters_by_group(&filter)).await?;
        let groups = counted.into_iter().map(|(group, statuses)| ImpactGroup {
            source: group.source,
            queue: group.queue,
            job_type: group.job_type,
            cause: group.cause.id.clone(),
            cause_title: group.cause.title.clone(),
            statuses,
        });
        Ok(Impact::new(groups.collect(), affected, now))
    }
}

fn read_history(ledger: &Reader, incident: &Incident, now: Time) -> Result<IncidentHistory, LedgerError> {
    let end = incident.resolved_at.unwrap_or(now);
    let deploys = related_deploys(incident, ledger.history_until(History::Deploy, end, MAX_ROWS)?);
    let throttle_changes = ledger.history_until(History::Throttle, end + THROTTLE_AFTERMATH, MAX_ROWS)?;
    let stored: Vec<TimelineEntry> =
        ledger.history(History::TimelineEntry, Some(&incident.id), Time::EPOCH, MAX_ROWS)?;

    let is_shown = |deploy: &&IncidentDeploy| deploy.blamed || incident.began_at - deploy.at <= RECENT_DEPLOY;
    let mut timeline: Vec<_> = deploys.iter().rev().filter(is_shown).map(|it| deploy_entry(incident, it)).collect();
    timeline.push(TimelineEntry::new(EntryKind::Incident, "The problem began.").at(incident.began_at));
    timeline.extend(stored.into_iter().rev());
    timeline.extend(throttle_entries(incident, end, throttle_changes));
    if let Some(at) = incident.resolved_at {
        timeline.push(TimelineEntry::new(EntryKind::Incident, "The incident resolved.").at(at));
    }
    timeline.sort_by_key(|entry| entry.at);
    Ok(IncidentHistory { deploys, timeline })
}

/// Picks the deploys for `IncidentReport::deploys` from `all`, which are sorted newest first.
fn related_deploys(incident: &Incident, all: Vec<DeployView>) -> Vec<IncidentDeploy> {
    let mut related: Vec<IncidentDeploy> = Vec::new();
    for view in all {
        let blamed = incident.alerts.iter().any(|alert| view.is_blamed_by(alert));
        let affects = incident.places.iter().any(|place| view.affects(&place.queue, place.origin.as_deref()));
        let has_earlier = related.last().is_some_and(|last| last.at <= incident.began_at);
        let is_wanted = affects && (incident.began_at - view.at <= RECENT_DEPLOY || !has_earlier);
        // An earlier deploy of the same version is not the one that is blamed.
        let is_first_blamed = blamed && !related.iter().any(|it| it.blamed && it.deploy.service == view.deploy.service);
        if is_wanted || is_first_blamed {
            related.push(IncidentDeploy { at: view.at, deploy: view.deploy, blamed: is_first_blamed });
        }
    }
    related
}

fn deploy_entry(incident: &Incident, IncidentDeploy { at, deploy, blamed }: &IncidentDeploy) -> TimelineEntry {
    let verdict = if *blamed {
        " It is blamed."
    } else if *at <= incident.began_at {
        " It is not blamed."
    } else {
        ""
    };
    TimelineEntry::new(EntryKind::Deploy, format!("{} {} was deployed.{verdict}", deploy.service, deploy.version))
        .at(*at)
}

/// The changes of the throttles on an incident's jobs. `changes` are sorted newest first.
fn throttle_entries(incident: &Incident, end: Time, changes: Vec<Change>) -> Vec<TimelineEntry> {
    let mut in_force = BTreeSet::new();
    let mut entries = Vec::new();
    for Change { at, transition, report_only, lease, .. } in changes.into_iter().rev() {
        // After the end, only the lifting of its own throttles belongs to it.
        if at < incident.began_at || !incident.is_slowed_by(&lease) || (at > end && !in_force.contains(&lease.scope()))
        {
            continue;
        }
        let jobs = format!("{} in {}", lease.job_type.as_deref().unwrap_or("every job type"), lease.queue);
        let text = if transition == Transition::Released {
            in_force.remove(&lease.scope());
            format!("The throttle on {jobs} was lifted.")
        } else {
            in_force.insert(lease.scope());
            format!("Producers of {jobs} were throttled to {}.", percent(lease.admit))
        };
        let mode = if report_only { " This was only reported." } else { "" };
        entries.push(TimelineEntry::new(EntryKind::Throttle, format!("{text}{mode}")).at(at));
    }
    entries
}
