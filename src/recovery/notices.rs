//! Decides what receivers are told about a recovery, and puts it into words.
//!
//! A recovery speaks twice at most: when its first replay halts, and when it has a result. It waits until none of its
//! queues is replaying, so that one message covers all of them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use super::incident_recovery::Recovery;
use super::queue::{QueueRecovery, QueueRecoveryState};
use crate::alerts::{Notice, NoticePaging, NoticeSection};
use crate::incidents::IncidentPlace;
use crate::model::spelling::{count, counted};
use crate::model::{Name, Severity, Time};
use crate::replay::{RunView, Runs};

/// The most errors that a message names for what replays died of. The page of each replay has them all.
const MAX_ERRORS: usize = 5;

/// Something that a recovery has to report. The engine adds the link to the incident's page.
pub struct RecoveryNews {
    pub incident: Name,
    /// A sentence for the incident's timeline and the log.
    pub text: String,
    /// The message for receivers, if they should hear of it.
    pub notice: Option<Notice>,
    /// The places by which the receivers are chosen.
    pub places: Vec<IncidentPlace>,
    /// The severity by which they are chosen. It is at least the incident's, so that all who heard of that are told.
    pub severity: Severity,
    /// Set when the recovery has ended.
    pub(super) result: Option<RecoveryResult>,
}

/// How a recovery ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryResult {
    /// Every dead letter that was still in a queue has succeeded.
    Succeeded,
    /// All were sent and none is known to have failed, but some outcomes are unknown.
    Unconfirmed,
    /// All were sent, but a few died of other causes than the incident's.
    PartlyFailed,
    /// In at least one queue, the policy can do no more.
    GaveUp,
    /// A person took over in at least one queue.
    TakenOver,
}

/// One queue in the `data` of a webhook's call.
#[derive(Serialize)]
struct QueueReport<'a> {
    source: &'a Name,
    queue: &'a Name,
    state: QueueRecoveryState,
    succeeded: u64,
    unknown: u64,
    left: Option<u64>,
    failed_attempts: u32,
    problem: Option<&'a str>,
    replay: Option<&'a str>,
}

impl RecoveryResult {
    pub const ALL: [Self; 5] = [Self::Succeeded, Self::Unconfirmed, Self::PartlyFailed, Self::GaveUp, Self::TakenOver];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Unconfirmed => "unconfirmed",
            Self::PartlyFailed => "partly_failed",
            Self::GaveUp => "gave_up",
            Self::TakenOver => "taken_over",
        }
    }

    fn of(recovery: &Recovery) -> Self {
        if recovery.count_queues(QueueRecoveryState::GaveUp) > 0 {
            Self::GaveUp
        } else if recovery.count_queues(QueueRecoveryState::TakenOver) > 0 {
            Self::TakenOver
        } else if recovery.queues.iter().any(|queue| queue.died_of_other_causes() > 0) {
            Self::PartlyFailed
        } else if recovery.queues.iter().any(|queue| queue.unknown() > 0) {
            Self::Unconfirmed
        } else {
            Self::Succeeded
        }
    }
}

/// The next thing that a recovery has to report, if any. It notes in the recovery that this was reported.
pub(super) fn next_report(recovery: &mut Recovery, runs: &Runs, now: Time) -> Option<RecoveryNews> {
    if recovery.queues.is_empty() {
        return None;
    }
    if !recovery.reported.start {
        recovery.reported.start = true;
        let text = format!("The policy {} will replay its dead letters once live jobs succeed again.", recovery.policy);
        return Some(news(recovery, text));
    }
    if recovery.has_ended() {
        let last_end = recovery.queues.iter().map(|queue| queue.attempt_ended_at).max();
        return if recovery.reported.result_at < last_end { report_result(recovery, runs, now) } else { None };
    }
    let has_halted = recovery.queues.iter().any(|queue| queue.problem.is_some() && queue.failed_attempts > 0);
    if has_halted && !recovery.reported.halt && recovery.count_queues(QueueRecoveryState::Replaying) == 0 {
        recovery.reported.halt = true;
        return Some(report_halt(recovery, runs, now));
    }
    None
}

