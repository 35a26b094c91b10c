//! The audit's checks. Each finds a setting that loses dead letters, and says how to fix it.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Finding, Span};
use crate::sources::SourceConfig;
use crate::sources::format::FrameworkKind;
use crate::sources::format::queue_names::named_origin;
use crate::sources::kafka::connection::ClusterListing;
use crate::sources::kafka::names;
use crate::sources::kafka::native::ConfigEntries;
use crate::sources::kafka::snapshot::CleanupPolicy;

pub const TOPIC_KEYS: &[&str] = &[
    "cleanup.policy",
    "retention.ms",
    "retention.bytes",
    "max.message.bytes",
    "message.timestamp.type",
    "message.timestamp.before.max.ms",
    "message.timestamp.difference.max.ms",
    "unclean.leader.election.enable",
];

/// How many bytes a deep Java stack trace and the other error headers add to a record.
const HEADER_ROOM: i64 = 32 << 10;

/// What the audit has learnt about a cluster.
pub struct ClusterFacts {
    pub listing: ClusterListing,
    /// The settings of the dead letter topics and of their origins.
    pub settings: BTreeMap<String, ConfigEntries>,
    /// The dead letter topics.
    pub dead: BTreeMap<String, TopicSample>,
    /// The topics with a doubtful name that are not watched.
    pub candidates: BTreeSet<String>,
    /// How long the brokers keep the offsets of a group that has no member.
    pub offsets_retention: Span,
}

/// What a dead letter topic's latest records, and its name, show.
#[derive(Default)]
pub struct TopicSample {
    pub records: usize,
    /// True if one of the records says why or where it failed.
    pub describes_failure: bool,
    pub frameworks: BTreeSet<FrameworkKind>,
    /// The name of a framework that wrote here, and that gives a dead letter the original record's timestamp.
    pub keeper_of_timestamps: Option<&'static str>,
    pub origins: BTreeSet<String>,
    /// The replay groups that have offsets in the topic, and no member.
    pub idle_groups: BTreeSet<String>,
}

/// Collects the findings about one topic.
struct TopicFindings<'a> {
    topic: &'a str,
    findings: &'a mut Vec<Finding>,
}

impl TopicFindings<'_> {
    fn loss(&mut self, check: &str, problem: String, fix: String) -> &mut Finding {
        self.findings.push_mut(Finding {
            queue: self.topic.into(),
            check: check.into(),
            advice_only: false,
            problem,
            fix,
        })
    }

    fn advice(&mut self, check: &str, problem: String, fix: String) {
        self.loss(check, problem, fix).advice_only = true;
    }

    /// Reports a loss that one changed topic setting would prevent.
    fn setting(&mut self, check: &str, problem: String, setting: &str) {
        let command = "kafka-configs.sh --bootstrap-server BROKER --alter --entity-type topics";
        self.loss(check, problem, format!("{command} --entity-name {} --add-config {setting}", self.topic));
    }
}

/// A numeric limit. `None` when it is not set, or is one of Kafka's two values for "no limit".
fn limit(settings: &ConfigEntries, key: &str) -> Option<i64> {
    settings.get(key)?.parse().ok().filter(|number| (0..i64::MAX).contains(number))
}

