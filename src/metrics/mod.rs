//! What `GET /metrics` serves. Each scrape builds the series from the engine's memory, and calls no broker.
//!
//! `queues`, `throttles` and `recovery` have the series on those topics. This file has those on alerts, deploys and dlqd itself.

mod family;
mod labelled;
mod queues;
mod recovery;
mod throttles;

use std::collections::BTreeMap;

use prometheus::proto::MetricFamily;

use crate::engine::Engine;
use crate::model::{Rule, Severity, SourceStatus, Time};
use family::Families;

/// Builds every series. It runs on the engine's thread, so the slower `encode` is a separate step.
pub fn gather(engine: &Engine) -> Vec<MetricFamily> {
    let all_queues = labelled::queues(engine.totals(), engine.now());
    let mut out = Families::default();
    queues::add_job_types(&mut out, &all_queues);
    queues::add_causes(&mut out, &all_queues, engine.config().metrics.cause_titles);
    queues::add_contents(&mut out, &all_queues, engine.now());
    queues::add_counters(&mut out, &all_queues);
    queues::add_trust(&mut out, &all_queues);
    throttles::gather(&mut out, engine, &all_queues);
    add_alerts(&mut out, engine);
    recovery::add_incidents(&mut out, engine);
    recovery::add_policies(&mut out, engine);
    recovery::add_halted_replays(&mut out, engine);
    add_deploys(&mut out, engine);
    add_sources(&mut out, engine);
    add_health(&mut out, engine);
    out.finish()
}

/// Writes the Prometheus text format.
pub fn encode(families: &[MetricFamily]) -> prometheus::Result<String> {
    prometheus::TextEncoder::new().encode_to_string(families)
}

/// Alerts carry their source and queue. A query can then tell one alert on a redundant pair from two different alerts.
fn add_alerts(out: &mut Families, engine: &Engine) {
    let mut counts: BTreeMap<(Rule, Severity), BTreeMap<[&str; 2], f64>> = BTreeMap::new();
    for alert in engine.outbox().firing() {
        let place = [&*alert.source, alert.queue.as_deref().unwrap_or_default()];
        *counts.entry((alert.rule, alert.severity)).or_default().entry(place).or_default() += 1.0;
    }
    out.start_gauge("dlqd_alerts_firing", "Alerts that fire now, silenced ones included.");
    for &rule in <Rule as clap::ValueEnum>::value_variants() {
        for severity in Severity::ALL {
            let kind = [("rule", rule.as_str()), ("severity", severity.as_str())];
            let Some(counts_by_place) = counts.get(&(rule, severity)) else {
                out.add(&[], &kind, 0.0);
                continue;
            };
            for ([source, queue], count) in counts_by_place {
                out.add(&[("source", source), ("queue", queue)], &kind, *count);
            }
        }
    }
}

fn add_deploys(out: &mut Families, engine: &Engine) {
    out.start_counter("dlqd_deploys_total", "Deploys that were announced.");
    for service in engine.services() {
        out.add(&[("service", &service.name)], &[], service.deploys as f64);
    }
    out.start_gauge("dlqd_last_deploy_timestamp_seconds", "When each service was last deployed, and which version.");
    for latest in engine.services().filter_map(|service| service.latest.as_ref()) {
        let labels = [("service", &*latest.deploy.service), ("version", &*latest.deploy.version)];
        out.add(&labels, &[], (latest.at - Time::EPOCH).seconds());
    }
}

fn add_sources(out: &mut Families, engine: &Engine) {
    let sources = engine.sources();
    out.start_gauge("dlqd_source_up", "Whether dlqd can see the source.");
    for source in &sources {
        out.add(&[("source", &source.name)], &[], f64::from(source.sight == SourceStatus::Up));
    }

    out.start_gauge("dlqd_audit_findings", "Broker settings that lose dead letters, as of the latest audit.");
    for source in &sources {
        let mut counts: BTreeMap<[&str; 3], f64> = BTreeMap::new();
        for finding in source.findings.iter().flatten() {
            let unlabelled = engine.totals().find(&source.name, &finding.queue).is_some_and(|queue| queue.unlabelled);
            let level = if finding.advice_only { "advice" } else { "loss" };
            *counts.entry([labelled::label(&finding.queue, unlabelled), &finding.check, level]).or_default() += 1.0;
        }
        for ([queue, check, level], count) in counts {
            out.add(&[("source", &source.name), ("queue", queue)], &[("check", check), ("level", level)], count);
        }
    }
}

fn add_health(out: &mut Families, engine: &Engine) {
    let health = engine.health();
    out.start_counter("dlqd_deliveries_total", "Notifications that a receiver accepted.");
    for receiver in &health.receivers {
        out.add(&[("receiver", &receiver.name)], &[], receiver.delivered as f64);
    }
    out.start_counter(
        "dlqd_delivery_failures_total",
        "Attempts that will be retried, and notifications that were refused for good.",
    );
    for receiver in &health.receivers {
        out.add(&[("receiver", &receiver.name)], &[("kind", "retried")], receiver.retried as f64);
        out.add(&[("receiver", &receiver.name)], &[("kind", "refused")], receiver.refused as f64);
    }
    out.start_gauge("dlqd_outbox_waiting", "Notifications that have not been delivered yet.");
    for receiver in &health.receivers {
        out.add(&[("receiver", &receiver.name)], &[], receiver.waiting as f64);
    }

    out.start_gauge("dlqd_ledger_size_bytes", "Size of the ledger's pages in use.");
    if let Some(bytes) = health.ledger_bytes {
        out.add(&[], &[], bytes as f64);
    }
    out.start_gauge("dlqd_ledger_writable", "Whether the latest commit succeeded.");
    out.add(&[], &[], f64::from(health.ledger_error.is_none()));
    out.start_gauge("dlqd_config_reload_successful", "Whether the latest reload was applied.");
    out.add(&[], &[], f64::from(health.config_error.is_none()));
    out.start_gauge("dlqd_build_info", "The version of dlqd.");
    out.add(&[("version", env!("CARGO_PKG_VERSION"))], &[], 1.0);
}
