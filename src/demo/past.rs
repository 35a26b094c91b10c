//! Lives through the shop's last week on a virtual clock, so that baselines and charts are real.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;

use super::shop::{OUTAGE, SEND_EMAIL, SERVICES};
use super::world::World;
use super::{SOURCE, deploy};
use crate::causes::Classifier;
use crate::config::Config;
use crate::engine::Engine;
use crate::intake::Intake;
use crate::model::{Name, Span, Time};
use crate::sources::{Batch, Feed, Known, SourceError, Store};

const MINUTES: i64 = 8 * 1440;
const DEPLOY_EVERY: i64 = 610;
/// In minutes before the present.
const OUTAGE_SPELL: std::ops::Range<i64> = 270..290;

/// Holds batches for the caller to hand to the engine.
#[derive(Default)]
struct Relay(Mutex<Vec<Batch>>);

#[async_trait]
impl Store for Relay {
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

pub async fn live(config: &Config) -> anyhow::Result<(Engine, World)> {
    let present = Time::now();
    let source = Name::from(SOURCE);
    let start = present - Span::from_mins(MINUTES);
    // Nobody is paged for what is long over.
    let config = Arc::new(Config { receivers: BTreeMap::new(), ..config.clone() });
    let classifier = Classifier::new(&config.causes)?;
    let mut engine = Engine::open(config.clone(), start)?;
    engine.configure(config, &BTreeMap::from([(source.clone(), "a simulated broker")]), &classifier.method())?;

    let relay = Arc::new(Relay::default());
    let mut feed = Feed::new(source.clone(), relay.clone(), Intake::new(classifier), engine.hash_key(), start);
    let mut world = World::new(start);
    feed.up();
    for ago in (0..MINUTES).rev() {
        let now = present - Span::from_mins(ago);
        world.trouble = OUTAGE_SPELL.contains(&ago).then_some((SEND_EMAIL, &OUTAGE, 0.03));
        world.run(now, Span::from_mins(15), &mut feed);
        if ago % 10 == 0 {
            world.tidy(&mut feed);
        }
        feed.commit().await?;
        engine.advance(now, None);
        for batch in relay.0.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            engine.ingest(&source, batch);
        }
        if ago % DEPLOY_EVERY == DEPLOY_EVERY - 1 {
            let turn = ago / DEPLOY_EVERY;
            let services = SERVICES.len() as i64;
            engine.push(
                vec![deploy(SERVICES[(turn % services) as usize], &format!("2.3.{}", 9 - turn / services))],
                None,
            );
        }
    }
    engine.commit();
    Ok((engine, world))
}
