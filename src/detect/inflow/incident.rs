//! The one alert over all of a job type's trouble: when to tell of it, how to explain it, and when it is over.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::super::board::{Board, Key, name_cause};
use super::super::curve::Curve;
use super::super::words;
use super::blame::{self, Blame};
use super::job::Job;
use super::series::Series;
use super::trouble::{Ending, LONGEST_CALM, ONSET_SETTLES, Restraint, Trouble};
use super::{DEATHS, Scene};
use crate::model::{Alert, Cause, Evidence, Rule, Span, Time};

/// Deaths that are later than this are history, unless more keep coming at their own pace for `STEADY_LAG`.
pub const STALE: Span = Span::from_mins(2);
const STEADY_LAG: Span = Span::from_secs(30);
/// After this, blame is no longer moved.
const SETTLED: Span = Span::from_hours(1);
/// Trouble that lasts longer is not taken for a batch on the strength of one run.
const LONGEST_BATCH: Span = Span::from_mins(25);
/// A cause is named when it brings this much of the excess.
const LEADING_SHARE: f64 = 0.3;
/// A cause takes over from one whose trouble has ended only when it is more than a stray burst.
const SUCCESSOR_DEATHS: f64 = 20.0;
const QUICK_REVIEW: Span = Span::from_secs(2);
const SLOW_REVIEW: Span = Span::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Incident {
    onset: Time,
    /// The time of the death that opened it, and when dlqd heard of that.
    found: Time,
    opened: Time,
    /// Whether it is known to be going on now, and not only to have happened.
    current: bool,
    /// Receivers know it from before a restart that lost its details, so their explanation stands.
    inherited: bool,
    cause: Option<Arc<Cause>>,
    /// Whether `cause` was in trouble by itself, and its latest death.
    cause_troubled: Option<Time>,
    blame: Option<Blame>,
    least_calm: Span,
    withheld: Curve,
    admitted: f64,
    /// When a throttle that recovered in steps let everything through again. `Time::MAX` until it has.
    freed: Time,
    reviewed: Time,
    /// Of the series whose trouble has ended: the latest end, and the most deaths.
    ended: Time,
    deaths: f64,
    jobs_succeed: bool,
}

impl Incident {
    pub fn open(job: &Job, scene: &Scene<'_>) -> Option<Self> {
        let first = job.series().filter_map(|series| series.trouble.as_deref()).min_by_key(|trouble| trouble.found)?;
        // Trouble that comes back soon after it resolved comes in waves, so wait out longer gaps.
        let gap = job.resolved.map(|(last, calm)| (first.onset - last).max(calm)).filter(|gap| *gap < LONGEST_CALM);
        Some(Self {
            onset: first.onset,
            found: first.found,
            opened: scene.now,
            current: false,
            inherited: false,
            cause: None,
            cause_troubled: None,
            blame: None,
            least_calm: gap.map_or(Span::ZERO, |gap| Span::from_millis(gap.millis() * 3 / 2)),
            withheld: Curve::default(),
            admitted: 1.0,
            freed: Time::EPOCH,
            reviewed: scene.now,
            ended: first.found,
            deaths: 0.0,
            jobs_succeed: false,
        })
    }

    pub fn inherit(&mut self) {
        self.inherited = true;
        self.current = true;
    }

    /// Whether a death calls for a review ahead of the next that is booked.
    pub fn wants_review(&self, whole: &Series, now: Time) -> bool {
        if self.current { now - self.reviewed > SLOW_REVIEW } else { self.is_current(whole, now) }
    }

    /// Returns whether it is still open.
    pub fn review(&mut self, job: &mut Job, key: &Key, scene: &Scene<'_>, board: &mut Board) -> bool {
        let now = scene.now;
        self.settle_onset(job);
        let admitted = scene.admitted(self.lead(job).and_then(|(_, trouble)| trouble.version.as_ref()));
        if self.admitted < 1.0 {
            self.withheld.add(self.reviewed, now, (1.0 - self.admitted) * (now - self.reviewed).seconds());
        }
        self.admitted = admitted.all_versions.min(admitted.failing_version);
        self.reviewed = now;

        self.freed = if admitted.recovering { Time::MAX } else { self.freed.min(now) };
        let blind = scene.world.watch.is_blind();
        if !blind {
            // Once another version is deployed, the jobs that get through are evidence again.
            let replaced = || scene.deploys(self.found + QUICK_REVIEW, now).next().is_some();
            self.end_what_is_over(job, admitted.failing_version < 1.0 && !replaced(), scene);
        }
        if job.series().all(|series| series.trouble.is_none()) {
            self.resolve(job, key, scene, board);
            return false;
        }
        self.current = self.current
            || board.is_firing(key)
            || job.series().any(|series| series.trouble.is_some() && self.is_current(series, now));
        if self.current && !self.inherited {
            self.explain(job, scene);
            match self.alert(job, key, scene) {
                Some(alert) => board.raise(key, alert),
                None if scene.settings.is_on(Rule::Spike) => {}
                None => board.switched_off(key),
            }
        }
        if !blind {
            board.wake(key, now + self.review_interval(job, scene));
        }
        true
    }

