//! Keeps the latest deploy of each service, and recognises a deploy that is announced twice.

use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use super::Engine;
use crate::ledger::{History, Record};
use crate::model::{Alert, Death, Deploy, Name, Span, Time};

/// Two notices of the same version within this time are one deploy. It must cover a slow rollout that each replica
/// announces, while a later redeploy of that version should count again.
const SAME_DEPLOY_WINDOW: Span = Span::from_hours(1);
/// The most services that have metrics. Deploys of further services still reach the history and the detector.
const MAX_SERVICES: usize = 1000;

/// The deploys of one service. The ledger stores it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceDeploys {
    pub name: Name,
    /// How many deploys were announced.
    pub deploys: u64,
    pub latest: Option<DeployView>,
}

/// A deploy, with the time at which it began.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeployView {
    pub at: Time,
    #[serde(flatten)]
    pub deploy: Deploy,
}

impl DeployView {
    /// Whether the deploy can affect a dead letter queue, or the queue `origin` that feeds it.
    pub fn affects(&self, queue: &str, origin: Option<&str>) -> bool {
        self.deploy.queues.admits(queue) || origin.is_some_and(|origin| self.deploy.queues.matches(origin))
    }

    /// Whether `alert` blames this deploy. A later deploy of the same version is not the one that it means.
    pub fn is_blamed_by(&self, alert: &Alert) -> bool {
        alert.version.as_ref() == Some(&self.deploy.version)
            && alert.service.as_ref() == Some(&self.deploy.service)
            && self.at <= alert.at
    }
}

impl Engine {
    pub fn services(&self) -> impl Iterator<Item = &ServiceDeploys> {
        self.services.values()
    }

    /// Counts a deploy. Returns false if it only repeats what is known, so that it need not be journalled.
    pub(super) fn count_deploy(&mut self, deploy: &Deploy, at: Time) -> bool {
        let view = DeployView { at, deploy: deploy.clone() };
        if self.services.len() < MAX_SERVICES || self.services.contains_key(&deploy.service) {
            let new_service = || ServiceDeploys { name: deploy.service.clone(), deploys: 0, latest: None };
            let service = self.services.entry(deploy.service.clone()).or_insert_with(new_service);
            if let Some(last) = &service.latest
                && last.deploy.version == deploy.version
                && at.max(last.at) - at.min(last.at) < SAME_DEPLOY_WINDOW
            {
                // A second notice may give an earlier start or other queues, which the detector should know of.
                return at < last.at || last.deploy.queues != deploy.queues;
            }
            service.deploys += 1;
            if service.latest.as_ref().is_none_or(|last| at >= last.at) {
                service.latest = Some(view.clone());
            }
            self.ledger.writes.put(Record::Service, &deploy.service, service);
        }
        info!("deploy of {:?} {:?}", deploy.service, deploy.version);
        self.ledger.writes.history(History::Deploy, &deploy.service, at, &view);
        true
    }
}

/// The version that was most recently deployed to a dead letter's queue before `at`.
pub(super) fn version_at<'a>(
    services: impl Iterator<Item = &'a ServiceDeploys>,
    death: &Death,
    at: Time,
) -> Option<Name> {
    let deploys = services.filter_map(|service| service.latest.as_ref());
    let relevant = deploys.filter(|view| view.at <= at && view.affects(&death.queue, death.origin.as_deref()));
    relevant.max_by_key(|view| view.at).map(|view| view.deploy.version.clone())
}
