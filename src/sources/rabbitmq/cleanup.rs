//! Removes durable taps, and the exchanges that replays left.

use super::amqp::{CONTROL, Connection, methods};
use super::replay::EXCHANGE_PREFIX;
use super::topology::Vhost;
use super::watch::DURABLE_PREFIX;
use super::{RabbitMq, UNBIND_WAIT, needing};
use crate::sources::SourceError;

pub async fn cleanup(source: &RabbitMq) -> Result<Vec<String>, SourceError> {
    let mut removed = Vec::new();
    for vhost in &source.vhosts().await? {
        let hint = || r"cleanup needs the permissions of a tap: configure, write and read on ^dlqd\.".to_owned();
        clean(source, vhost, &mut removed).await.map_err(|error| needing(error, hint))?;
    }
    Ok(removed)
}

async fn clean(source: &RabbitMq, vhost: &Vhost, removed: &mut Vec<String>) -> Result<(), SourceError> {
    let taps: Vec<_> = vhost.queues.values().filter(|queue| queue.name.starts_with(DURABLE_PREFIX)).collect();
    let exchanges: Vec<_> = vhost.exchanges.keys().filter(|name| name.starts_with(EXCHANGE_PREFIX)).collect();
    if taps.is_empty() && exchanges.is_empty() {
        return Ok(());
    }
    let mut connection = Connection::open(&source.settings.watcher, &vhost.name).await?;
    let mut unbound = Vec::new();
    for tap in taps {
        let watched = vhost.label(tap.argument("dlqd-watches").and_then(|name| name.as_str()).unwrap_or_default());
        if connection.usage(&tap.name).await?.consumers > 0 {
            tracing::warn!("the tap on {watched} stays, since a running dlqd uses it");
            continue;
        }
        for binding in &tap.bindings {
            let unbind = methods::unbind(&tap.name, &binding.source, &binding.routing_key, &binding.arguments);
            connection.call(CONTROL, unbind).await?;
        }
        unbound.push((tap, watched));
    }
    if !unbound.is_empty() {
        tokio::time::sleep(UNBIND_WAIT).await;
    }
    for (tap, watched) in unbound {
        connection.call(CONTROL, methods::delete_queue(&tap.name)).await?;
        removed.push(format!("queue {}, the tap on {watched}", tap.label));
    }
    for name in exchanges {
        connection.call(CONTROL, methods::delete_exchange(name)).await?;
        removed.push(format!("exchange {}", vhost.label(name)));
    }
    connection.close().await;
    Ok(())
}