    fn settle_onset(&mut self, job: &mut Job) {
        let onsets = job.series_mut().filter_map(|series| {
            let trouble = series.trouble.as_mut()?;
            trouble.drop_strays(&series.recent);
            Some(trouble.onset)
        });
        // Once some trouble has ended, what remains may have begun later than the incident.
        if let Some(earliest) = onsets.min().filter(|_| self.deaths == 0.0) {
            self.onset = self.onset.max(earliest);
        }
    }

    fn is_current(&self, series: &Series, now: Time) -> bool {
        let heard_for = series.last_heard - self.opened;
        let covered = series.last - self.found;
        let lagging = heard_for >= STEADY_LAG && covered.seconds() <= 2.0 * heard_for.seconds();
        now - series.last <= STALE || (lagging && 2.0 * covered.seconds() >= heard_for.seconds())
    }

    /// Quick while deaths come fast, since a flood can be seen to stop within seconds.
    fn review_interval(&self, job: &Job, scene: &Scene<'_>) -> Span {
        if scene.now - self.opened < ONSET_SETTLES {
            return QUICK_REVIEW;
        }
        let lasted = scene.world.watch.sighted(self.onset, job.whole.last).seconds()
            - self.withheld.between(self.onset, job.whole.last);
        let gap = self.lead(job).map_or(0.0, |(_, trouble)| lasted / trouble.deaths);
        let usual = Span::from_millis((4000.0 * gap) as i64).clamp(QUICK_REVIEW, SLOW_REVIEW);
        let news =
            job.whole.last_heard.max(self.opened).max(scene.world.watch.regained()).max(self.freed.min(scene.now));
        usual.max(Span::from_millis((scene.now - news).millis() / 16))
    }

    fn end_what_is_over(&mut self, job: &mut Job, other_versions: bool, scene: &Scene<'_>) {
        let least_calm = self.least_calm.max(scene.settings.resolve_after());
        let restraint = Restraint {
            withheld: &self.withheld,
            throttled: self.admitted < 1.0,
            other_versions,
            freed: self.freed,
            least_calm,
            in_hindsight: !self.current,
        };
        for series in job.series_mut() {
            let Some(trouble) = series.trouble.as_deref() else { continue };
            let Some(Ending { at, jobs_succeed }) = trouble.ending(series, &restraint, scene) else { continue };
            let after = series.recent.between(at + Span::from_millis(1), Time::MAX)[DEATHS];
            self.deaths = self.deaths.max(trouble.deaths - after);
            self.ended = self.ended.max(at);
            self.jobs_succeed = self.jobs_succeed || jobs_succeed;
            let remedied = self.blame.is_some() && scene.deploys(self.found, scene.now).next().is_some();
            series.end_trouble(at, remedied || at - trouble.onset > LONGEST_BATCH);
        }
    }

