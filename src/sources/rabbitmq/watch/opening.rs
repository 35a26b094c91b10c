//! Creates and binds the taps of one vhost, and starts to read them. A tap is a queue of dlqd's own that copies the
//! bindings of a dead letter queue (DLQ).
//!
//! Each step is taken for all taps at once, each on its own channel. So the number of round trips does not grow with
//! the number of taps, and a refusal affects only one of them.

use std::collections::BTreeSet;

use amq_protocol::protocol::AMQPClass;
use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::placement::{Fit, TapPlacement};
use super::plan::{TapPlan, WantedTap};
use super::tap::{self, Tap, TapLifetime, TapStart};
use super::vhost::VhostWatcher;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::rabbitmq::amqp::{CONTROL, Channel, ChannelEvent, QueueCounts, Requests, methods};
use crate::sources::rabbitmq::management::Management;
use crate::sources::rabbitmq::quoted;
use crate::sources::rabbitmq::topology::{Binding, QueueType, RabbitQueue, Vhost};

/// How many polls pass before a refused tap is tried again. The broker logs each refusal as an error.
const POLLS_AFTER_REFUSAL: u8 = 6;
/// How many taps are declared at once on a cluster. More would be faster, but each one starts a Raft cluster.
const PARALLEL_DECLARES: usize = 16;

/// The names of the taps that this poll tried to remove. The vhost's snapshot is older, and still lists them.
pub struct Departures {
    pub unwanted: BTreeSet<String>,
    pub deleted: BTreeSet<String>,
}

/// A tap that dlqd is about to read.
struct Opening<'a> {
    dlq: &'a RabbitQueue,
    tap: Tap,
    /// The requests that make the queue ready, before its bindings are set.
    preparation: Vec<AMQPClass>,
    /// The bindings that the queue has now.
    bound: &'a [Binding],
}

