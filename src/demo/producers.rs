//! The simulated shop's producers. Like the Node client, they obey throttles and report the jobs that they defer.

use std::time::Duration;

use super::shop::JOB_TYPES;
use super::source::SimulatedBroker;
use crate::engine::{EngineHandle, Stopped};
use crate::model::Name;
use crate::throttle::{DeferredJobs, HeldJobs, ProducerReport, ThrottleReport};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until the daemon stops.
pub async fn obey_throttles(engine: &EngineHandle, broker: &SimulatedBroker) -> Result<(), Stopped> {
    let producer = Name::from("shop");
    let mut revision = engine.throttle_revision.clone();
    loop {
        let id = producer.clone();
        let leases = engine
            .call(|engine| {
                engine.on_lease_poll(Some(id));
                engine.leases_for_producers(|_| true)
            })
            .await?;
        let mut report = ProducerReport { producer: producer.clone(), throttles: Vec::new(), deferred: Vec::new() };
        for (index, job) in JOB_TYPES.iter().enumerate() {
            let matching = leases.iter().filter(|lease| {
                lease.queue == job.queue && lease.job_type.as_ref().is_none_or(|name| *name == job.name)
            });
            let strictest = matching.min_by(|a, b| a.admit.total_cmp(&b.admit));
            let mut simulation = broker.simulation();
            simulation.admit[index] = strictest.map_or(1.0, |lease| lease.admit);
            let deferrals = &mut simulation.deferrals[index];
            if let Some(lease) = strictest {
                let jobs = HeldJobs { deferred: std::mem::take(&mut deferrals.unreported), ..HeldJobs::default() };
                report.throttles.push(ThrottleReport { scope: lease.scope(), jobs });
            }
            let job_type = Some(job.name.into());
            report.deferred.push(DeferredJobs {
                queue: job.queue.into(),
                job_type,
                version: None,
                jobs: deferrals.waiting,
            });
        }
        engine.call(move |engine| engine.record_producer_report(report, |_| true)).await?;
        if let Ok(Err(_)) = tokio::time::timeout(REPORT_INTERVAL, revision.changed()).await {
            return Ok(());
        }
    }
}
