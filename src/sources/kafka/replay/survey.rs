//! Shows a plan what a dead letter topic holds.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::TopicReplayer;
use super::tokens::Locator;
use crate::model::Time;
use crate::sources::kafka::letter::{Context, Letter};
use crate::sources::kafka::record::Record;
use crate::sources::kafka::watch::saved_timeline;
use crate::sources::{Candidate, Selector, SourceError, Survey};

/// More failing groups than this for one topic are treated as unknown ones.
const MAX_GROUPS: usize = 100;

impl TopicReplayer {
    pub(super) async fn look_over(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let (snapshot, layout) = self.snapshot().await?;
        if let Some(target) = self.target.as_ref().filter(|target| !snapshot.listing.topics.contains_key(*target)) {
            return Err(SourceError::Refused(format!(
                "the topic {target} does not exist or is hidden from the replay user: dlqd creates none"
            )));
        }
        let saved = self.feed.saved().await?;
        let mut timelines = BTreeMap::new();
        for &partition in layout.bounds.keys() {
            timelines.insert(partition, saved_timeline(self.key(&layout, partition), &saved)?);
        }
        drop(saved);
        let first_delays = snapshot.first_delays();
        let mut seen = HashSet::new();
        // For each topic that gets its own records back, the groups that they failed in.
        let (mut failed_in, mut any_taken) = (BTreeMap::<String, BTreeSet<Option<String>>>::new(), false);
        let each = |record: &Record<'_>| {
            let letter = Letter::read(record);
            let identity = self.feed.identity(letter.coordinates());
            let is_first = seen.insert(identity);
            let is_resolved = record.offset < layout.bounds[&record.partition].passed
                || self.shared.lock().resolved(&self.key(&layout, record.partition)).contains(record.offset);
            if is_resolved {
                return;
            }
            let route = self.route(&letter, &snapshot.listing);
            let obstacle =
                if is_first { route.err() } else { Some("it is a second publish of an earlier dead letter") };
            let locator = Locator::of(record).text(&layout.id);
            let target = route.unwrap_or_default();
            // A selection by time means when it died, which for some records only the watcher knows.
            let now = Time::now();
            let identity = Some(identity);
            let stamped = letter.stamped(now);
            let watched = timelines[&record.partition].at(record.offset);
            let watched =
                watched.map(|(died, _)| died).filter(|died| stamped.is_none_or(|it| !it.exact && it.at < died.at));
            let died = watched.unwrap_or_else(|| letter.found(now));
            let context = Context { source: &self.source, first_delays: &first_delays, died, identity, backlog: false };
            let replays = letter.replays();
            let taken = letter.show(&context, |letter| {
                selector.consider(&Candidate { letter, locator: &locator, target, replays, obstacle })
            });
            if taken && obstacle.is_none() {
                any_taken = true;
                if letter.story.topic == Some(target) {
                    let groups = failed_in.entry(target.to_owned()).or_default();
                    groups.insert(letter.story.group.filter(|_| groups.len() < MAX_GROUPS).map(|it| it.into_owned()));
                }
            }
        };
        // Resolved records are read too, or a duplicate of one would pass for a dead letter of its own.
        self.client()?.stream(snapshot.ranges(|_, bounds| bounds.offsets.clone()), each).await?;

        let mut survey = Survey { inferred: true, ..Survey::default() };
        if any_taken {
            self.describe(&mut survey, failed_in).await?;
        }
        Ok(survey)
    }

    async fn describe(
        &mut self,
        survey: &mut Survey,
        failed_in: BTreeMap<String, BTreeSet<Option<String>>>,
    ) -> Result<(), SourceError> {
        let client = self.client.as_ref().ok_or(SourceError::Stopping)?;
        let mut others = BTreeSet::new();
        for topic in failed_in.keys().chain(&self.target).collect::<BTreeSet<_>>() {
            let readers = self.groups.readers(client, topic).await?.names;
            if readers.is_empty() {
                survey.notes.push(format!(
                    "No group that the replay user may describe has offsets on {topic}: outcomes stay unknown until one has."
                ));
            } else if !failed_in.contains_key(topic) {
                survey.notes.push(format!("{topic} is read by {}.", readers.join(", ")));
            }
            // A record that names no group failed in the only one, if there is only one.
            let is_its_own =
                |failed: &Option<String>, reader| failed.as_ref().map_or(readers.len() == 1, |it| it == reader);
            let is_other =
                |reader| failed_in.get(topic).into_iter().flatten().any(|failed| !is_its_own(failed, reader));
            others.extend(readers.iter().filter(|reader| is_other(*reader)).cloned());
        }
        survey.other_consumers = others.into_iter().collect();
        survey.notes.extend([
            format!(
                "A replay counts as a success when its group has consumed it and it stays out of the watched dead letter topics for {}.",
                self.source.kafka.settle.rounded()
            ),
            "Only groups that have committed offsets, and that the replay user may describe, are listed.".into(),
            format!("The records stay in {} until retention deletes them, but leave dlqd's depth.", self.queue),
            "After a crash dlqd any_taken the target for what it had sent. If it cannot, one batch may arrive twice.".into(),
        ]);
        Ok(())
    }
}
