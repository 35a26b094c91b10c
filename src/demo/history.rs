//! Simulates the shop's last week on a virtual clock, so that the demo starts with real baselines and charts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;

use super::shop::{OUTAGE, SEND_EMAIL, SERVICES};
use super::simulation::{Breakage, Simulation};
use super::{SOURCE, deploy};
use crate::causes::Classifier;
use crate::config::Config;
use crate::engine::Engine;
use crate::intake::Intake;
use crate::model::{Name, Span, Time};
use crate::sources::{Batch, Feed, Known, SourceError, Store};

/// The length of the history. It fills the chart of a week, and more would only delay the start.
const MINUTES: i64 = 8 * 1440;
/// The minutes between harmless deploys. The number is not round, so that they fall at different times of day.
const DEPLOY_EVERY: i64 = 610;
/// When the mail server was down, in minutes before the present.
const OUTAGE_MINUTES_AGO: std::ops::Range<i64> = 270..290;
/// For how many minutes before the story the shop has no everyday failures. One of those just before a
/// scripted problem would look like its start.
const CALM_MINUTES: i64 = 30;

/// A store that only collects a feed's batches, since no engine thread is running yet.
#[derive(Default)]
struct BatchBuffer(Mutex<Vec<Batch>>);

#[async_trait]
impl Store for BatchBuffer {
    async fn commit(&self, _: &Name, batch: Batch) -> Result<(), SourceError> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(batch);
        Ok(())
    }

    async fn saved(&self, _: &Name) -> Result<BTreeMap<String, String>, SourceError> {
        Ok(BTreeMap::new())
    }

    async fn known(&self, _: &Name, _: Time) -> Result<Known, SourceError> {
        Ok(Known::default())
    }
}

/// Returns an engine that has seen the history, and the shop as it is at the end of it.
pub async fn simulate(config: &Config) -> anyhow::Result<(Engine, Simulation)> {
    let present = Time::now();
    let source = Name::from(SOURCE);
    let start = present - Span::from_mins(MINUTES);
    // There are no receivers yet, so that the history pages nobody.
    let config = Arc::new(Config { receivers: BTreeMap::new(), ..config.clone() });
    let classifier = Classifier::new(&config.causes)?;
    let mut engine = Engine::open(config.clone(), start)?;
    engine.configure(config, &BTreeMap::from([(source.clone(), "a simulated broker")]), &classifier.method())?;

    let buffer = Arc::new(BatchBuffer::default());
    let mut feed = Feed::new(source.clone(), buffer.clone(), Intake::new(classifier), engine.hash_key(), start);
    let mut simulation = Simulation::new(start);
    feed.up();
    for ago in (0..MINUTES).rev() {
        let now = present - Span::from_mins(ago);
        let outage = Breakage { job_type: SEND_EMAIL, error: &OUTAGE, share: 0.03 };
        simulation.breakage = OUTAGE_MINUTES_AGO.contains(&ago).then_some(outage);
        simulation.is_story_running = ago < CALM_MINUTES;
        simulation.run(now, Span::from_mins(15), &mut feed);
        if ago % 10 == 0 {
            simulation.staff_round(&mut feed);
        }
        feed.commit().await?;
        engine.advance(now, None);
        for batch in buffer.0.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            engine.ingest(&source, batch);
        }
        if ago % DEPLOY_EVERY == DEPLOY_EVERY - 1 {
            let turn = ago / DEPLOY_EVERY;
            let services = SERVICES.len() as i64;
            let service = SERVICES[(turn % services) as usize];
            let version = format!("2.3.{}", 9 - turn / services);
            engine.push(vec![deploy(service, &version)], None);
        }
    }
    engine.commit();
    Ok((engine, simulation))
}
