//! The two cards of figures on a queue's page: the table of its job types, and its measures, such as depth.

use maud::{Markup, html};

use super::link::Link;
use super::{format, layout};
use crate::measures::{Quantiles, QueueView, Replays, TimeToDlq};
use crate::model::spelling::precise_seconds;
use crate::model::{Name, Time};

/// The table of a queue's job types. It is empty if the queue has none.
pub fn job_types_card(queue: &QueueView, max_rows: usize, here: &Link) -> Markup {
    if queue.job_types.is_empty() {
        return html! {};
    }
    let content = html! {
        table {
            thead { tr {
                th { "Job type" } th.number { "Last hour" } th.number { "All time" }
                th.number.wide title="The median, from the first failure" { "Time to DLQ" } th.number.wide { "Replays OK" }
            } }
            tbody { @for job in queue.job_types.iter().take(max_rows) { tr data-key=(job.job_type) {
                td { a.name.covers href=(here.set("job_type", Some(&job.job_type))) { (job.job_type) } }
                td.number { (format::inflow(job.last_hour, queue.inflow, job.last_hour_complete)) }
                td.number { (format::inflow(job.dead_letters + job.backlog, queue.inflow, queue.observed)) }
                td.number.wide { (median(job.time_to_dlq.since_first_failure.as_ref())) }
                td.number.wide { (format::success_rate(&job.replays)) }
            } } }
        }
        (layout::show_all_link(queue.job_types.len(), max_rows, "job type", here))
    };
    layout::card("job-types", "Job types", "", content)
}

/// The measures of a whole queue or, with a `job_type`, of that job type. Depth and age are always the queue's.
pub fn measures_card(queue: &QueueView, job_type: Option<&Name>, now: Time) -> Markup {
    let depth_note = if job_type.is_some() { "in the whole queue" } else { "now" };
    html! { dl #measures .card.figures.paired {
        (format::figure("Depth", format::depth(queue), depth_note))
        (format::figure("Oldest", format::oldest(queue), depth_note))
        @if let Some(job_type) = job_type {
            @if let Some(job) = queue.job_types.iter().find(|job| job.job_type == *job_type) {
                (inflow_figure(queue, job.last_hour, job.dead_letters))
                (replay_figure(&job.replays))
                (time_to_dlq_figures(&job.time_to_dlq))
            }
        } @else {
            (inflow_figure(queue, queue.last_hour, queue.dead_letters))
            (replay_figure(&queue.replays))
            (time_to_dlq_figures(&queue.time_to_dlq))
            (repeat_causes_figure(queue))
            (expired_figure(queue, now))
        }
    } }
}

fn inflow_figure(queue: &QueueView, last_hour: u64, while_watched: u64) -> Markup {
    let note = html! { (format::inflow(while_watched, queue.inflow, queue.observed)) " since first watched" };
    format::figure("Last hour", format::inflow(last_hour, queue.inflow, queue.last_hour_complete), note)
}

fn replay_figure(replays: &Replays) -> Markup {
    let with_outcome = replays.succeeded + replays.failed;
    let note = html! {
        @if with_outcome > 0 { (format::count(replays.succeeded)) " of " (format::count(with_outcome)) }
        @if replays.unknown > 0 { " (" (format::count(replays.unknown)) " unknown)" }
    };
    format::figure("Replay success", format::success_rate(replays), note)
}

fn time_to_dlq_figures(time: &TimeToDlq) -> Markup {
    let figure = |label: &str, quantiles: Option<&Quantiles>| {
        let note = html! { @if let Some(quantiles) = quantiles {
            "median · p95 " (format::estimate(precise_seconds(quantiles.p95_seconds), quantiles.estimated))
        } };
        format::figure(label, median(quantiles), note)
    };
    html! {
        (figure("First failure to DLQ", time.since_first_failure.as_ref()))
        (figure("Enqueue to DLQ", time.since_enqueue.as_ref()))
    }
}

fn median(quantiles: Option<&Quantiles>) -> Markup {
    match quantiles {
        Some(quantiles) => format::estimate(precise_seconds(quantiles.p50_seconds), quantiles.estimated),
        None => format::unknown("No dead letter here has carried that time"),
    }
}

/// The share of dead letters whose cause had been seen before in this queue.
fn repeat_causes_figure(queue: &QueueView) -> Markup {
    let share = match queue.repeat_cause_ratio {
        Some(ratio) => html! { (format::percent(ratio)) },
        None => format::unknown("No dead letter with a known cause has arrived"),
    };
    format::figure("Repeat causes", share, "of inflow")
}

/// How many dead letters the broker's retention deleted, and when it deletes the next.
fn expired_figure(queue: &QueueView, now: Time) -> Markup {
    let expired = match queue.expired {
        Some(expired) => format::observed_count(expired, queue.observed),
        None => format::unknown("dlqd cannot tell what retention deletes from this queue"),
    };
    let note = match queue.expires_at {
        Some(at) => format!("next in {}", format::age(at - now)),
        None => "lost to retention".into(),
    };
    format::figure("Expired", expired, note)
}
