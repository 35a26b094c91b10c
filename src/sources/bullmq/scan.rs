//! What is in the queues now.

use futures_util::TryStreamExt;

use super::contents::{Gauge, Oldest, all_members, jobs_of};
use super::discover::Directory;
use super::letter::Letter;
use super::link::Link;
use super::queue::Queue;
use super::stream::{Entry, StreamId};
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
    for queue in directory.all().await? {
        // Asks for no events, but proves that they could be read.
        let no_events = Entry::command(&queue, StreamId::default(), StreamId::default());
        let (gauge, _) = Gauge::read(link, &queue, Some(no_events)).await?;
        let mut oldest = Oldest::default();
        oldest.update(link, &queue, &gauge, true).await?;
        let mut copies = false;
        if reach != Reach::Queues && gauge.depth > 0 {
            copies = read_letters(link, directory, config, &queue, inventory).await?;
        }
        inventory.queue(gauge.state(&queue, &oldest, copies || directory.is_paired(&queue).await?));
    }
    Ok(())
}

/// A paired queue's envelopes are shown too: with `removeOnFail` they are all that is left.
/// Answers whether they are all copies.
async fn read_letters(
    link: &Link,
    directory: &Directory,
    config: &SourceConfig,
    queue: &Queue,
    inventory: &mut dyn Inventory,
) -> Result<bool, SourceError> {
    let mut pages = jobs_of(link, queue, all_members(link, queue).await?, Letter::fields(queue, config));
    let mut only_copies = queue.holds_envelopes;
    while let Some(jobs) = pages.try_next().await? {
        let now = Time::now();
        let mut letters: Vec<_> = jobs.into_iter().map(|mut job| Letter::read(queue, config, &mut job, None)).collect();
        for letter in &mut letters {
            letter.died_at(letter.at.min(now));
            inventory.dead_letter(&letter.view(queue));
        }
        if only_copies {
            directory.drop_copies(&mut letters).await?;
            only_copies = letters.is_empty();
        }
    }
    Ok(only_copies)
}
