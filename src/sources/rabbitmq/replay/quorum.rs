//! Takes planned messages from the head of a quorum dead letter queue (DLQ).
//!
//! `quorum_plan` decides whether each message belongs to the plan. At the first one that may not, the run stops.
//! A quorum queue drops a message that is read and given back more often than its delivery limit allows. So this file
//! reads as few messages as it can, and moves one that is near the limit to the tail, where its count starts again.

use std::collections::VecDeque;
use std::time::Duration;

use super::publisher::Outgoing;
use super::quorum_plan::{Landmark, MessageTraits, QuorumPlan};
use super::scope::ReplayScope;
use super::sending::{Admission, FORMAT_CHANGED, FoundItem, Removal, RemovalCall, WINDOW};
use super::survey::SurveyFindings;
use super::{RabbitReplayer, outgoing};
use crate::model::Time;
use crate::sources::rabbitmq::amqp::{AmqpMessage, DELIVERY_COUNT, Property, methods};
use crate::sources::rabbitmq::letter::ParsedLetter;
use crate::sources::rabbitmq::peek::{self, READING};
use crate::sources::rabbitmq::topology::BrokerVersion;
use crate::sources::{Delivery, Item, SourceError};

/// With a lower delivery limit, messages go one at a time. A crash costs a delivery to every message that is held.
const LOWEST_LIMIT_FOR_WINDOWS: u64 = 10;
/// From RabbitMQ 4 on, a message with a higher priority than this overtakes others in a quorum queue.
const NORMAL_PRIORITY: u8 = 4;
/// How many times a plan reads the head again because the last one had to be moved to the tail.
const MAX_HEAD_READS: usize = 2 * WINDOW;
/// The most messages that are read in order to be given back together. More would use up deliveries of more messages.
const MAX_RETURNED: usize = 32;
/// A quorum queue takes messages back shortly after their channel has closed. This is how that is waited for.
const RETURN_POLL_INTERVAL: Duration = Duration::from_millis(25);
const RETURN_POLLS: u32 = 20;

/// A message that was read from the DLQ and is not acknowledged.
struct HeldMessage {
    message: AmqpMessage,
    traits: MessageTraits,
    /// Its place in the plan, or `None` if it may not belong to the plan.
    place: Option<u64>,
}

/// An item that is still to be taken, with its place in the plan.
struct DueItem<'a> {
    item: &'a Item,
    place: u64,
}

impl ReplayScope {
    fn delivery_limit(&self) -> Option<u64> {
        self.dlq().delivery_limit(self.vhost.version)
    }

    /// Returns how many messages of a quorum DLQ are moved at once.
    pub fn quorum_window(&self) -> usize {
        if self.delivery_limit().is_some_and(|limit| limit < LOWEST_LIMIT_FOR_WINDOWS) { 1 } else { WINDOW }
    }

    fn changed_error(&self) -> SourceError {
        SourceError::Refused(format!(
            "dlqd cannot tell whether the next message of {} is in the plan, so it left the rest in the queue. \
             Someone has removed messages since the plan was made, or holds them now: make a new plan",
            self.dlq().label
        ))
    }
}

impl RabbitReplayer {
    /// Reads the first message of the DLQ and gives it back. If there is one, it returns a new plan that starts
    /// with it, and what the message shows.
    pub(super) async fn start_quorum_plan(&mut self) -> Result<Option<(QuorumPlan, SurveyFindings)>, SourceError> {
        let label = self.scope.dlq().label.clone();
        if self.scope.delivery_limit() == Some(0) {
            return Err(SourceError::Refused(format!(
                "a plan must read the first message of {label}, and its delivery limit of 0 would drop that message"
            )));
        }
        for _ in 0..MAX_HEAD_READS {
            self.require_safe_read(None).await?;
            let mut held = VecDeque::new();
            self.read_into(&mut held, 1).await?;
            let Some(head) = held.front() else { return Ok(None) };
            let plan = QuorumPlan::new(fastrand::u64(..), head.traits, Time::now());
            let findings = self.examine_head(&head.message);
            if self.give_back(held).await? == 0 {
                return Ok(Some((plan, findings)));
            }
        }
        Err(SourceError::Refused(format!("the first messages of {label} are at their delivery limit: plan again")))
    }