impl ClusterFacts {
    pub fn findings(&self, source: &SourceConfig) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (topic, sample) in &self.dead {
            let Some(settings) = self.settings.get(topic) else { continue };
            let report = &mut TopicFindings { topic, findings: &mut findings };
            self.check_storage(report, settings);
            self.check_writers(report, settings, sample);
            self.check_readers(report, settings, sample);
            for origin in &sample.origins {
                self.check_against_origin(report, settings, sample, origin);
            }
        }
        self.check_missing(source, &mut findings);
        for topic in &self.candidates {
            let problem = "its name could be that of a dead letter topic, but no record in it shows that, so dlqd does not watch it";
            let fix = "if it holds dead letters, list it in kafka.topics with your other dead letter topics; if not, add it to exclude";
            TopicFindings { topic, findings: &mut findings }.advice("not_watched", problem.into(), fix.into());
        }
        findings
    }

    fn check_storage(&self, report: &mut TopicFindings<'_>, settings: &ConfigEntries) {
        if CleanupPolicy::of(settings).compacts {
            let problem = "cleanup.policy has compact: a dead letter erases the earlier ones with its key, and one without a key is rejected";
            report.setting("compacted", problem.into(), "cleanup.policy=delete");
        }
        if let Some(bytes) = limit(settings, "retention.bytes") {
            let problem = format!("retention.bytes is {bytes}: a flood deletes earlier dead letters, however new");
            report.setting("size_retention", problem, "retention.bytes=-1");
        }
        // A single broker has nowhere to put a second copy.
        let brokers = self.listing.brokers.len();
        let topic = report.topic;
        let replicas = self.listing.topics.get(topic).map_or(0, |shape| shape.replicas);
        if replicas == 1 && brokers > 1 {
            let problem = "the replication factor is 1: if one broker loses its disk the dead letters are lost, and while it is down none can be written";
            let fix =
                format!("give each partition of {topic} {} replicas with kafka-reassign-partitions.sh", brokers.min(3));
            report.loss("single_replica", problem.into(), fix);
        }
        if settings.get("unclean.leader.election.enable").is_some_and(|enabled| enabled == "true") {
            let problem = "unclean.leader.election.enable is true: a replica that is behind can take over, and drop the newest dead letters";
            report.setting("unclean_election", problem.into(), "unclean.leader.election.enable=false");
        }
    }

    fn check_writers(&self, report: &mut TopicFindings<'_>, settings: &ConfigEntries, sample: &TopicSample) {
        let keeps_stamps = settings.get("message.timestamp.type").is_some_and(|clock| clock == "CreateTime");
        if keeps_stamps && let Some(writer) = sample.keeper_of_timestamps {
            let oldest_allowed = ["message.timestamp.before.max.ms", "message.timestamp.difference.max.ms"]
                .iter()
                .find_map(|key| Some((key, Span::from_millis(limit(settings, key)?))));
            let effect = match oldest_allowed {
                Some((key, age)) => {
                    Some(format!("{key} rejects the dead letter of a record older than {}", age.rounded()))
                }
                None => CleanupPolicy::of(settings)
                    .retention
                    .map(|_| "an old record can expire minutes after it dies".into()),
            };
            if let Some(effect) = effect {
                let problem =
                    format!("message.timestamp.type is CreateTime and {writer} keeps the original timestamp: {effect}");
                report.setting("original_timestamps", problem, "message.timestamp.type=LogAppendTime");
            }
        }
        if sample.records > 0 && !sample.describes_failure {
            let problem = "dlqd found neither an error nor an original topic in the latest records";
            let fix = "in Connect, set errors.deadletterqueue.context.headers.enable=true; in Spring Cloud Stream, use headerMode=headers; for a format of your own, set error and origin in the source's config";
            report.loss("no_error_headers", problem.into(), fix.into());
        }
        let renamed = report.topic.strip_suffix(".DLT").map(|origin| format!("{origin}-dlt"));
        if let Some(renamed) = renamed.filter(|topic| self.listing.topics.contains_key(topic)) {
            let problem = format!(
                "{renamed} exists too: Spring Kafka 3.3 changed the suffix, so whatever handles one topic misses the other"
            );
            let fix =
                "give every DeadLetterPublishingRecoverer the same destination, then drain and delete the other topic";
            report.loss("two_suffixes", problem, fix.into());
        }
    }

    fn check_readers(&self, report: &mut TopicFindings<'_>, settings: &ConfigEntries, sample: &TopicSample) {
        let outlasts = CleanupPolicy::of(settings).retention.is_none_or(|retention| retention > self.offsets_retention);
        if !outlasts {
            return;
        }
        for group in &sample.idle_groups {
            let kept = self.offsets_retention.rounded();
            let problem = format!(
                "the replay group {group} has no member: after {kept} without one, Kafka forgets its offsets, and the group then repeats or skips dead letters"
            );
            let fix =
                format!("run {group} more often than every {kept}, or raise the brokers' offsets.retention.minutes");
            report.advice("replay_group_idle", problem, fix);
        }
    }

    fn check_against_origin(
        &self,
        report: &mut TopicFindings<'_>,
        settings: &ConfigEntries,
        sample: &TopicSample,
        origin: &str,
    ) {
        let topic = report.topic;
        let [own, needed] = [topic, origin].map(|name| self.listing.topics.get(name).map_or(0, |it| it.partitions));
        let wrote = |framework| sample.frameworks.contains(&framework);
        let unused = sample.records == 0;
        if own < needed {
            let fix =
                format!("kafka-topics.sh --bootstrap-server BROKER --alter --topic {topic} --partitions {needed}");
            let fewer = format!("it has fewer partitions than {origin} ({own} against {needed})");
            if wrote(FrameworkKind::CloudStream) || (unused && topic.starts_with("error.")) {
                let effect = "Spring Cloud Stream writes to the same partition by default, and only logs a failed send";
                report.loss("fewer_partitions", format!("{fewer}: {effect}"), fix);
            } else if wrote(FrameworkKind::Spring)
                || wrote(FrameworkKind::SpringRetry)
                || (unused && (topic.ends_with(".DLT") || topic.ends_with("-dlt")))
            {
                let effect = "Spring Kafka writes to the same partition, and falls back to another only while verifyPartition is on";
                report.advice("fewer_partitions", format!("{fewer}: {effect}"), fix);
            }
        }

        let Some(of_origin) = self.settings.get(origin) else {
            let problem = format!("retention and record size were not compared with {origin}");
            let fix = format!("if the topic {origin} exists, give the Kafka user Describe and DescribeConfigs on it");
            return report.advice("origin_unchecked", problem, fix);
        };
        // A topic that is kept for ever still has the record, whenever its dead letter goes.
        if let Some((own, theirs)) = CleanupPolicy::of(settings).retention.zip(CleanupPolicy::of(of_origin).retention)
            && own <= theirs
        {
            let problem = format!(
                "retention.ms ({}) is not above that of {origin} ({}): a dead letter gets no more time than a healthy record, and then no copy is left",
                own.rounded(),
                theirs.rounded()
            );
            report.setting("short_retention", problem, &format!("retention.ms={}", theirs.millis().saturating_mul(2)));
        }
        if let Some((own, theirs)) = limit(settings, "max.message.bytes").zip(limit(of_origin, "max.message.bytes"))
            && own < theirs.saturating_add(HEADER_ROOM).min(i32::MAX.into())
        {
            let problem = format!(
                "max.message.bytes ({own}) leaves no room above that of {origin} ({theirs}): a large record with its stack trace is rejected"
            );
            let roomy = theirs.saturating_add(8 * HEADER_ROOM).min(i32::MAX.into());
            report.setting("no_room_for_headers", problem, &format!("max.message.bytes={roomy}"));
        }
    }

    /// Finds dead letter topics that should exist and do not.
    fn check_missing(&self, source: &SourceConfig, findings: &mut Vec<Finding>) {
        let topics = &self.listing.topics;
        let named = source.kafka.topics.patterns().filter(|name| names::is_legal(name) && !topics.contains_key(name));
        let mut missing: BTreeMap<_, _> = named.map(|topic| (topic, "it is named in the config".to_owned())).collect();
        let served: BTreeSet<_> = (self.dead.values().flat_map(|sample| &sample.origins).map(String::as_str))
            .chain(topics.keys().filter_map(|topic| named_origin(topic)))
            .collect();
        for (origin, _) in topics.keys().filter_map(|topic| names::retry(topic)) {
            // Spring can put a word for the exception before the suffix.
            let has_own =
                || served.range(origin..).next().is_some_and(|it| it.starts_with(origin) && !topics.contains_key(*it));
            if topics.contains_key(origin) && !self.dead.contains_key(origin) && !served.contains(origin) && !has_own()
            {
                missing.insert(format!("{origin}-dlt"), format!("{origin} has retry topics"));
            }
        }
        for (topic, why) in missing.iter().filter(|(topic, _)| names::is_watched(source, topic)) {
            let problem = format!(
                "{why}, but the topic does not exist or is hidden from this user: a record that fails its last retry is dropped, or blocks its partition"
            );
            let fix = format!("kafka-topics.sh --bootstrap-server BROKER --create --topic {topic}");
            TopicFindings { topic, findings }.loss("missing_topic", problem, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::kafka::connection::TopicShape;

    /// `a` and its sound dead letter topic, on three brokers.
    fn checks(change: impl FnOnce(&mut ClusterFacts)) -> Vec<String> {
        let shape = TopicShape { partitions: 3, led: Vec::new(), replicas: 3 };
        let settings = |retention: &str, size: &str| {
            let pairs = [("cleanup.policy", "delete"), ("retention.ms", retention), ("max.message.bytes", size)];
            pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
        };
        let sample = TopicSample {
            records: 1,
            describes_failure: true,
            frameworks: [FrameworkKind::Spring].into(),
            origins: ["a".into()].into(),
            ..TopicSample::default()
        };
        let mut cluster = ClusterFacts {
            listing: ClusterListing {
                brokers: vec![1, 2, 3],
                topics: ["a", "a-dlt"].map(|it| (it.into(), shape.clone())).into(),
            },
            settings: [("a".into(), settings("1000", "1000000")), ("a-dlt".into(), settings("-1", "2000000"))].into(),
            dead: [("a-dlt".into(), sample)].into(),
            candidates: BTreeSet::new(),
            offsets_retention: Span::from_days(7),
        };
        change(&mut cluster);
        cluster.findings(&SourceConfig::default()).into_iter().map(|finding| finding.check).collect()
    }

    #[test]
    fn one_replica_is_a_finding_where_there_could_be_more() {
        let single = |cluster: &mut ClusterFacts| cluster.listing.topics.get_mut("a-dlt").unwrap().replicas = 1;
        assert_eq!(checks(|_| ()), [""; 0]);
        assert_eq!(checks(single), ["single_replica"]);
        let alone = checks(|cluster| {
            single(cluster);
            cluster.listing.brokers.truncate(1);
        });
        assert_eq!(alone, [""; 0]);
    }

    #[test]
    fn retry_topics_need_some_dead_letter_topic() {
        let with = |topics: &[&str]| {
            checks(|cluster| cluster.listing.topics.extend(topics.iter().map(|&it| (it.into(), TopicShape::default()))))
        };
        assert_eq!(with(&["b", "b-retry-0", "b-retry-1", "bb", "bb-dlt"]), ["missing_topic"]);
        assert_eq!(with(&["b", "b-retry-0", "b-timeout-dlt"]), [""; 0]);
    }

    #[test]
    fn an_origin_that_cannot_be_seen_is_not_passed_as_sound() {
        assert_eq!(checks(|cluster| _ = cluster.settings.remove("a")), ["origin_unchecked"]);
    }
}
