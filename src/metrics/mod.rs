//! The Prometheus exposition, rebuilt from the engine's state at each scrape. No broker is called.

mod family;
mod throttles;

use std::collections::BTreeMap;

use prometheus::proto::{MetricFamily, MetricType};

use crate::engine::Engine;
use crate::measures::QueueTotals;
use crate::model::{Inflow, Outcome, Rule, Severity, SourceStatus, Time, UNKNOWN};
use family::Families;

const COUNTER: MetricType = MetricType::COUNTER;
const GAUGE: MetricType = MetricType::GAUGE;

pub fn gather(engine: &Engine) -> Vec<MetricFamily> {
    let mut queues: Vec<&QueueTotals> = engine.totals().queues(engine.now()).collect();
    queues.sort_unstable_by_key(|queue| queue.id);
    let mut out = Families::default();
    job_types(&mut out, &queues);
    causes(&mut out, &queues, engine.config().metrics.cause_titles);
    contents(&mut out, &queues, engine.now());
    throttles::gather(&mut out, engine, &queues);
    alerts(&mut out, engine);
    deploys(&mut out, engine);
    health(&mut out, engine);
    out.finish()
}

pub fn encode(families: &[MetricFamily]) -> prometheus::Result<String> {
    prometheus::TextEncoder::new().encode_to_string(families)
}

