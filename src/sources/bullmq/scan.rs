//! What is in the queues now.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use futures_util::TryStreamExt;

use super::contents::{Gauge, Oldest, all_members, jobs_of, prove_access};
use super::discover::Directory;
use super::letter::Letter;
use super::link::Link;
use super::queue::Queue;

use crate::model::Time;
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

pub async fn scan(
    link: &Link,
    directory: &Directory,
    config: &SourceConfig,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    link.compare_clocks().await?;
    let mut queues = directory.all().await?;
    queues.sort_by_key(|queue| queue.holds_envelopes);
    let mut originals = queues.last().is_some_and(|queue| queue.holds_envelopes).then(Originals::default);
    if let Some(queue) = queues.first().filter(|_| reach == Reach::Queues) {
        prove_access(link, queue).await?;
    }
    for queue in &queues {
        let (gauge, _) = Gauge::read(link, queue, None).await?;
        let mut oldest = Oldest::default();
        oldest.update(link, queue, &gauge, true).await?;
        let members = if reach == Reach::Queues { Vec::new() } else { all_members(link, queue).await? };
        let mut only_copies = queue.holds_envelopes && !members.is_empty();
        let mut pages = jobs_of(link, queue, members, Letter::fields(queue, config));
        while let Some(jobs) = pages.try_next().await? {
            let now = Time::now();
            let mut letters = Vec::with_capacity(jobs.len());
            for mut job in jobs {
                let mut letter = Letter::read(queue, config, &mut job, None);
                letter.died_at(letter.at.min(now));
                if originals.as_mut().is_none_or(|originals| originals.is_new(queue, &letter)) {
                    inventory.dead_letter(&letter.view(queue));
                }
                letters.extend(only_copies.then_some(letter));
            }
            directory.drop_copies(&mut letters).await?;
            only_copies &= letters.is_empty();
        }
        inventory.queue(gauge.state(queue, &oldest, only_copies || directory.is_paired(queue).await?));
    }
    Ok(())
}

/// How many failed jobs there are of each queue, type and error. An envelope is shown only once
/// those have been accounted for: with `removeOnFail` it is all that is left of a death.
#[derive(Default)]
struct Originals(HashMap<u64, u32>);

impl Originals {
    fn is_new(&mut self, queue: &Queue, letter: &Letter) -> bool {
        let kind = |base| FixedState::default().hash_one((base, &letter.job_type, &letter.message));
        if !queue.holds_envelopes {
            *self.0.entry(kind(&queue.base)).or_default() += 1;
            return true;
        }
        let origins = letter.origin.as_ref().map_or(&queue.sources[..], std::slice::from_ref);
        !origins
            .iter()
            .any(|base| self.0.get_mut(&kind(base)).filter(|left| **left > 0).map(|left| *left -= 1).is_some())
    }
}