impl VhostWatcher {
    /// Opens each planned tap that dlqd is not reading yet, and updates the bindings of the others.
    pub(super) async fn open_taps(&mut self, plans: &[TapPlan<'_>], departures: &Departures) {
        let vhost = self.state.vhost.clone();
        let mut missing = Vec::new();
        let mut tapped = Vec::new();
        let mut rebinds = Vec::new();
        for plan in plans {
            let Some(dlq) = self.state.dlqs.get_mut(&plan.dlq.name) else { continue };
            dlq.polls_until_retry = dlq.polls_until_retry.saturating_sub(1);
            match (&plan.tap, &mut dlq.tap) {
                (None, _) => dlq.tap_failure = None,
                (Some(_), Some(tap)) if departures.unwanted.contains(&tap.name) => {}
                (Some(wanted), Some(tap)) => {
                    // The broker's list is the truth, because deleting an exchange also deletes its bindings.
                    let bound = vhost.queues.get(&tap.name).map_or(&tap.bindings, |listed| &listed.bindings);
                    let methods = rebind(&tap.name, bound, &wanted.bindings);
                    tapped.push(plan.dlq);
                    rebinds.push(Requests { channel: tap.channel, methods });
                    tap.bindings = wanted.bindings.clone();
                }
                (Some(wanted), None) if dlq.polls_until_retry == 0 => missing.push((plan.dlq, wanted)),
                (Some(_), None) => {}
            }
        }
        self.rebind_taps(&tapped, &rebinds).await;
        if missing.is_empty() {
            return;
        }
        if let Err(error) = self.connect().await {
            for (dlq, _) in missing {
                self.fail_tap(dlq, &SourceError::Unavailable(error.to_string()));
            }
            return;
        }
        let openings = self.prepare_taps(&vhost, &missing, departures).await;
        self.start_reading(openings).await;
    }

    /// Starts to read the taps that are about to be removed and still hold uncounted copies, such as those that an
    /// older release left on a cluster. They are unbound first.
    pub(super) async fn resume_for_draining(&mut self, plans: &[TapPlan<'_>], retiring: &BTreeSet<String>) {
        let vhost = self.state.vhost.clone();
        let owner_mark = tap::owner_mark(&self.state.feed);
        let mut openings = Vec::new();
        for plan in plans {
            let dlq = self.state.dlqs.get(&plan.dlq.name);
            if !dlq.is_some_and(|dlq| dlq.tap.is_none() && dlq.cursor.tap_is_uncounted) {
                continue;
            }
            let mut listed = retiring.iter().filter_map(|name| vhost.queues.get(name));
            let Some(old) = listed.find(|old| old.is_running() && tap::watched_queue(old) == plan.dlq.name) else {
                continue;
            };
            let Some(lifetime) = tap::lifetime_if_own(&old.name, &owner_mark) else { continue };
            let tap = unopened_tap(old.name.clone(), lifetime, old.kind, Vec::new(), TapStart::Resumed);
            openings.push(Opening { dlq: plan.dlq, tap, preparation: Vec::new(), bound: &old.bindings });
        }
        self.start_reading(openings).await;
    }

    /// Changes the bindings of taps that are being read. `rebinds` has the requests for each of the `dlqs`.
    async fn rebind_taps(&mut self, dlqs: &[&RabbitQueue], rebinds: &[Requests]) {
        // A refusal makes the state forget the tap, so the names are taken first.
        let exclusive_taps = self.state.taps().filter(|tap| !tap.lifetime.outlives_connection());
        let exclusive_names: HashMap<_, _> = exclusive_taps.map(|tap| (tap.channel, tap.name.clone())).collect();
        let all_replies = self.call_all(rebinds).await;
        let mut deletions = Vec::new();
        for ((dlq, requests), replies) in dlqs.iter().zip(rebinds).zip(all_replies) {
            let Some(refusal) = replies.refusal else { continue };
            self.fail_tap(dlq, &refusal);
            // The next try makes an exclusive tap with a new name, so this one would never be read again.
            if let Some(name) = exclusive_names.get(&requests.channel) {
                deletions.push(vec![methods::delete_queue(name)]);
            }
        }
        self.call_each(deletions).await;
    }

    /// Works out what each missing tap needs. On a cluster it also declares the new ones, each on its own node.
    async fn prepare_taps<'a>(
        &mut self,
        vhost: &'a Vhost,
        missing: &[(&'a RabbitQueue, &WantedTap<'_>)],
        departures: &Departures,
    ) -> Vec<Opening<'a>> {
        let management = self.source.management.clone();
        let mut openings = Vec::new();
        let mut declares = Vec::new();
        for &(dlq, wanted) in missing {
            let name = self.state.tap_name(dlq, wanted.lifetime);
            let queue_type = wanted.placement.queue_type();
            let tap = unopened_tap(name.clone(), wanted.lifetime, queue_type, wanted.bindings.clone(), TapStart::New);
            let mut opening = Opening { dlq, tap, preparation: Vec::new(), bound: &[] };
            let existing = if departures.deleted.contains(&name) { None } else { vhost.queues.get(&name) };
            if let Some(obstacle) = obstacle(vhost, existing, wanted.placement, departures) {
                self.fail_tap(dlq, &SourceError::Unavailable(obstacle));
            } else if let Some(existing) = existing {
                let is_uncounted = self.state.dlqs.get(&dlq.name).is_some_and(|dlq| dlq.cursor.tap_is_uncounted);
                opening.resume(existing, is_uncounted);
                openings.push(opening);
            } else if wanted.placement == TapPlacement::SingleNode {
                let arguments = tap::arguments(vhost, &dlq.name, wanted.placement, wanted.lifetime);
                let is_durable = wanted.lifetime.outlives_connection();
                opening.preparation.push(methods::declare_queue(&name, is_durable, &arguments));
                openings.push(opening);
            } else {
                declares.push(declare_in_cluster(&management, vhost, opening, wanted.placement));
            }
        }
        let declared: Vec<_> = stream::iter(declares).buffer_unordered(PARALLEL_DECLARES).collect().await;
        for (opening, fit) in declared {
            match fit {
                Err(error) => self.fail_tap(opening.dlq, &error),
                Ok(Fit::Unsafe) => {
                    self.call_each(vec![vec![methods::delete_queue(&opening.tap.name)]]).await;
                    let problem = "the broker put the tap on other nodes than this queue: if a policy sets a leader \
                                   locator, start its pattern with ^(?!dlqd\\.)";
                    self.fail_tap(opening.dlq, &SourceError::Refused(problem.into()));
                }
                Ok(fit) => {
                    if let Some(dlq) = self.state.dlqs.get_mut(&opening.dlq.name) {
                        dlq.can_choose_leader = fit == Fit::Good;
                    }
                    openings.push(opening);
                }
            }
        }
        openings
    }