/// Ends the pager's alert of a recovery that dlqd stops following.
pub(super) fn on_forgotten(recovery: &Recovery, now: Time) -> Option<RecoveryNews> {
    if !recovery.reported.is_paging {
        return None;
    }
    let title = format!("The policy {} no longer follows this incident. Its dead letters may remain", recovery.policy);
    let notice = Notice { paging: NoticePaging::Closes, ..notice(recovery, "recovery.expired", &title, now) };
    Some(RecoveryNews { notice: Some(notice), ..news(recovery, format!("{title}.")) })
}

/// A section that lists the errors of which these runs' replays died, the most frequent first.
pub(super) fn died_of_section<'a>(runs: impl IntoIterator<Item = &'a RunView>) -> Option<NoticeSection> {
    let mut counts: BTreeMap<&str, u64> = BTreeMap::new();
    for cause in runs.into_iter().flat_map(|run| run.progress.died_of.values()) {
        *counts.entry(&cause.title).or_default() += cause.count;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, times)| std::cmp::Reverse(*times));
    let lines: Vec<_> = counts.iter().take(MAX_ERRORS).map(|(title, times)| format!("{times} × {title}")).collect();
    (!lines.is_empty()).then(|| NoticeSection { heading: "The replays died of".into(), lines })
}

fn report_halt(recovery: &Recovery, runs: &Runs, now: Time) -> RecoveryNews {
    let waiting = recovery.queues.iter().filter(|queue| queue.state == QueueRecoveryState::Waiting);
    let next_attempt = waiting.map(|queue| queue.not_before).min().unwrap_or(now);
    let title = format!(
        "The policy {} has halted, and tries again in {} or later",
        recovery.policy,
        (next_attempt - now).rounded()
    );
    let mut notice = notice(recovery, "recovery.halted", &title, now);
    notice.severity = Severity::Warning;
    notice.sections = sections(recovery, runs);
    RecoveryNews { notice: Some(notice), ..news(recovery, format!("{title}.")) }
}

fn report_result(recovery: &mut Recovery, runs: &Runs, now: Time) -> Option<RecoveryNews> {
    recovery.reported.result_at = Some(now);
    let result = RecoveryResult::of(recovery);
    let was_paging = std::mem::replace(&mut recovery.reported.is_paging, result == RecoveryResult::GaveUp);
    let policy = &recovery.policy;
    let sum = |figure: fn(&QueueRecovery) -> u64| recovery.queues.iter().map(figure).sum::<u64>();
    let succeeded = sum(QueueRecovery::succeeded);
    let unknown = sum(QueueRecovery::unknown);
    let died = sum(QueueRecovery::died_of_other_causes);
    let letters = counted(succeeded + unknown + died, "dead letter");
    let title = match result {
        // Someone else has dealt with them all, so there is nothing to tell.
        RecoveryResult::Succeeded if succeeded == 0 && !was_paging && !recovery.reported.halt => {
            return Some(news(recovery, format!("The policy {policy} found nothing left to replay.")));
        }
        RecoveryResult::Succeeded => format!("Recovered: the policy {policy} replayed {letters} with success"),
        RecoveryResult::Unconfirmed => {
            format!("The policy {policy} replayed {letters}. The outcome of {} is unknown", count(unknown))
        }
        RecoveryResult::PartlyFailed => {
            format!("The policy {policy} replayed {letters}, and {} died of other causes", count(died))
        }
        RecoveryResult::GaveUp => format!("The policy {policy} has halted and needs a person: {}", left(recovery)),
        RecoveryResult::TakenOver => format!("The policy {policy} has stopped, because a person took over"),
    };
    let mut notice = notice(recovery, "recovery.finished", &title, now);
    notice.data["result"] = result.as_str().into();
    notice.sections = sections(recovery, runs);
    if result == RecoveryResult::GaveUp {
        notice.severity = Severity::Warning;
        notice.paging = NoticePaging::Opens;
    } else if was_paging {
        notice.paging = NoticePaging::Closes;
    }
    Some(RecoveryNews { notice: Some(notice), result: Some(result), ..news(recovery, format!("{title}.")) })
}

