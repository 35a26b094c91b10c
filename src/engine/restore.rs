//! Starts the engine from what the ledger holds, and applies a config to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::warn;

use super::deploys::ServiceDeploys;
use super::depths::DepthLog;
use super::duplicates::RecentDeaths;
use super::push::PushState;
use super::rename::JournalNames;
use super::sources::SourceState;
use super::upkeep::Upkeep;
use super::{Engine, setting};
use crate::alerts::{Outbox, ReceiverKind};
use crate::causes::Classifier;
use crate::config::{BrokerAddress, Config};
use crate::detect::Detector;
use crate::incidents::Incidents;
use crate::intake::{HashKey, QueueMask, SealKey};
use crate::ledger::{Ledger, LedgerError, OpenError, Reader, Record};
use crate::measures::Totals;
use crate::model::{Alert, Fact, Name, PUSH, SourceStatus, Time};
use crate::recovery::Recoveries;
use crate::replay::Runs;
use crate::throttle::Controller;

/// The detector as it was when dlqd stopped.
struct RestoredDetector {
    detector: Detector,
    /// The number of events that came after the checkpoint.
    events_replayed: usize,
    /// The last time at which dlqd is known to have been running.
    alive_at: Time,
}

impl Engine {
    /// Opens the ledger and loads its state. Call `configure` next.
    pub fn open(config: Arc<Config>, now: Time) -> Result<Self, OpenError> {
        let folder = config.ledger.data_dir.clone();
        let ledger = Ledger::open(&folder)?;
        let seal_key = SealKey::load_or_create(&folder).map_err(|error| OpenError::Folder(folder.clone(), error))?;
        let mut engine = Self::load(ledger, seal_key, config, now).map_err(|error| error.on_opening(&folder))?;
        // The engine's time is still that at which dlqd stopped, so the gap in observing starts there.
        for name in engine.sources.keys().cloned().collect::<Vec<_>>() {
            engine.set_source_status(&name, SourceStatus::Starting, None);
        }
        let jump_back = (now < engine.now).then(|| now.millis() - engine.now.millis());
        engine.advance(now, jump_back);
        Ok(engine)
    }

    /// Applies a config, at start or on a reload.
    ///
    /// `brokers` has the name and the kind of each source to watch. `grouping` is the classifier's method.
    pub fn configure(
        &mut self,
        config: Arc<Config>,
        brokers: &BTreeMap<Name, &str>,
        grouping: &str,
    ) -> Result<(), LedgerError> {
        self.detector.reconfigure(&config.detect);
        self.throttles.reconfigure(&config.throttle, &config.detect);
        let webhooks = config.receivers.values().filter(|receiver| receiver.kind == ReceiverKind::ThrottleWebhook);
        self.throttles.effects_mut().set_webhook_queues(webhooks.map(|webhook| webhook.queue.clone()).collect());
        self.totals.reconfigure(&config.metrics);
        self.incidents.set_scope(&config.alerts.scope);
        self.outbox.reconfigure(config.routing());
        self.queue_mask.set_classifier(classifier_of(&config));
        self.config = config;

        self.follow_renamed_sources();
        self.configure_sources(brokers);
        self.mask_known_queues();
        self.configure_digest();

        let previous_grouping: Option<String> = self.ledger.read().record(Record::Setting, setting::GROUPING)?;
        if previous_grouping.is_some_and(|previous| previous != grouping) {
            self.note(&PUSH.into(), Fact::Regrouped);
            self.carry_over_to_new_causes()?;
        }
        self.ledger.writes.put(Record::Setting, setting::GROUPING, &grouping);
        Ok(())
    }

