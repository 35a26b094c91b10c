//! What people and dlqd itself did that bears on inflow: deploys, throttles and causes marked as fixed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{CauseId, Deploy, Name, PUSH, Span, Time};

const MAX_DEPLOYS: usize = 2000;
const MAX_THROTTLES: usize = 10_000;
const MAX_FIXED: usize = 10_000;
/// The same version again within this time is the same deploy, announced twice.
const REPEAT: Span = Span::from_hours(6);

#[derive(Default, Serialize, Deserialize)]
pub struct Deploys(Vec<(Time, Deploy)>);

impl Deploys {
    pub fn add(&mut self, mut at: Time, deploy: &Deploy) {
        let mut deploy = deploy.clone();
        let place = self.0.partition_point(|known| known.0 <= at);
        let sibling = |&index: &usize| self.0[index].1.service == deploy.service;
        let near = |&index: &usize| (self.0[index].0 - at).max(at - self.0[index].0) <= REPEAT;
        let neighbours = [(0..place).rev().take_while(near).find(sibling), (place..self.0.len()).find(sibling)];
        let repeat = neighbours.into_iter().flatten().filter(near).find(|&index| {
            let known = &self.0[index].1;
            known.version == deploy.version && known.queues == deploy.queues
        });
        if let Some(index) = repeat {
            let (first_at, first) = self.0.remove(index);
            at = at.min(first_at);
            deploy.url = first.url.or(deploy.url);
        }
        self.0.insert(self.0.partition_point(|known| known.0 <= at), (at, deploy));
        if self.0.len() > MAX_DEPLOYS {
            self.0.drain(..MAX_DEPLOYS / 10);
        }
    }

    /// Those that concern a queue, newest first.
    pub fn between<'a>(
        &'a self,
        queue: &'a str,
        origin: Option<&'a str>,
        from: Time,
        to: Time,
    ) -> impl Iterator<Item = (Time, &'a Deploy)> {
        let until = self.0[..self.0.partition_point(|known| known.0 <= to)].iter().rev();
        until.take_while(move |known| known.0 >= from).map(|(at, deploy)| (*at, deploy)).filter(move |(_, deploy)| {
            deploy.queues.admits(queue) || origin.is_some_and(|origin| deploy.queues.matches(origin))
        })
    }
}

/// By source and producers' queue, then by job type and version.
#[derive(Default, Serialize, Deserialize)]
pub struct Throttles(BTreeMap<(Name, Name), BTreeMap<Scope, (f64, bool)>>);

type Scope = (Option<Name>, Option<Name>);

/// The shares of jobs that are let through.
#[derive(Clone, Copy)]
pub struct Admitted {
    pub all_versions: f64,
    pub failing_version: f64,
    /// A throttle is being lifted in steps.
    pub recovering: bool,
}

impl Throttles {
    pub fn set(&mut self, source: &Name, queue: &Name, scope: Scope, admit: f64, recovering: bool) {
        let place = (source.clone(), queue.clone());
        let room = self.0.len() < MAX_THROTTLES;
        let scopes = self.0.entry(place.clone()).or_default();
        scopes.remove(&scope);
        if admit < 1.0 && room && scopes.len() < MAX_THROTTLES {
            scopes.insert(scope, (admit.max(0.0), recovering));
        } else if scopes.is_empty() {
            self.0.remove(&place);
        }
    }

    pub fn admitted(&self, source: &Name, queue: &Name, job_type: &Name, version: Option<&Name>) -> Admitted {
        let mut admitted = Admitted { all_versions: 1.0, failing_version: 1.0, recovering: false };
        if self.0.is_empty() {
            return admitted;
        }
        let scopes = [source.clone(), PUSH.into()].map(|source| self.0.get(&(source, queue.clone())));
        for ((of_job_type, of_version), &(admit, recovering)) in scopes.into_iter().flatten().flatten() {
            let share = match of_version {
                _ if of_job_type.as_ref().is_some_and(|name| name != job_type) => continue,
                None => &mut admitted.all_versions,
                Some(name) if version.is_none_or(|version| version == name) => &mut admitted.failing_version,
                Some(_) => continue,
            };
            *share = share.min(admit);
            admitted.recovering |= recovering;
        }
        admitted
    }
}

/// Causes that a person marked as fixed, and when.
#[derive(Default, Serialize, Deserialize)]
pub struct Fixed(BTreeMap<CauseId, Time>);

impl Fixed {
    pub fn mark(&mut self, cause: &CauseId, at: Time) {
        self.0.insert(cause.clone(), at);
        if self.0.len() > MAX_FIXED {
            let oldest = self.0.values().min().copied();
            self.0.retain(|id, marked| id == cause || Some(*marked) != oldest);
        }
    }

    /// Takes the mark off if a death at `at` is the cause's return, and gives the time of the mark.
    pub fn returned(&mut self, cause: &CauseId, at: Time) -> Option<Time> {
        self.0.get(cause).filter(|marked| at > **marked)?;
        self.0.remove(cause)
    }
}