/// A phrase for how many dead letters the policy has left, such as "12 dead letters left in 2 queues".
fn left(recovery: &Recovery) -> String {
    let stuck: Vec<_> = recovery.queues.iter().filter(|queue| queue.state == QueueRecoveryState::GaveUp).collect();
    let letters = match stuck.iter().map(|queue| queue.left()).sum::<Option<u64>>() {
        Some(left) => counted(left, "dead letter"),
        None => "dead letters".into(),
    };
    format!("{letters} left in {}", counted(stuck.len() as u64, "queue"))
}

fn sections(recovery: &Recovery, runs: &Runs) -> Vec<NoticeSection> {
    let mut queues: Vec<_> = recovery.queues.iter().collect();
    queues.sort_by_key(|queue| queue.problem.is_none());
    let mut incident = vec![recovery.incident_title.clone()];
    if !recovery.covers_whole_incident {
        incident.push("It also has dead letters that this policy does not cover. Its page says if they remain.".into());
    }
    let mut sections = vec![
        NoticeSection { heading: "Incident".into(), lines: incident },
        NoticeSection { heading: "Queues".into(), lines: queues.iter().map(|queue| queue_line(queue)).collect() },
    ];
    sections.extend(died_of_section(queues.iter().filter_map(|queue| queue.latest_run(runs))));
    sections
}

fn queue_line(queue: &QueueRecovery) -> String {
    let mut figures = vec![format!("{} succeeded", count(queue.succeeded()))];
    if queue.unknown() > 0 {
        figures.push(format!("{} with an unknown outcome", count(queue.unknown())));
    }
    match queue.left() {
        Some(0) => {}
        Some(left) => figures.push(format!("{} left", count(left))),
        None => figures.push("an unknown number left".into()),
    }
    let replay = queue.run.as_ref().map(|run| format!("Replay {run}")).unwrap_or("No replay".into());
    let problem = queue.problem.as_ref().map(|problem| format!(" {replay}: {problem}.")).unwrap_or_default();
    format!("{}: {}.{problem}", queue.queue, figures.join(", "))
}

fn news(recovery: &Recovery, text: String) -> RecoveryNews {
    let places = recovery.places().cloned().collect();
    let severity = recovery.incident_severity.max(Severity::Warning);
    RecoveryNews { incident: recovery.incident.clone(), text, notice: None, places, severity, result: None }
}

fn notice(recovery: &Recovery, kind: &str, title: &str, now: Time) -> Notice {
    let queues: Vec<_> = recovery.queues.iter().map(QueueReport::new).collect();
    let data = json!({
        "policy": recovery.policy,
        "succeeded": queues.iter().map(|queue| queue.succeeded).sum::<u64>(),
        "left": queues.iter().map(|queue| queue.left).sum::<Option<u64>>(),
        "queues": queues,
    });
    Notice {
        kind: kind.into(),
        subject: format!("recovery/{}/{}", recovery.incident, recovery.policy),
        at: now,
        severity: Severity::Info,
        title: title.into(),
        sections: Vec::new(),
        link: None,
        incident: Some(recovery.incident.clone()),
        data,
        paging: NoticePaging::None,
    }
}

impl<'a> QueueReport<'a> {
    fn new(queue: &'a QueueRecovery) -> Self {
        Self {
            source: &queue.source,
            queue: &queue.queue,
            state: queue.state,
            succeeded: queue.succeeded(),
            unknown: queue.unknown(),
            left: queue.left(),
            failed_attempts: queue.failed_attempts,
            problem: queue.problem.as_deref(),
            replay: queue.run.as_deref(),
        }
    }
}
