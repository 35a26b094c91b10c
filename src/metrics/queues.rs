//! The series about dead letters and the queues that hold them. A figure that is unknown has no series.

use std::collections::BTreeMap;

use super::family::Families;
use super::labelled::{LabelledJobType, LabelledQueue};
use crate::measures::{AuditProgress, OTHER_CAUSES_TITLE, QueueTotals};
use crate::model::{Inflow, Nature, Outcome, PUSH, QueueState, Time, UNKNOWN};

/// Calls `visit` with the `source`, `queue` and `job_type` labels and the totals of each job type.
fn for_each_job_type<'a>(queues: &[LabelledQueue<'a>], mut visit: impl FnMut(&[(&str, &str)], &LabelledJobType<'a>)) {
    for queue in queues {
        for (job_type, job) in &queue.job_types {
            visit(&[("source", queue.source), ("queue", queue.queue), ("job_type", job_type)], job);
        }
    }
}

/// Adds one series to the current family for each queue whose value is known.
fn add_per_queue(out: &mut Families, queues: &[LabelledQueue<'_>], value: impl Fn(&LabelledQueue<'_>) -> Option<f64>) {
    for queue in queues {
        if let Some(value) = value(queue) {
            out.add(&queue.labels(), &[], value);
        }
    }
}

pub fn add_job_types(out: &mut Families, queues: &[LabelledQueue<'_>]) {
    out.start_counter("dlqd_dead_letters_total", "Dead letters since dlqd first watched the source.");
    for_each_job_type(queues, |labels, job| {
        let count: u64 = job.causes.values().map(|cause| cause.dead_letters).sum();
        out.add(labels, &[], count as f64);
    });
    // This gives a rate of zero to a queue that has never had a dead letter.
    for queue in queues {
        if !is_counted_elsewhere(queue) && !queue.job_types.contains_key(UNKNOWN) {
            out.add(&queue.labels(), &[("job_type", UNKNOWN)], 0.0);
        }
    }

    out.start_histogram("dlqd_time_to_dlq_seconds", "Time to the dead letter queue from first failure or enqueue.");
    for_each_job_type(queues, |labels, job| {
        out.add_histogram(labels, &[("since", "first_failure")], &job.histogram(|job| &job.since_first_failure));
        out.add_histogram(labels, &[("since", "enqueue")], &job.histogram(|job| &job.since_enqueue));
    });

    out.start_counter("dlqd_replays_total", "Replays that have ended, whoever started them.");
    for_each_job_type(queues, |labels, job| {
        if job.has_failed() {
            for outcome in Outcome::ALL {
                let count: u64 = job.members.iter().map(|member| member.replays[outcome as usize]).sum();
                out.add(labels, &[("outcome", outcome.as_str())], count as f64);
            }
        }
    });
}

pub fn add_causes(out: &mut Families, queues: &[LabelledQueue<'_>], with_titles: bool) {
    out.start_counter("dlqd_errors_total", "The same dead letters as dlqd_dead_letters_total, by cause.");
    let mut causes = BTreeMap::new();
    for_each_job_type(queues, |labels, job| {
        for (id, series) in &job.causes {
            let nature = series.cause.map_or(Nature::Unknown, |cause| cause.nature);
            out.add(labels, &[("cause", id), ("nature", nature.as_str())], series.dead_letters as f64);
            causes.insert(*id, series.cause);
        }
    });

    out.start_gauge("dlqd_cause_info", "The root exception class and the failing function of each cause.");
    for (id, cause) in causes {
        let class = cause.and_then(|cause| cause.class.as_deref()).unwrap_or_default();
        let function = cause.and_then(|cause| cause.function.as_deref()).unwrap_or_default();
        let title = with_titles.then(|| ("title", cause.map_or(OTHER_CAUSES_TITLE, |cause| &cause.title)));
        out.add(&[("cause", id), ("class", class), ("function", function)], title.as_slice(), 1.0);
    }
}

/// Adds the gauges of what is in each queue now.
pub fn add_contents(out: &mut Families, queues: &[LabelledQueue<'_>], now: Time) {
    out.start_gauge("dlqd_depth", "Dead letters in the queue now.");
    add_per_queue(out, queues, depth);

    out.start_gauge("dlqd_depth_copies", "The part of dlqd_depth that another queue also holds.");
    add_per_queue(out, queues, |queue| depth(queue).map(|_| states(queue).map(|state| state.copies as f64).sum()));

    out.start_gauge("dlqd_oldest_message_age_seconds", "Age of the oldest dead letter in the queue.");
    add_per_queue(out, queues, |queue| {
        Some((now - states(queue).filter_map(|state| state.oldest_at).min()?).seconds())
    });

    out.start_gauge("dlqd_next_expiry_seconds", "Time until retention deletes an unresolved dead letter.");
    add_per_queue(out, queues, |queue| {
        Some((states(queue).filter_map(|state| state.expires_at).min()? - now).seconds())
    });

    out.start_gauge("dlqd_stream_cover_seconds", "How long dlqd could be away before it misses events.");
    add_per_queue(out, queues, |queue| states(queue).filter_map(|state| state.cover_seconds).reduce(f64::min));
}

/// Adds the counters that are kept for a whole queue.
pub fn add_counters(out: &mut Families, queues: &[LabelledQueue<'_>]) {
    out.start_counter("dlqd_repeat_dead_letters_total", "Dead letters whose cause had been seen before in the queue.");
    add_per_queue(out, queues, |queue| sum(queue, |it| (it.inflow == Inflow::Exact).then_some(it.repeats)));

    out.start_counter("dlqd_missed_events_total", "Broker events that dlqd could not read.");
    add_per_queue(out, queues, |queue| sum(queue, |it| Some(it.missed)));

    out.start_counter("dlqd_duplicate_dead_letters_total", "Repeats of a death that was already counted.");
    add_per_queue(out, queues, |queue| sum(queue, |it| Some(it.duplicates)));

    out.start_counter("dlqd_expired_dead_letters_total", "Unresolved dead letters that retention deleted.");
    add_per_queue(out, queues, |queue| sum(queue, QueueTotals::known_expired));
}

/// Adds the gauges that say how far a queue's other series can be trusted.
pub fn add_trust(out: &mut Families, queues: &[LabelledQueue<'_>]) {
    out.start_gauge("dlqd_estimated", "Present for each measure of a queue that is an estimate or a lower bound.");
    for queue in queues {
        let measures = [
            ("inflow", queue.existing().any(|member| member.inflow == Inflow::LowerBound)),
            ("depth", states(queue).any(|state| state.depth_estimated)),
            ("oldest_age", states(queue).any(|state| state.oldest_estimated)),
        ];
        for (measure, is_estimated) in measures {
            if is_estimated {
                out.add(&queue.labels(), &[("measure", measure)], 1.0);
            }
        }
    }

    out.start_gauge("dlqd_audited", "Whether the source's latest audit covered the queue.");
    add_per_queue(out, queues, |queue| {
        let can_be_audited = queue.source != PUSH && queue.existing().next().is_some();
        can_be_audited.then(|| queue.existing().all(|member| member.audit == AuditProgress::Audited).into())
    });
}

fn is_counted_elsewhere(queue: &LabelledQueue<'_>) -> bool {
    queue.members.iter().all(|member| member.inflow == Inflow::Elsewhere)
}

/// The sum of the members' depths, or `None` if one of them is unknown.
fn depth(queue: &LabelledQueue<'_>) -> Option<f64> {
    let depths = queue.existing().map(|member| member.state.as_ref()?.depth);
    let total = depths.reduce(|sum, depth| Some(sum? + depth?))??;
    Some(total as f64)
}

fn states<'a>(queue: &LabelledQueue<'a>) -> impl Iterator<Item = &'a QueueState> {
    queue.existing().filter_map(|member| member.state.as_ref())
}

/// The sum of a counter over the members that have it, or `None` if none has.
fn sum(queue: &LabelledQueue<'_>, counter: impl Fn(&QueueTotals) -> Option<u64>) -> Option<f64> {
    queue.members.iter().filter_map(|member| Some(counter(member)? as f64)).reduce(|sum, count| sum + count)
}