    pub(super) async fn save_quorum_plan(&mut self, plan: &QuorumPlan) -> Result<(), SourceError> {
        self.quorum_plans.put(plan);
        self.quorum_plans.save(&mut self.feed, &self.scope.dlq().label);
        self.feed.commit_durably().await
    }

    pub(super) async fn take_from_quorum(&mut self, due: &[&Item], call: &mut RemovalCall) -> Result<(), SourceError> {
        let (mut plan, due) = self.find_plan(due)?;
        if plan.landmarks.is_empty() {
            return Err(self.scope.changed_error());
        }
        if call.removal == Removal::Send && plan.format_checksum != self.format_checksum() {
            return Err(SourceError::Refused(format!(
                "{} cannot be replayed: {FORMAT_CHANGED}",
                self.scope.dlq().label
            )));
        }
        // Whatever can fail is tried before the first read, because a failure after it costs a delivery.
        self.require_safe_read(plan.landmarks.first()).await?;
        if call.removal == Removal::Send {
            let scope = self.scope.clone();
            for target in scope.likely_targets() {
                self.publisher.prepare(&target.name, false).await?;
                self.targets.wait_for_room(&mut self.connection, target, 1).await?;
            }
        }
        let mut held = VecDeque::new();
        let result = self.move_from_head(&mut plan, due, &mut held, call).await;
        let given_back = self.give_back(held).await;
        match result {
            // The run would try again by itself, and each try costs a delivery. So it halts, unless only a new try
            // can clear up what happened to a window.
            Err(SourceError::Unavailable(why)) if !call.is_mid_window || self.publisher.was_refused() => {
                Err(SourceError::Refused(why))
            }
            result => result.and(given_back.map(drop)),
        }
    }

