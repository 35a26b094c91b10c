//! The deploys that were announced, so that the inflow rules can look for one to blame.

use serde::{Deserialize, Serialize};

use crate::model::{Deploy, Span, Time};

/// The most deploys to remember. More take memory, but let dlqd recognise a rollback to an older version.
const MAX_DEPLOYS: usize = 2000;
/// The same version within this time is one deploy that was announced twice. A longer time would hide a real
/// second deploy of that version. The value is an estimate of how long a slow pipeline takes.
const SAME_DEPLOY_WITHIN: Span = Span::from_hours(6);

/// The announced deploys, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct DeployLog(Vec<TimedDeploy>);

#[derive(Serialize, Deserialize)]
pub struct TimedDeploy {
    /// When the rollout began.
    pub at: Time,
    pub deploy: Deploy,
}

/// Whether a deploy can affect a dead letter queue, or the queue that feeds it.
pub fn affects(deploy: &Deploy, queue: &str, origin: Option<&str>) -> bool {
    deploy.queues.admits(queue) || origin.is_some_and(|origin| deploy.queues.matches(origin))
}

impl DeployLog {
    /// Adds a deploy. If it was announced before, the two announcements are merged and the earlier time is kept.
    pub fn add(&mut self, mut at: Time, deploy: &Deploy) {
        let mut deploy = deploy.clone();
        if let Some(index) = self.find_same(at, &deploy) {
            let first = self.0.remove(index);
            at = at.min(first.at);
            deploy.url = first.deploy.url.or(deploy.url);
        }
        self.0.insert(self.count_until(at), TimedDeploy { at, deploy });
        if self.0.len() > MAX_DEPLOYS {
            self.0.drain(..MAX_DEPLOYS / 10);
        }
    }

    /// The deploys between two times that affect a dead letter queue or its origin queue, newest first.
    pub fn between<'a>(
        &'a self,
        queue: &'a str,
        origin: Option<&'a str>,
        from: Time,
        to: Time,
    ) -> impl Iterator<Item = &'a TimedDeploy> {
        let newest_first = self.0[..self.count_until(to)].iter().rev();
        newest_first
            .take_while(move |known| known.at >= from)
            .filter(move |known| affects(&known.deploy, queue, origin))
    }

    /// Finds another announcement of the same deploy. Only the service's previous and next deploys can be one,
    /// because a version that returns after a different version is a rollback.
    fn find_same(&self, at: Time, deploy: &Deploy) -> Option<usize> {
        let position = self.count_until(at);
        let is_same_service = |&index: &usize| self.0[index].deploy.service == deploy.service;
        let is_near = |&index: &usize| (self.0[index].at - at).max(at - self.0[index].at) <= SAME_DEPLOY_WITHIN;
        let previous = (0..position).rev().take_while(is_near).find(is_same_service);
        let next = (position..self.0.len()).take_while(is_near).find(is_same_service);
        [previous, next].into_iter().flatten().find(|&index| {
            let known = &self.0[index].deploy;
            known.version == deploy.version && known.queues == deploy.queues
        })
    }

    fn count_until(&self, at: Time) -> usize {
        self.0.partition_point(|known| known.at <= at)
    }
}
