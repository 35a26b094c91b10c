//! The demo's story, in two acts: a bad deploy that is rolled back, and a database outage that heals itself.
//!
//! Each step waits until dlqd has reacted to the one before, so the story is the same on a slow machine.

use std::time::Duration;

use tokio::time::sleep;

use super::shop::{BUG, CHARGE, JOB_TYPES};
use super::simulation::Breakage;
use super::source::SimulatedBroker;
use super::terminal::narrate;
use super::{POLICY, deploy};
use crate::engine::{Engine, EngineHandle, Pushed, Stopped};
use crate::model::{Deploy, Fact, Globs, Name};

const BAD_VERSION: &str = "2.4.0";
const GOOD_VERSION: &str = "2.3.9";
/// The shortest time for which each problem lasts. It lets a visitor read the alert while the problem is still there.
const BAD_DEPLOY_LASTS: Duration = Duration::from_secs(14);
const OUTAGE_LASTS: Duration = Duration::from_secs(8);
/// The pause between steps. It lets the terminal show one step's messages before the next step begins.
const PAUSE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Story<'a> {
    pub engine: &'a EngineHandle,
    pub broker: &'a SimulatedBroker,
    /// The address of the demo's page.
    pub page: &'a str,
}

impl Story<'_> {
    pub async fn play(&self) -> Result<(), Stopped> {
        sleep(3 * PAUSE).await;
        self.bad_deploy().await?;
        sleep(3 * PAUSE).await;
        self.database_outage().await?;
        self.broker.simulation().is_story_running = false;
        narrate("DEMO", "The demo goes on serving until Ctrl-C.");
        Ok(())
    }

    async fn bad_deploy(&self) -> Result<(), Stopped> {
        let service = JOB_TYPES[CHARGE].queue;
        narrate("DEPLOY", &format!("{service} {BAD_VERSION} goes out"));
        self.announce(deploy(service, BAD_VERSION)).await?;
        sleep(PAUSE).await;
        self.broker.simulation().breakage = Some(Breakage { job_type: CHARGE, error: &BUG, share: 1.0 });
        sleep(BAD_DEPLOY_LASTS).await;
        self.wait_until(|engine| !engine.throttles().leases(engine.now()).is_empty()).await?;

        narrate("DEPLOY", &format!("{service} is rolled back to {GOOD_VERSION}"));
        self.announce(deploy(service, GOOD_VERSION)).await?;
        self.broker.simulation().breakage = None;
        self.broker.simulation().retry_one();
        self.wait_until(is_calm).await?;
        narrate("DEMO", "The bad deploy is over. No policy covers its dead letters, so they wait for you.");
        narrate("", &format!("Open their cause at {}/ and replay them in stages.", self.page));
        Ok(())
    }

    async fn database_outage(&self) -> Result<(), Stopped> {
        // It names no queues, so its time is all that speaks for it.
        let storefront =
            Deploy { service: "storefront".into(), version: "5.1.0".into(), queues: Globs::default(), url: None };
        narrate("DEPLOY", "storefront 5.1.0 goes out. It is harmless");
        self.announce(Pushed { at: None, fact: Fact::Deploy(storefront) }).await?;
        sleep(PAUSE).await;
        narrate("OUTAGE", "The orders database goes down");
        self.broker.simulation().is_database_down = true;
        sleep(OUTAGE_LASTS).await;
        let affected = JOB_TYPES.iter().filter(|job| job.database_error.is_some()).count();
        self.wait_until(move |engine| engine.outbox().firing().count() >= affected).await?;
        let incident = self.engine.call(|engine| open_incident(engine)).await?.unwrap_or_default();

        narrate("OUTAGE", "The database is back");
        self.broker.simulation().is_database_down = false;
        let has_result = |engine: &Engine| engine.recoveries().counts(&POLICY.into()).results.iter().any(|it| *it > 0);
        self.wait_until(move |engine| has_result(engine) && is_calm(engine)).await?;
        narrate("DEMO", "The outage was one incident, and a replay policy has cleaned up after it.");
        narrate("", &format!("Its page is {}/incident?id={incident}", self.page));
        narrate("", &format!("To see who was affected: dlqd letters --incident {incident} --by customer"));
        Ok(())
    }

    async fn announce(&self, deploy: Pushed) -> Result<(), Stopped> {
        self.engine.call(move |engine| _ = engine.push(vec![deploy], None)).await
    }

    /// Waits until the engine's state passes `test`, and the terminal has had every message up to then.
    async fn wait_until(&self, test: impl Fn(&Engine) -> bool + Copy + Send + 'static) -> Result<(), Stopped> {
        while !self.engine.call(move |engine| test(engine)).await? {
            sleep(POLL_INTERVAL).await;
        }
        while self.engine.call(|engine| engine.outbox().health().iter().any(|it| it.waiting > 0)).await? {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// Whether no alert fires and no throttle is in force.
fn is_calm(engine: &Engine) -> bool {
    engine.outbox().firing().next().is_none() && engine.throttles().leases(engine.now()).is_empty()
}

fn open_incident(engine: &Engine) -> Option<Name> {
    engine.incidents().iter().find(|incident| incident.is_open()).map(|incident| incident.id.clone())
}