    fn load(mut ledger: Ledger, seal_key: SealKey, config: Arc<Config>, now: Time) -> Result<Self, LedgerError> {
        let key = load_or_create_hash_key(&mut ledger)?;
        ledger.migrate_letters(key)?;
        let reader = ledger.read();
        let sources: Vec<SourceState> = reader.records(Record::Source)?;
        let services: Vec<ServiceDeploys> = reader.records(Record::Service)?;
        let journal_names = JournalNames::of(sources.iter());
        let outbox = Outbox::load(reader)?;
        let firing: Vec<Alert> = outbox.firing().cloned().collect();

        let RestoredDetector { mut detector, events_replayed, alive_at } = restore_detector(reader, &config, now)?;
        let in_journal = |alert: &Alert| Alert { source: journal_names.in_journal(&alert.source), ..alert.clone() };
        detector.adopt(&firing.iter().map(in_journal).collect::<Vec<_>>());
        let incidents = Incidents::load(reader, &firing, |name| journal_names.in_config(name))?;
        let mut totals = Totals::load(&config.metrics, reader, now)?;
        totals.set_alerts(firing.iter());
        let saved_throttles = reader.record(Record::Setting, setting::THROTTLES)?.unwrap_or_default();

        let mut engine = Self {
            config_error: None,
            key,
            seal_key,
            queue_mask: QueueMask::new(classifier_of(&config), key).with_value_key(seal_key.value_key()),
            now: alive_at,
            totals,
            detector,
            incidents,
            replays_copied_until: reader.record(Record::Setting, setting::REPLAYS_COPIED_UNTIL)?.unwrap_or(alive_at),
            outbox,
            throttles: Controller::new(&config.throttle, &config.detect, saved_throttles, &firing),
            // This differs from any revision that a waiting producer got before the restart.
            throttle_revision: now.millis() as u64,
            replays: Runs::load(reader)?,
            recoveries: Recoveries::load(reader)?,
            halted_replays: reader.record(Record::Setting, setting::HALTED_REPLAYS)?.unwrap_or_default(),
            last_digest_at: reader.record(Record::Setting, setting::LAST_DIGEST_AT)?,
            sources: sources.into_iter().map(|source| (source.name.clone(), source)).collect(),
            journal_names,
            services: services.into_iter().map(|service| (service.name.clone(), service)).collect(),
            resolved: reader.records(Record::Resolved)?.into_iter().collect(),
            recent_deaths: RecentDeaths::load(reader, now)?,
            pushes: PushState::load(reader)?,
            depths: DepthLog::default(),
            upkeep: Upkeep::new(events_replayed, now),
            config,
            ledger,
        };
        engine.load_cursors_and_names()?;
        engine.adopt_alerts_without_incident();
        Ok(engine)
    }

    /// Marks the sources that have left the config as removed, and registers the others.
    fn configure_sources(&mut self, brokers: &BTreeMap<Name, &str>) {
        for name in self.sources.keys().cloned().collect::<Vec<_>>() {
            if name != PUSH && !brokers.contains_key(&name) {
                self.set_source_status(&name, SourceStatus::Removed, None);
            }
        }
        for (name, broker) in brokers {
            self.register_source(name, broker);
        }
        self.register_source(&PUSH.into(), "HTTP");
        self.set_source_status(&PUSH.into(), SourceStatus::Up, None);
    }

    fn register_source(&mut self, name: &Name, broker: &str) {
        if !self.sources.contains_key(name) {
            let mut source = SourceState::new(name.clone(), self.now);
            source.journal_name = self.journal_name_for(name);
            self.sources.insert(name.clone(), source);
            self.journal_names = JournalNames::of(self.sources.values());
        }
        let source = self.sources.get_mut(name).expect("it was just inserted");
        source.broker = broker.into();
        source.address = self.config.sources.get(name).and_then(BrokerAddress::of);
        self.ledger.writes.put(Record::Source, name, source);
        if source.status == SourceStatus::Removed {
            self.set_source_status(name, SourceStatus::Starting, None);
        }
    }
}

pub(super) fn classifier_of(config: &Config) -> Classifier {
    Classifier::new(&config.causes).expect("the rules were validated when the config was loaded")
}

fn load_or_create_hash_key(ledger: &mut Ledger) -> Result<HashKey, LedgerError> {
    if let Some(key) = ledger.read().record(Record::Setting, setting::HASH_KEY)? {
        return Ok(HashKey(key));
    }
    let mut key = [0; 16];
    getrandom::fill(&mut key).expect("the system provides random bytes");
    ledger.writes.put(Record::Setting, setting::HASH_KEY, &key);
    Ok(HashKey(key))
}

/// Loads the detector's checkpoint, and shows it the events after that. With no checkpoint, it shows it all events.
fn restore_detector(ledger: &Reader, config: &Config, now: Time) -> Result<RestoredDetector, LedgerError> {
    let mut restored = RestoredDetector {
        detector: Detector::new(&config.detect),
        events_replayed: 0,
        alive_at: ledger.record(Record::Setting, setting::ALIVE_AT)?.unwrap_or(now),
    };
    let mut position = 0;
    if let Some((covered, state)) = ledger.checkpoint()? {
        match Detector::from_checkpoint(&config.detect, &state) {
            Ok(detector) => {
                restored.detector = detector;
                position = covered;
            }
            Err(error) => warn!(
                "cannot restore the detector's checkpoint: {error}. It learns again from the events that the ledger still has"
            ),
        }
    }
    // The alerts that these events raise were committed together with them, so they are ignored here.
    let mut ignored_alerts = Vec::new();
    loop {
        let events = ledger.events(&mut position, i64::MAX)?;
        let Some(last) = events.last() else { break };
        for event in &events {
            restored.detector.handle(event, &mut ignored_alerts);
        }
        ignored_alerts.clear();
        restored.alive_at = restored.alive_at.max(last.seen_at);
        restored.events_replayed += events.len();
    }
    restored.detector.advance(restored.alive_at, &mut ignored_alerts);
    Ok(restored)
}
