//! `dlqd cleanup`: removes the taps that no dlqd reads, and the exchanges that replays left behind.

use super::amqp::{AmqpConnection, CONTROL, methods};
use super::topology::{REPLAY_EXCHANGE_PREFIX, Vhost};
use super::watch::{is_lasting_tap, watched_queue};
use super::{RabbitMq, UNBIND_WAIT, with_permission_hint};
use crate::sources::SourceError;

/// Returns a phrase for each thing that was removed.
pub async fn cleanup(source: &RabbitMq) -> Result<Vec<String>, SourceError> {
    let hint = r"cleanup needs the permissions of a tap: configure, write and read on ^dlqd\.";
    let mut removed = Vec::new();
    for vhost in &source.vhosts().await? {
        removed.extend(clean_vhost(source, vhost).await.map_err(|error| with_permission_hint(error, hint))?);
    }
    Ok(removed)
}

async fn clean_vhost(source: &RabbitMq, vhost: &Vhost) -> Result<Vec<String>, SourceError> {
    let taps: Vec<_> = vhost.queues.values().filter(|queue| is_lasting_tap(queue)).collect();
    let exchanges: Vec<_> = vhost.exchanges.keys().filter(|name| name.starts_with(REPLAY_EXCHANGE_PREFIX)).collect();
    if taps.is_empty() && exchanges.is_empty() {
        return Ok(Vec::new());
    }
    let mut connection = AmqpConnection::open(&source.settings.watcher, &vhost.name).await?;
    let mut unbound = Vec::new();
    for tap in taps {
        let watched = vhost.label(watched_queue(tap));
        // A tap whose node is down has no reader, and asking it would hang.
        if tap.is_running() && connection.counts(&tap.name).await?.consumers > 0 {
            tracing::warn!("the tap on {watched} stays, because a running dlqd uses it");
            continue;
        }
        for binding in &tap.bindings {
            connection.call(CONTROL, methods::unbind(&tap.name, binding)).await?;
        }
        unbound.push((tap, watched));
    }
    if !unbound.is_empty() {
        tokio::time::sleep(UNBIND_WAIT).await;
    }
    let mut removed = Vec::new();
    for (tap, watched) in unbound {
        connection.call(CONTROL, methods::delete_queue(&tap.name)).await?;
        removed.push(format!("queue {}, the tap on {watched}", tap.label));
    }
    for name in exchanges {
        connection.call(CONTROL, methods::delete_exchange(name)).await?;
        removed.push(format!("exchange {}", vhost.label(name)));
    }
    connection.close().await;
    Ok(removed)
}