    /// Returns the plan that the items belong to, and the place of each.
    fn find_plan<'i>(&self, items: &[&'i Item]) -> Result<(QuorumPlan, VecDeque<DueItem<'i>>), SourceError> {
        let unknown = || {
            SourceError::Refused(format!(
                "this plan does not record which messages of {} it covers, because an earlier release made it or \
                 many newer plans have replaced it: make a new plan",
                self.scope.dlq().label
            ))
        };
        let mut plan = None;
        let mut due = VecDeque::new();
        for &item in items {
            let (id, place) = QuorumPlan::parse_locator(&item.locator).ok_or_else(unknown)?;
            plan = self.quorum_plans.get(id);
            due.push_back(DueItem { item, place });
        }
        Ok((plan.ok_or_else(unknown)?.clone(), due))
    }

    /// Moves one window after another. Whatever it leaves in `held` must be given back.
    async fn move_from_head(
        &mut self,
        plan: &mut QuorumPlan,
        mut due: VecDeque<DueItem<'_>>,
        held: &mut VecDeque<HeldMessage>,
        call: &mut RemovalCall,
    ) -> Result<(), SourceError> {
        self.read_landmarks(plan, held).await?;
        let head_place = held.front().and_then(|head| head.place);
        // The messages before the head left during a window that was never recorded. So did all of the last window.
        let was_last_window = plan.is_mid_window && plan.landmarks.last().is_some_and(|last| last.place == plan.size);
        let gone_before = match head_place {
            Some(place) if plan.is_mid_window => place,
            None if was_last_window => u64::MAX,
            _ => 0,
        };
        while let Some(gone) = due.pop_front_if(|due| due.place < gone_before) {
            call.other_answers.insert(gone.item.replay_id.clone(), Delivery::Unconfirmed);
        }
        while let Some(next) = due.front() {
            if held.front().and_then(|head| head.place) != Some(next.place) {
                return Err(self.scope.changed_error());
            }
            let size = self.fill_quorum_window(plan, &due, held, call).await?;
            plan.landmarks = landmarks(held);
            plan.is_mid_window = true;
            self.save_quorum_plan(plan).await?;

            let pairs = due.iter().zip(held.iter()).take(size);
            let window: Vec<_> =
                pairs.map(|(due, held)| FoundItem { item: due.item, message: &held.message }).collect();
            let moved = self.move_window(&window, call).await?;
            let mut was_moved = moved.iter();
            held.retain(|_| was_moved.next() != Some(&true));
            due.drain(..size);

            plan.landmarks = landmarks(held);
            plan.is_mid_window = false;
            self.quorum_plans.put(plan);
            self.quorum_plans.save(&mut self.feed, &self.scope.dlq().label);
            self.record_window(&moved, call).await?;
        }
        Ok(())
    }

    /// Reads the plan's landmarks from the head, and sorts them. If one is gone, it reads the message behind them too.
    async fn read_landmarks(
        &mut self,
        plan: &mut QuorumPlan,
        held: &mut VecDeque<HeldMessage>,
    ) -> Result<(), SourceError> {
        let mut found = Vec::new();
        while found.len() < plan.landmarks.len() {
            self.read_into(held, 1).await?;
            let Some(message) = held.get_mut(found.len()) else { break };
            message.place = plan.place_of_landmark(message.traits, &found);
            let Some(place) = message.place else {
                message.place = found.iter().max().and_then(|last| plan.place_after(*last, message.traits));
                break;
            };
            found.push(place);
        }
        held.make_contiguous()[..found.len()].sort_by_key(|message| message.place);
        Ok(())
    }

    /// Reads the next window, and one more planned message to be the next landmark. Returns the window's size.
    /// The first held message is known to be the first due item.
    async fn fill_quorum_window(
        &mut self,
        plan: &mut QuorumPlan,
        due: &VecDeque<DueItem<'_>>,
        held: &mut VecDeque<HeldMessage>,
        call: &mut RemovalCall,
    ) -> Result<usize, SourceError> {
        let scope = self.scope.clone();
        match self.admit(&scope, &held[0].message, call).await? {
            Admission::Admitted => {}
            Admission::Full(target) => {
                return Err(SourceError::Unavailable(format!("{} is at its length limit", target.label)));
            }
            Admission::Unsendable(obstacle) => {
                return Err(SourceError::Refused(format!("the next message cannot be replayed: {obstacle}")));
            }
        }
        let most = peek::fitting_count(scope.quorum_window(), held[0].message.size())
            .min(due.len())
            .min(call.room_for_window());
        let wanted = if due[most - 1].place < plan.size { most + 1 } else { most };
        let checked = held.len();
        self.read_into(held, wanted.saturating_sub(checked)).await?;
        for index in checked..held.len() {
            let previous = held[index - 1].place;
            held[index].place = previous.and_then(|previous| plan.place_after(previous, held[index].traits));
        }
        let mut size = 1;
        while size < most
            && let Some(next) = held.get(size)
            && next.place == Some(due[size].place)
            && let Admission::Admitted = self.admit(&scope, &next.message, call).await?
        {
            size += 1;
        }
        Ok(size)
    }

    async fn read_into(&mut self, held: &mut VecDeque<HeldMessage>, count: usize) -> Result<(), SourceError> {
        let scope = self.scope.clone();
        for message in peek::read_some(&mut self.connection, &scope.dlq().name, count).await? {
            let priority = message.properties().get(Property::Priority).and_then(|bytes| bytes.first().copied());
            let traits = MessageTraits {
                fingerprint: self.fingerprint(&message),
                redelivered: message.redelivered,
                behind: message.behind.into(),
                died_at: ParsedLetter::read(&message, &scope.vhost, scope.dlq(), &self.source.settings.source).died_at,
                has_high_priority: scope.vhost.version >= BrokerVersion(4, 0) && priority > Some(NORMAL_PRIORITY),
            };
            held.push_back(HeldMessage { message, traits, place: None });
        }
        Ok(())
    }

    /// Refuses to read while the head may be a message with no delivery to spare, unless dlqd could move it to the
    /// tail, or unless it is the `expected` message, which the run is about to take.
    async fn require_safe_read(&mut self, expected: Option<&Landmark>) -> Result<(), SourceError> {
        let Some(worn_out) = self.quorum_plans.worn_out else { return Ok(()) };
        if self.scope.delivery_limit().is_none() || expected.is_some_and(|landmark| landmark.fingerprint == worn_out) {
            return Ok(());
        }
        let dlq = self.scope.dlq();
        match self.publisher.prepare(&dlq.name, false).await {
            Err(SourceError::Denied(_)) => Err(SourceError::Refused(format!(
                "a message of {0} is at its delivery limit, so another read would drop it. Give the replay user write \
                 on {0}, so that dlqd can move the message to the tail, or remove the delivery limit",
                dlq.label
            ))),
            prepared => prepared,
        }
    }

    /// Returns the held messages to the DLQ. Those near the delivery limit go to its tail. Returns how many did.
    async fn give_back(&mut self, mut held: VecDeque<HeldMessage>) -> Result<usize, SourceError> {
        // A quorum queue puts a returned message behind those that were returned earlier. To keep the order, all of
        // those are read too, and go back together.
        while held.len() < MAX_RETURNED
            && held.back().is_some_and(|last| last.traits.redelivered && last.traits.behind > 0)
        {
            let count = held.len();
            if self.read_into(&mut held, 1).await.is_err() || held.len() == count {
                break;
            }
        }
        let scope = self.scope.clone();
        let limit = scope.delivery_limit().unwrap_or(u64::MAX);
        // One delivery is kept spare for a crash, where the limit allows that.
        let highest_count = limit.saturating_sub(1).max(1);
        let mut moved_to_tail = 0;
        let mut worn_out = None;
        for HeldMessage { message, traits, .. } in &held {
            let count = message.properties().headers().number::<u64>(DELIVERY_COUNT).unwrap_or(0).saturating_add(1);
            if count > highest_count && self.move_to_tail(message).await {
                moved_to_tail += 1;
            } else if count >= limit {
                worn_out.get_or_insert(traits.fingerprint);
            }
        }
        if !held.is_empty() && worn_out != self.quorum_plans.worn_out {
            self.quorum_plans.worn_out = worn_out;
            self.quorum_plans.save(&mut self.feed, &scope.dlq().label);
            self.feed.commit().await?;
        }
        peek::release(&mut self.connection).await?;
        if let Some(last) = held.back() {
            self.wait_for_ready(last.traits.behind + held.len() as u64).await?;
        }
        Ok(moved_to_tail)
    }

    /// Publishes a copy to the DLQ itself and removes the original. Returns false if that was not possible.
    async fn move_to_tail(&mut self, message: &AmqpMessage) -> bool {
        let copy = Outgoing {
            replay_id: "",
            target: &self.scope.dlq().name,
            routing_key: &message.routing_key,
            properties: outgoing::without_delivery_count(message),
            body: &message.body,
            needs_lasting_exchange: false,
        };
        let is_copied = self.publisher.publish(&[copy]).await.is_ok_and(|taken| taken == [true]);
        if is_copied {
            self.connection.send(READING, &methods::ack(message.tag));
        }
        is_copied
    }

    /// Waits a short time for the DLQ to have `count` ready messages. A read before that could miss the first ones.
    async fn wait_for_ready(&mut self, count: u64) -> Result<(), SourceError> {
        for _ in 0..RETURN_POLLS {
            let counts = self.targets.exact_counts(&mut self.connection, &self.scope.dlq().name).await?;
            if counts.is_some_and(|counts| counts.ready >= count) {
                break;
            }
            tokio::time::sleep(RETURN_POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// Returns the first held messages, up to the first one that may not belong to the plan.
fn landmarks(held: &VecDeque<HeldMessage>) -> Vec<Landmark> {
    held.iter().map_while(|held| Some(Landmark { place: held.place?, fingerprint: held.traits.fingerprint })).collect()
}