    fn named<'a>(&self, job: &'a Job) -> Option<&'a (Arc<Cause>, Series)> {
        job.causes.iter().find(|(cause, _)| self.cause.as_ref().is_some_and(|own| own.id == cause.id))
    }

    /// The series that tells the story: the named cause while it is in trouble, or else any that is.
    fn lead<'a>(&self, job: &'a Job) -> Option<(&'a Series, &'a Trouble)> {
        let mut candidates = self.named(job).map(|(_, series)| series).into_iter().chain(job.series());
        candidates.find_map(|series| Some((series, series.trouble.as_deref()?)))
    }

    fn is_named(&self, job: &Job, series: &Series) -> bool {
        self.named(job).is_some_and(|(_, named)| std::ptr::eq(named, series))
    }

    fn explain(&mut self, job: &Job, scene: &Scene<'_>) {
        let changed = self.choose_cause(job);
        let Some((series, trouble)) = self.lead(job) else { return };
        // The trouble that was explained has ended, and what lingers of the rest changes nothing.
        if self.cause_troubled.is_some() && !self.is_named(job, series) {
            return;
        }
        if changed || self.blame.is_none() || scene.now - self.opened < SETTLED {
            let cutoff = if trouble.onset <= self.found { self.found } else { trouble.found };
            let found = blame::find(series, trouble, cutoff, &job.versions, scene);
            self.blame = if changed { found } else { found.or(self.blame.take()) };
        }
    }

    /// Returns whether the story has a new lead. It takes a clear lead to replace the one that was named.
    fn choose_cause(&mut self, job: &Job) -> bool {
        let excess = |series: &Series| match &series.trouble {
            Some(trouble) => trouble.deaths,
            None => {
                let usual = series.baseline.as_ref().map_or(0.0, |usual| usual.seen[DEATHS] / usual.watched.max(1.0));
                series.recent.between(self.onset, Time::MAX)[DEATHS] - usual * (job.whole.last - self.onset).seconds()
            }
        };
        let rank = |series: &Series| (series.trouble.is_some(), excess(series));
        let best =
            job.causes.iter().max_by(|a, b| rank(&a.1).partial_cmp(&rank(&b.1)).unwrap_or(std::cmp::Ordering::Equal));
        let Some((cause, series)) = best else { return false };
        let named = self.named(job);
        let was_troubled = self.cause_troubled.is_some();
        let troubled = series.trouble.is_some();
        let replaces = match named {
            Some((own, _)) if own.id == cause.id => false,
            Some((_, own)) if own.trouble.is_some() => excess(series) > 2.0 * excess(own),
            _ if was_troubled => {
                troubled && self.cause_troubled < Some(series.last - STALE) && excess(series) >= SUCCESSOR_DEATHS
            }
            Some((_, own)) => troubled || excess(series) > 2.0 * excess(own).max(1.0),
            None => {
                troubled || (self.cause.is_none() && excess(series) >= (LEADING_SHARE * excess(&job.whole)).max(2.0))
            }
        };
        if let Some((cause, series)) = if replaces { best } else { named } {
            self.cause = Some(cause.clone());
            self.cause_troubled = series.trouble.as_ref().map(|_| series.last).or(self.cause_troubled);
        }
        replaces || was_troubled != self.cause_troubled.is_some()
    }

    /// `None` when the rule that would explain it is switched off.
    fn alert(&self, job: &Job, key: &Key, scene: &Scene<'_>) -> Option<Alert> {
        let (series, trouble) = self.lead(job)?;
        let explained = self.blame.is_some() || trouble.fixed_at.is_some();
        let rule = if explained && scene.settings.is_on(Rule::Regression) { Rule::Regression } else { Rule::Spike };
        if !scene.settings.is_on(rule) {
            return None;
        }
        let window = (scene.now - trouble.onset).max(series.delay());
        let evidence = Evidence {
            observed: trouble.deaths,
            expected: trouble.expected(series, scene.now, scene),
            window_seconds: Some(window.seconds()),
            since: trouble.onset,
            failure_share: scene.failure_share(trouble.onset),
        };
        let blame = self.blame.as_ref().filter(|_| rule == Rule::Regression);
        let of_cause = self.is_named(job, series);
        let summary = super::summary::firing(series, trouble, of_cause, &evidence, blame, scene);
        let mut alert = key.draft(rule, scene.settings, summary);
        alert.origin = job.origin.clone();
        alert.evidence = Some(evidence);
        if let Some(cause) = &self.cause {
            name_cause(&mut alert, cause);
        }
        if let Some(Blame { service, version, url, .. }) = blame.cloned() {
            alert.service = service;
            alert.version = Some(version);
            alert.deploy_url = url;
        }
        Some(alert)
    }

    fn resolve(&self, job: &mut Job, key: &Key, scene: &Scene<'_>, board: &mut Board) {
        let lasted = self.ended - self.onset;
        // Under a throttle, the last death may come well before the deploy that ended the trouble.
        let stretch = if self.withheld.extent().is_some() { 10.0 } else { 1.0 };
        let gap = Span::from_millis((stretch * lasted.millis() as f64 / self.deaths.max(1.0)) as i64);
        let remedy = blame::remedy(self.blame.as_ref(), (self.onset, self.ended), gap, scene);
        let how = match &remedy {
            Some((Blame { service: Some(service), version, .. }, rollback)) => match rollback {
                true => format!("Ended with the rollback of {service} to {version}"),
                false => format!("Ended with the deploy of {service} {version}"),
            },
            _ if self.jobs_succeed => "Jobs succeed again".into(),
            _ => "Back to the usual rate".into(),
        };
        let summary = format!("{how}, after {} in {}.", words::dead_letters(self.deaths), words::length(lasted));
        if let Some(alert) = board.resolve(key, summary) {
            alert.ended_by = remedy.map(|(deploy, _)| deploy.version);
            job.resolved = alert.ended_by.is_none().then_some((self.ended, scene.now - self.ended));
        }
    }
}