    /// Gives each tap a channel, prepares and binds it, and then consumes from it.
    async fn start_reading(&mut self, openings: Vec<Opening<'_>>) {
        let mut free_channels = self.free_channels(openings.len()).into_iter();
        let mut with_channel = Vec::new();
        for mut opening in openings {
            let Some(channel) = free_channels.next() else {
                let problem = "each tap needs a channel, and the broker's channel_max allows no more";
                self.fail_tap(opening.dlq, &SourceError::Unavailable(problem.into()));
                continue;
            };
            opening.tap.channel = channel;
            with_channel.push(opening);
        }
        let setups: Vec<_> = with_channel.iter().map(Opening::setup_requests).collect();
        let mut ready = Vec::new();
        let mut abandoned = Vec::new();
        for (mut opening, replies) in with_channel.into_iter().zip(self.call_all(&setups).await) {
            let counts = replies.into_last().map(QueueCounts::from).and_then(require_no_consumer);
            match counts {
                Ok(counts) => {
                    opening.tap.backlog = counts.ready;
                    ready.push(opening);
                }
                Err(error) => {
                    self.fail_tap(opening.dlq, &error);
                    if opening.tap.start == TapStart::New && opening.tap.lifetime != TapLifetime::Durable {
                        abandoned.push(vec![methods::delete_queue(&opening.tap.name)]);
                    }
                }
            }
        }
        self.call_each(abandoned).await;
        self.consume(ready).await;
    }

    async fn consume(&mut self, openings: Vec<Opening<'_>>) {
        // The consumer is exclusive, so that a copy of the data folder cannot take half of the deliveries.
        let consume = |Opening { tap, .. }: &Opening<'_>| Requests {
            channel: tap.channel,
            methods: vec![methods::consume(&tap.name, true, &Value::Null)],
        };
        let requests: Vec<_> = openings.iter().map(consume).collect();
        let dlqs: Vec<_> = openings.iter().map(|opening| opening.dlq).collect();
        let mut waiting: HashMap<_, _> = openings.into_iter().map(|opening| (opening.tap.channel, opening)).collect();
        // Deliveries follow right behind the broker's reply, so each tap is registered as soon as its reply arrives.
        let all_replies = self
            .call_all_observed(&requests, &mut |state, channel, event| {
                if let ChannelEvent::Reply(_) = event
                    && let Some(Opening { dlq, tap, .. }) = waiting.remove(&channel)
                {
                    state.add_tap(&dlq.name, tap);
                }
            })
            .await;
        for (dlq, replies) in dlqs.into_iter().zip(all_replies) {
            if let Some(refusal) = replies.refusal {
                self.fail_tap(dlq, &refusal);
            }
        }
    }

    fn free_channels(&self, count: usize) -> Vec<Channel> {
        let Some(connection) = &self.connection else { return Vec::new() };
        (CONTROL + 1..=connection.last_channel).filter(|&channel| !connection.is_open(channel)).take(count).collect()
    }

    /// Records why a DLQ has no tap, for the log and for `dlqd status`.
    fn fail_tap(&mut self, queue: &RabbitQueue, error: &SourceError) {
        let reason = match error {
            SourceError::Denied(refusal) => self.explain_refusal(queue, refusal),
            other => other.to_string(),
        };
        self.state.dlq_names.retain(|_, name| *name != queue.name);
        let Some(dlq) = self.state.dlqs.get_mut(&queue.name) else { return };
        if matches!(error, SourceError::Denied(_) | SourceError::Refused(_)) {
            dlq.polls_until_retry = POLLS_AFTER_REFUSAL;
        }
        dlq.on_tap_failed(reason, Time::now());
    }

    /// Names the missing permission. The broker's own text is not used, because it holds a tap's random name.
    fn explain_refusal(&self, dlq: &RabbitQueue, refusal: &str) -> String {
        let user = quoted(&self.source.settings.watcher.username);
        let exchanges: BTreeSet<_> = dlq.bindings.iter().map(|binding| binding.source.as_str()).collect();
        let exchanges = Vec::from_iter(exchanges).join(", ");
        let refused = if refusal.contains("'dlqd.") { "the tap itself" } else { "the exchange" };
        format!(
            "the user {user} is refused access to {refused}: \
             a tap needs configure, write and read on ^dlqd\\. and read on {exchanges}"
        )
    }
}