fn place(queue: &QueueTotals) -> [(&'static str, &str); 2] {
    [("source", &queue.source), ("queue", &queue.queue)]
}

/// Inflow is counted here, and not on a paired queue.
fn has_inflow(queue: &QueueTotals) -> bool {
    queue.state.as_ref().is_none_or(|state| state.inflow != Inflow::Elsewhere)
}

fn job_types(out: &mut Families, queues: &[&QueueTotals]) {
    let jobs = || queues.iter().flat_map(|queue| queue.job_types.values().map(move |job| (place(queue), job)));

    out.begin("dlqd_dead_letters_total", COUNTER, "Dead letters since dlqd first watched the source.");
    for (place, job) in jobs() {
        out.add(&place, &[("job_type", &job.job_type)], job.dead_letters() as f64);
    }
    // So that a queue which never had a dead letter has a rate of zero, and not none.
    for queue in queues.iter().filter(|queue| has_inflow(queue) && !queue.job_types.contains_key(UNKNOWN)) {
        out.add(&place(queue), &[("job_type", UNKNOWN)], 0.0);
    }

    out.begin(
        "dlqd_time_to_dlq_seconds",
        MetricType::HISTOGRAM,
        "Time to the dead letter queue from first failure or enqueue.",
    );
    for (place, job) in jobs() {
        for (since, histogram) in [("first_failure", &job.since_first_failure), ("enqueue", &job.since_enqueue)] {
            out.add_histogram(&place, &[("job_type", &job.job_type), ("since", since)], histogram);
        }
    }

    out.begin("dlqd_replays_total", COUNTER, "Replays that have ended, whoever started them.");
    for (place, job) in jobs().filter(|(_, job)| !job.causes.is_empty() || job.replays != [0; 3]) {
        for (outcome, count) in Outcome::ALL.into_iter().zip(job.replays) {
            out.add(&place, &[("job_type", &job.job_type), ("outcome", outcome.as_str())], count as f64);
        }
    }
}

fn causes(out: &mut Families, queues: &[&QueueTotals], with_titles: bool) {
    out.begin("dlqd_errors_total", COUNTER, "The same dead letters as dlqd_dead_letters_total, by cause.");
    let mut causes = foldhash::HashMap::default();
    for (queue, job, series) in queues.iter().flat_map(|queue| queue.series()) {
        let cause = &series.cause;
        let labels = [("job_type", &*job.job_type), ("cause", &cause.id), ("nature", cause.nature.as_str())];
        out.add(&place(queue), &labels, series.dead_letters as f64);
        causes.entry(&cause.id).or_insert(cause);
    }

    out.begin("dlqd_cause_info", GAUGE, "The root exception class and the failing function of each cause.");
    for cause in causes.into_values() {
        let class = cause.class.as_deref().unwrap_or_default();
        let function = cause.function.as_deref().unwrap_or_default();
        let title = with_titles.then_some(("title", &*cause.title));
        out.add(&[("cause", &cause.id), ("class", class), ("function", function)], title.as_slice(), 1.0);
    }
}

fn contents(out: &mut Families, queues: &[&QueueTotals], now: Time) {
    let mut each = |name, kind, help, value: &dyn Fn(&QueueTotals) -> Option<f64>| {
        out.begin(name, kind, help);
        for queue in queues {
            value(queue).inspect(|value| out.add(&place(queue), &[], *value));
        }
    };
    each("dlqd_depth", GAUGE, "Dead letters in the queue now.", &|queue| Some(queue.state.as_ref()?.depth? as f64));
    each("dlqd_oldest_message_age_seconds", GAUGE, "Age of the oldest dead letter in the queue.", &|queue| {
        Some((now - queue.state.as_ref()?.oldest_at?).seconds())
    });
    each("dlqd_next_expiry_seconds", GAUGE, "Time until retention deletes an unresolved dead letter.", &|queue| {
        Some((queue.state.as_ref()?.expires_at? - now).seconds())
    });
    each("dlqd_stream_cover_seconds", GAUGE, "How long dlqd could be away before it misses events.", &|queue| {
        queue.state.as_ref()?.cover_seconds
    });
    each(
        "dlqd_repeat_dead_letters_total",
        COUNTER,
        "Dead letters whose cause had been seen before in the queue.",
        &|queue| queue.state.as_ref().is_none_or(|state| state.inflow == Inflow::Exact).then_some(queue.repeats as f64),
    );
    each("dlqd_missed_events_total", COUNTER, "Broker events that dlqd could not read.", &|queue| {
        Some(queue.missed as f64)
    });
    each("dlqd_duplicate_dead_letters_total", COUNTER, "Repeats of a death that was already counted.", &|queue| {
        Some(queue.duplicates as f64)
    });
    each("dlqd_expired_dead_letters_total", COUNTER, "Unresolved dead letters that retention deleted.", &|queue| {
        (queue.expired > 0 || queue.state.as_ref()?.expires_at.is_some()).then_some(queue.expired as f64)
    });

    out.begin("dlqd_estimated", GAUGE, "Present for each measure of a queue that is an estimate or a lower bound.");
    for (queue, state) in queues.iter().filter_map(|queue| Some((queue, queue.state.as_ref()?))) {
        let measures = [
            ("inflow", state.inflow == Inflow::LowerBound),
            ("depth", state.depth_estimated),
            ("oldest_age", state.oldest_estimated),
        ];
        for (measure, _) in measures.into_iter().filter(|(_, estimated)| *estimated) {
            out.add(&place(queue), &[("measure", measure)], 1.0);
        }
    }
}

/// An alert names its place, so that a query can tell a redundant pair's one alert from two instances' two.
fn alerts(out: &mut Families, engine: &Engine) {
    let mut firing: BTreeMap<(Rule, Severity), BTreeMap<[&str; 2], f64>> = BTreeMap::new();
    for alert in engine.outbox().firing() {
        let place = [&*alert.source, alert.queue.as_deref().unwrap_or_default()];
        *firing.entry((alert.rule, alert.severity)).or_default().entry(place).or_default() += 1.0;
    }
    out.begin("dlqd_alerts_firing", GAUGE, "Alerts that fire now, silenced ones included.");
    for &rule in <Rule as clap::ValueEnum>::value_variants() {
        for severity in Severity::ALL {
            let kind = [("rule", rule.as_str()), ("severity", severity.as_str())];
            let Some(places) = firing.get(&(rule, severity)) else {
                out.add(&[], &kind, 0.0);
                continue;
            };
            for ([source, queue], count) in places {
                out.add(&[("source", source), ("queue", queue)], &kind, *count);
            }
        }
    }
}

fn deploys(out: &mut Families, engine: &Engine) {
    out.begin("dlqd_deploys_total", COUNTER, "Deploys that were announced.");
    engine.services().for_each(|service| out.add(&[("service", &service.name)], &[], service.deploys as f64));
    out.begin("dlqd_last_deploy_timestamp_seconds", GAUGE, "When each service was last deployed, and which version.");
    for latest in engine.services().filter_map(|service| service.latest.as_ref()) {
        out.add(
            &[("service", &latest.deploy.service), ("version", &latest.deploy.version)],
            &[],
            (latest.at - Time::EPOCH).seconds(),
        );
    }
}

fn health(out: &mut Families, engine: &Engine) {
    let sources = engine.sources();
    let health = engine.health();
    out.begin("dlqd_source_up", GAUGE, "Whether dlqd can see the source.");
    sources
        .iter()
        .for_each(|source| out.add(&[("source", &source.name)], &[], f64::from(source.sight == SourceStatus::Up)));

    out.begin("dlqd_audit_findings", GAUGE, "Broker settings that lose dead letters, as of the latest audit.");
    for source in &sources {
        let mut counts: BTreeMap<_, f64> = BTreeMap::new();
        for finding in source.findings.iter().flatten() {
            let level = if finding.advice_only { "advice" } else { "loss" };
            *counts.entry((&finding.queue, &finding.check, level)).or_default() += 1.0;
        }
        for ((queue, check, level), count) in counts {
            out.add(&[("source", &source.name), ("queue", queue)], &[("check", check), ("level", level)], count);
        }
    }

    out.begin("dlqd_deliveries_total", COUNTER, "Notices that a receiver accepted.");
    health
        .receivers
        .iter()
        .for_each(|receiver| out.add(&[("receiver", &receiver.name)], &[], receiver.delivered as f64));
    out.begin(
        "dlqd_delivery_failures_total",
        COUNTER,
        "Attempts that will be retried, and notices that were refused for good.",
    );
    for receiver in &health.receivers {
        for (kind, count) in [("retried", receiver.retried), ("refused", receiver.refused)] {
            out.add(&[("receiver", &receiver.name), ("kind", kind)], &[], count as f64);
        }
    }
    out.begin("dlqd_outbox_waiting", GAUGE, "Notices that have yet to be delivered.");
    health.receivers.iter().for_each(|receiver| out.add(&[("receiver", &receiver.name)], &[], receiver.waiting as f64));

    let own = [
        ("dlqd_ledger_size_bytes", "Size of the ledger's pages in use.", health.ledger_bytes.map(|bytes| bytes as f64)),
        (
            "dlqd_ledger_writable",
            "Whether the latest commit succeeded.",
            Some(f64::from(health.ledger_error.is_none())),
        ),
        (
            "dlqd_config_reload_successful",
            "Whether the latest reload was applied.",
            Some(f64::from(health.config_error.is_none())),
        ),
    ];
    for (name, help, value) in own {
        out.begin(name, GAUGE, help);
        value.inspect(|value| out.add(&[], &[], *value));
    }
    out.begin("dlqd_build_info", GAUGE, "The version of dlqd.");
    out.add(&[("version", env!("CARGO_PKG_VERSION"))], &[], 1.0);
}
