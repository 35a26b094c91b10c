//! Reads a dead letter topic for a plan. It offers each unresolved record to the plan, and says what approval must
//! know.

use std::collections::{BTreeMap, BTreeSet};

use super::TopicReplayer;
use super::groups::Recipients;
use super::locator::RecordLocator;
use crate::model::{Recent, Time};
use crate::sources::kafka::connection::ClusterListing;
use crate::sources::kafka::letter::{DeathTime, KafkaLetter, LetterContext};
use crate::sources::kafka::record::KafkaRecord;
use crate::sources::kafka::sought::ranges_of;
use crate::sources::kafka::timeline::DeathTimeline;
use crate::sources::kafka::watch::saved_timeline;
use crate::sources::recent_format::FormatNotes;
use crate::sources::{Candidate, Selector, SourceError, Survey};

/// How many failing groups are told apart for one topic. Their names come from headers, so there must be a limit.
const MAX_GROUPS: usize = 100;
/// How many records back a second publish of a failure is recognised. Each 100,000 take about 5 MiB.
const DUPLICATE_WINDOW: usize = 200_000;

/// For each topic that gets its own records back, the groups in which they failed. `None` is a group that is not named.
type FailedGroups = BTreeMap<String, BTreeSet<Option<String>>>;

impl TopicReplayer {
    pub(super) async fn offer_candidates(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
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
        let mut seen = Recent::new(DUPLICATE_WINDOW);
        let mut failed_in = FailedGroups::new();
        let mut format_notes = FormatNotes::default();
        let mut any_taken = false;
        let sought_ranges = selector.sought().and_then(|sought| ranges_of(sought, &self.queue, &layout));
        // Resolved records are read too, or a duplicate of one would pass for a dead letter of its own.
        let ranges = sought_ranges.unwrap_or_else(|| snapshot.ranges(|_, bounds| bounds.offsets.clone()));
        let each = |record: &KafkaRecord<'_>| {
            let letter = KafkaLetter::read(record, &layout.format);
            let identity = self.feed.identity(letter.coordinates());
            let is_first = seen.insert(identity.0, ());
            let is_resolved = record.offset < layout.bounds[&record.partition].passed
                || self.shared.lock().resolved(&self.key(&layout, record.partition)).contains(record.offset);
            if is_resolved {
                return;
            }
            let route = self.route(&letter, &snapshot.listing);
            let route = if is_first { route } else { Err("it is a second publish of an earlier dead letter") };
            let checksum = route.as_ref().map_or(0, |route| self.checksum(route));
            let locator = &RecordLocator::of(record).text(&layout.id, checksum);
            let target = route.as_ref().map_or("", |route| route.topic);
            let obstacle = route.as_ref().err().copied();
            let replays = letter.replays();
            let died = time_of_death(&letter, &timelines[&record.partition]);
            let identity = Some(identity);
            let context =
                LetterContext { source: &self.source, first_delays: &first_delays, died, identity, backlog: false };
            let is_taken = letter.with_dead_letter(&context, |letter| {
                selector.consider(&Candidate { letter, locator, target, replays, obstacle })
            });
            let (true, Ok(route)) = (is_taken, route) else { return };
            any_taken = true;
            format_notes.add(letter.reading.replay_note(route.unwrapped.as_ref()));
            if letter.origin() == Some(route.topic) {
                let groups = failed_in.entry(route.topic.to_owned()).or_default();
                let group = if groups.len() < MAX_GROUPS { letter.group() } else { None };
                groups.insert(group.map(|name| name.into_owned()));
            }
        };
        self.client()?.stream(ranges, each).await?;

        let mut survey = Survey { inferred: true, ..Survey::default() };
        if any_taken {
            survey.notes.extend(format_notes.into_vec());
            self.describe(&mut survey, failed_in, &snapshot.listing).await?;
        }
        Ok(survey)
    }

    /// Adds to the survey who else would get the records, and what a replay on Kafka guarantees.
    async fn describe(
        &self,
        survey: &mut Survey,
        failed_in: FailedGroups,
        listing: &ClusterListing,
    ) -> Result<(), SourceError> {
        let targets: BTreeSet<_> = failed_in.keys().chain(&self.target).collect();
        let topic_partitions: Vec<_> = targets.iter().flat_map(|topic| listing.topic_partitions(topic)).collect();
        let mut recipients =
            self.client()?.call(move |connection| Recipients::find(connection, &topic_partitions)).await?;
        let mut others = BTreeSet::new();
        for topic in targets {
            let readers = recipients.readers.remove(topic).unwrap_or_default();
            if readers.is_empty() {
                survey.notes.push(format!(
                    "No consumer group that the replay user may describe reads {topic}. Outcomes stay unknown until one does."
                ));
            } else if !failed_in.contains_key(topic) {
                survey.notes.push(format!("{topic} is read by {}.", comma_separated(&readers)));
            }
            for failed_group in failed_in.get(topic).into_iter().flatten() {
                // A record that names no group failed in the topic's only reader, if it has just one.
                let only_reader = if readers.len() == 1 { readers.first() } else { None };
                let own_group = failed_group.as_ref().or(only_reader);
                let groups = readers.iter().chain(&recipients.share_groups);
                others.extend(groups.filter(|&group| Some(group) != own_group).cloned());
            }
        }
        survey.other_consumers = others.into_iter().collect();
        if !recipients.share_groups.is_empty() {
            survey.notes.push(format!(
                "dlqd cannot see which topics a share group reads, so these may also get the records: {}.",
                comma_separated(&recipients.share_groups)
            ));
        }
        survey.notes.extend([
            format!(
                "A replay counts as a success when its group has consumed it and it stays out of the watched dead letter topics for {}.",
                self.source.kafka.settle.rounded()
            ),
            "The plan lists only the groups that the replay user may describe.".into(),
            format!("The records stay in {} until retention deletes them, but dlqd no longer counts them in the depth.", self.queue),
            "After a crash, dlqd reads the target to find what it had sent. If it cannot, one batch may arrive twice.".into(),
        ]);
        Ok(())
    }
}

/// When a record died, for a selection by time. For a record that does not say, the watcher may have seen it arrive.
fn time_of_death(letter: &KafkaLetter<'_>, timeline: &DeathTimeline) -> DeathTime {
    let now = Time::now();
    match (letter.stamped(now), timeline.at(letter.record.offset)) {
        (Some(stamped), Some((watched, _))) if !stamped.exact && stamped.at < watched.at => watched,
        (None, Some((watched, _))) => watched,
        _ => letter.found(now),
    }
}

fn comma_separated(names: &BTreeSet<String>) -> String {
    names.iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}
