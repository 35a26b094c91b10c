//! Starting from what the ledger holds, and applying a config.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::deploys::Service;
use super::depths::DepthLog;
use super::duplicates::RecentDeaths;
use super::push::PushState;
use super::sources::SourceState;
use super::upkeep::Upkeep;
use super::{Engine, setting};
use crate::alerts::{Outbox, ReceiverKind};
use crate::config::Config;
use crate::detect::Detector;
use crate::intake::HashKey;
use crate::ledger::{Ledger, LedgerError, OpenError, Record};
use crate::measures::Totals;
use crate::model::{Alert, Fact, Name, PUSH, SourceStatus, Time};
use crate::replay::Runs;
use crate::throttle::Controller;

impl Engine {
    /// Call `configure` next.
    pub fn open(config: Arc<Config>, now: Time) -> Result<Self, OpenError> {
        let folder = config.ledger.data_dir.clone();
        Self::load(Ledger::open(&folder)?, config, now).map_err(|error| error.on_opening(&folder))
    }

    fn load(mut ledger: Ledger, config: Arc<Config>, now: Time) -> Result<Self, LedgerError> {
        let key = ledger.read().record(Record::Setting, setting::HASH_KEY)?.unwrap_or_else(|| {
            let mut key = [0; 16];
            getrandom::fill(&mut key).expect("the system provides random bytes");
            ledger.writes.put(Record::Setting, setting::HASH_KEY, &key);
            key
        });
        let reader = ledger.read();
        let outbox = Outbox::load(reader)?;
        let firing: Vec<Alert> = outbox.firing().cloned().collect();
        let mut alive_at = reader.record(Record::Setting, setting::ALIVE_AT)?.unwrap_or(now);

        // The alerts that these events raised were committed with them, so they are not raised again.
        let restored =
            reader.checkpoint()?.and_then(|(seq, state)| Some((seq, Detector::restore(&config.detect, &state)?)));
        let (mut seq, mut detector) = restored.unwrap_or_else(|| (0, Detector::new(&config.detect)));
        let mut replayed = 0;
        while let events @ [.., last] = &reader.events(&mut seq, i64::MAX)?[..] {
            events.iter().for_each(|event| detector.handle(event, &mut Vec::new()));
            alive_at = alive_at.max(last.seen_at);
            replayed += events.len();
        }
        detector.advance(alive_at, &mut Vec::new());
        detector.adopt(&firing);

        let mut sources: BTreeMap<Name, SourceState> = BTreeMap::new();
        sources.extend(reader.records(Record::Source)?.into_iter().map(|it: SourceState| (it.name.clone(), it)));
        for (source, key, value) in reader.records::<(Name, String, String)>(Record::Cursor)? {
            sources.entry(source).and_modify(|source| _ = source.cursors.insert(key, value));
        }
        let saved = reader.record(Record::Setting, setting::THROTTLES)?.unwrap_or_default();
        let mut engine = Self {
            totals: Totals::load(&config.metrics, reader, now)?,
            throttles: Controller::new(&config.throttle, &config.detect, saved, &firing),
            services: reader.records(Record::Service)?.into_iter().map(|it: Service| (it.name.clone(), it)).collect(),
            resolved: reader.records(Record::Resolved)?.into_iter().collect(),
            recent_deaths: RecentDeaths::load(reader, now)?,
            pushes: PushState::load(reader)?,
            depths: DepthLog::default(),
            upkeep: Upkeep::new(replayed, now),
            replays: Runs::load(reader)?,
            config_error: None,
            key: HashKey(key),
            now: alive_at,
            // Never what an earlier run gave a producer that is still waiting.
            throttle_revision: now.millis() as u64,
            ledger,
            outbox,
            config,
            detector,
            sources,
        };
        engine.totals.set_alerts(firing.iter());
        for name in engine.sources.keys().cloned().collect::<Vec<_>>() {
            engine.set_source_status(&name, SourceStatus::Starting, None);
        }
        let set_back = (now < alive_at).then(|| now.millis() - alive_at.millis());
        engine.advance(now, set_back);
        Ok(engine)
    }

    /// `brokers` names each source to watch and its kind; `grouping` is the classifier's method.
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
        self.outbox.reconfigure(config.routing());
        self.config = config;

        let push = Name::from(PUSH);
        for name in self
            .sources
            .keys()
            .filter(|name| **name != push && !brokers.contains_key(*name))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.set_source_status(&name, SourceStatus::Removed, None);
        }
        for (name, broker) in brokers.iter().chain([(&push, &"HTTP")]) {
            let source = self.sources.entry(name.clone()).or_insert_with(|| SourceState::new(name.clone(), self.now));
            source.broker = (*broker).into();
            self.ledger.writes.put(Record::Source, name, source);
            if source.status == SourceStatus::Removed {
                self.set_source_status(name, SourceStatus::Starting, None);
            }
        }
        self.set_source_status(&push, SourceStatus::Up, None);

        let before: Option<String> = self.ledger.read().record(Record::Setting, setting::GROUPING)?;
        if before.is_some_and(|before| before != grouping) {
            self.note(&push, Fact::Regrouped);
            self.carry_over_to_new_causes()?;
        }
        self.ledger.writes.put(Record::Setting, setting::GROUPING, &grouping);
        Ok(())
    }
}
