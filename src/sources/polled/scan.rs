//! Reads every list once, for `dlqd scan` and `dlqd check`.

use std::collections::BTreeMap;

use super::letter::{JOBS_PER_READ, PolledLetter};
use super::list::DeadList;
use super::mirror::EntryTally;
use super::pager::Pager;
use super::report::queue_state;
use crate::model::QueueState;
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

pub async fn scan(
    list: &dyn DeadList,
    config: &SourceConfig,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let mut queues: BTreeMap<String, EntryTally> =
        list.queues().await?.into_iter().map(|queue| (queue, EntryTally::default())).collect();
    let mut pager = Pager::new(list, i64::MIN);
    while let Some(mut page) = pager.next(list).await? {
        page.entries.retain(|entry| config.watches(&list.label(&entry.job.queue)));
        for entry in &page.entries {
            queues.entry(entry.job.queue.clone()).or_default().add(entry.died_at);
        }
        if reach == Reach::Queues {
            break;
        }
        for chunk in page.entries.chunks(JOBS_PER_READ) {
            let letters = PolledLetter::read_all(list, config, chunk).await?;
            for (entry, letter) in chunk.iter().zip(&letters).filter(|(_, letter)| !letter.has_left) {
                inventory.dead_letter(&letter.as_dead_letter(entry.died_at));
            }
        }
    }
    for (queue, contents) in queues {
        let state = queue_state(list, &queue, contents);
        if config.watches(&state.queue) {
            inventory.queue(if pager.is_done() { state } else { QueueState { depth: None, ..state } });
        }
    }
    Ok(())
}