impl<'a> Opening<'a> {
    /// Takes over a tap that an earlier connection left. `is_uncounted` says whether its copies still need counting.
    fn resume(&mut self, existing: &'a RabbitQueue, is_uncounted: bool) {
        self.bound = &existing.bindings;
        if !is_uncounted {
            self.preparation.push(methods::purge(&self.tap.name));
            self.tap.start = TapStart::Purged;
        } else if self.tap.bindings.iter().all(|wanted| contains(self.bound, wanted)) {
            self.tap.start = TapStart::Resumed;
        } else {
            self.tap.start = TapStart::ResumedWithGap;
        }
    }

    /// The last request asks for the tap's counts.
    fn setup_requests(&self) -> Requests {
        let mut requests = self.preparation.clone();
        requests.extend(rebind(&self.tap.name, self.bound, &self.tap.bindings));
        requests.push(methods::prefetch(tap::PREFETCH));
        requests.push(methods::count(&self.tap.name));
        Requests { channel: self.tap.channel, methods: requests }
    }
}

/// Builds a tap that has no channel yet.
fn unopened_tap(
    name: String,
    lifetime: TapLifetime,
    queue_type: QueueType,
    bindings: Vec<Binding>,
    start: TapStart,
) -> Tap {
    Tap {
        name,
        lifetime,
        queue_type,
        channel: 0,
        bindings,
        start,
        backlog: 0,
        delivered: 0,
        last_delivery_at: None,
        unacked: None,
        empty_at: None,
    }
}

/// Returns why a tap cannot be opened at this poll. `existing` is the queue that already has the tap's name.
fn obstacle(
    vhost: &Vhost,
    existing: Option<&RabbitQueue>,
    placement: TapPlacement<'_>,
    departures: &Departures,
) -> Option<String> {
    match existing {
        Some(tap) if departures.unwanted.contains(&tap.name) => Some("its old tap could not be removed yet".into()),
        Some(tap) if !tap.is_running() => Some("its tap is down, or is electing a leader".into()),
        Some(_) => None,
        None if placement == TapPlacement::SingleNode => None,
        // A tap that is made now would start with a replica missing, or could not be made at all.
        None => {
            let stopped = vhost.nodes.iter().find(|node| !node.running)?;
            Some(format!("a new tap waits until every node runs, and {} does not", stopped.name))
        }
    }
}

/// Declares a tap from the node that its placement names, and checks where the broker put it. It is not bound yet.
async fn declare_in_cluster<'a>(
    management: &Management,
    vhost: &Vhost,
    opening: Opening<'a>,
    placement: TapPlacement<'_>,
) -> (Opening<'a>, Result<Fit, SourceError>) {
    let arguments = tap::arguments(vhost, &opening.dlq.name, placement, opening.tap.lifetime);
    let node = placement.node().unwrap_or_default();
    let declared = management.declare_queue_on(node, &vhost.name, &opening.tap.name, arguments).await;
    let fit = declared.map(|tap| placement.fit(vhost, opening.dlq, &tap));
    (opening, fit)
}

/// A quorum queue ignores a request to be the only consumer, so dlqd checks that itself.
fn require_no_consumer(counts: QueueCounts) -> Result<QueueCounts, SourceError> {
    if counts.consumers > 0 {
        let problem = "its tap still has another reader: a lost connection, or a dlqd with a copy of this data folder";
        return Err(SourceError::Unavailable(problem.into()));
    }
    Ok(counts)
}

/// Returns the requests that change a tap's bindings from `bound` to `wanted`.
fn rebind(tap: &str, bound: &[Binding], wanted: &[Binding]) -> Vec<AMQPClass> {
    let unbinds = bound.iter().filter(|old| !contains(wanted, old)).map(|old| methods::unbind(tap, old));
    let binds = wanted.iter().filter(|new| !contains(bound, new)).map(|new| methods::bind(tap, new));
    unbinds.chain(binds).collect()
}

fn contains(bindings: &[Binding], binding: &Binding) -> bool {
    bindings.iter().any(|other| other.same_as(binding))
}
