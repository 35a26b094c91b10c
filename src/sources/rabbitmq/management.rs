//! Reads the management API. It sends nothing but GET.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::settings::{Api, Settings};
use super::topology::{Listing, Version, Vhost};
use crate::net;
use crate::sources::SourceError;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 256 << 20;

const QUEUE_COLUMNS: &str = "vhost,name,type,state,durable,auto_delete,exclusive,arguments,policy,\
    effective_policy_definition,consumers,messages,messages_unacknowledged,messages_persistent,head_message_timestamp";
const EXCHANGE_COLUMNS: &str = "vhost,name,type,durable,auto_delete,arguments,policy";
const BINDING_COLUMNS: &str = "vhost,source,destination,destination_type,routing_key,arguments";
const TRAFFIC_COLUMNS: &str =
    "messages_unacknowledged,message_bytes_ready,message_stats.ack,message_stats.deliver_no_ack";

pub struct Management {
    client: reqwest::Client,
    api: Api,
    /// The address that answered last.
    current: AtomicUsize,
}

#[derive(Deserialize)]
struct InVhost<T> {
    vhost: String,
    #[serde(flatten)]
    item: T,
}

/// A queue's recent statistics, which lag by some seconds.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub in_progress: u64,
    pub ready_bytes: u64,
    /// A running total of the messages that consumers have finished.
    pub finished: u64,
}

impl Management {
    pub fn new(api: &Api) -> Result<Self, SourceError> {
        let client = net::client_for(api.urls[0].as_str())
            .tls_backend_preconfigured((*api.tls).clone())
            // It is reached as AMQP is, which knows no proxy.
            .no_proxy()
            .timeout(TIMEOUT)
            .build()
            .map_err(|error| SourceError::Config(format!("cannot set up HTTP: {}", net::describe(error))))?;
        Ok(Self { client, api: api.clone(), current: AtomicUsize::new(0) })
    }

    /// The vhost in the URL, or every one that the user can see.
    pub async fn vhosts(&self, settings: &Settings) -> Result<Vec<Vhost>, SourceError> {
        let only = settings.vhost.as_deref();
        let overview: Value = self.get(&["overview"], "rabbitmq_version").await?;
        let version = Version::parse(overview["rabbitmq_version"].as_str().unwrap_or_default());
        // Queues come first, so that none is seen without the exchanges and bindings that were there before it.
        let queues = self.list("queues", only, QUEUE_COLUMNS).await?;
        let (exchanges, bindings, policies, operator_policies) = tokio::try_join!(
            self.list("exchanges", only, EXCHANGE_COLUMNS),
            self.list("bindings", only, BINDING_COLUMNS),
            self.list_if_allowed("policies", only),
            self.list_if_allowed("operator-policies", only),
        )?;
        // Every vhost has exchanges, and a user without permissions on it is shown none.
        let mut listings = BTreeMap::<String, Listing>::new();
        for InVhost { vhost, item } in exchanges {
            listings.entry(vhost).or_default().exchanges.push(item);
        }
        if listings.is_empty() {
            return Err(self.no_permission(only));
        }
        share_out(queues, &mut listings, |listing| &mut listing.queues);
        share_out(bindings, &mut listings, |listing| &mut listing.bindings);
        share_out(policies, &mut listings, |listing| &mut listing.policies);
        share_out(operator_policies, &mut listings, |listing| &mut listing.operator_policies);
        let named = &settings.config().dead_letter_queues;
        Ok(listings.into_iter().map(|(name, listing)| Vhost::new(name, version, listing, named)).collect())
    }

    pub async fn traffic(&self, vhost: &str, queue: &str) -> Result<Traffic, SourceError> {
        let queue: Value = self.get(&["queues", vhost, queue], TRAFFIC_COLUMNS).await?;
        let number = |pointer| queue.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        Ok(Traffic {
            in_progress: number("/messages_unacknowledged"),
            ready_bytes: number("/message_bytes_ready"),
            finished: number("/message_stats/ack").saturating_add(number("/message_stats/deliver_no_ack")),
        })
    }

    async fn list<T: DeserializeOwned>(
        &self,
        what: &str,
        vhost: Option<&str>,
        columns: &str,
    ) -> Result<Vec<InVhost<T>>, SourceError> {
        self.get(&[what].into_iter().chain(vhost).collect::<Vec<_>>(), columns).await
    }

    /// For lists that only refine what the queues themselves show.
    async fn list_if_allowed<T: DeserializeOwned>(
        &self,
        what: &str,
        vhost: Option<&str>,
    ) -> Result<Vec<InVhost<T>>, SourceError> {
        match self.list(what, vhost, "vhost,name,pattern,apply-to,priority,definition").await {
            Err(SourceError::Denied(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], columns: &str) -> Result<T, SourceError> {
        let mut left = self.api.urls.len();
        loop {
            let index = self.current.load(Ordering::Relaxed);
            left -= 1;
            match self.get_from(&self.api.urls[index], path, columns).await {
                Err(SourceError::Unavailable(_)) if left > 0 => {
                    self.current.store((index + 1) % self.api.urls.len(), Ordering::Relaxed);
                }
                answer => return answer,
            }
        }
    }

    async fn get_from<T: DeserializeOwned>(
        &self,
        base: &url::Url,
        path: &[&str],
        columns: &str,
    ) -> Result<T, SourceError> {
        let mut url = base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty();
            if base.path().trim_end_matches('/').ends_with("/api") {
                segments.pop();
            }
            segments.push("api").extend(path);
        }
        let api = format!("the management API at {}", base.origin().ascii_serialization());
        let failed = |error: reqwest::Error| {
            let hint = ". Enable the rabbitmq_management plugin, or give its address with ?management=URL";
            let hint = if error.is_connect() { hint } else { "" };
            SourceError::Unavailable(format!("cannot read {api}: {}{hint}", net::describe(error)))
        };
        let request = (self.client.get(url).basic_auth(&self.api.username, Some(self.api.password.expose())))
            .query(&[("columns", columns), ("enable_queue_totals", "true")]);
        let mut answer = request.send().await.map_err(failed)?;
        let status = answer.status();
        let mut body = Vec::new();
        while let Some(chunk) = answer.chunk().await.map_err(failed)? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                let limit = MAX_ANSWER_BYTES >> 20;
                return Err(SourceError::Unavailable(format!(
                    "{api} sent over {limit} MiB: name one vhost in the URL"
                )));
            }
            body.extend_from_slice(&chunk);
        }
        let user = &self.api.username;
        let what = path[0];
        match (status, path) {
            (StatusCode::OK, _) => serde_json::from_slice(&body)
                .map_err(|_| SourceError::Unavailable(format!("{api} did not answer as RabbitMQ does for {what}"))),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, [_, vhost, ..]) => Err(self.no_permission(Some(vhost))),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => Err(SourceError::Denied(format!(
                "{api} refused the user {user}: the password is wrong, or the user lacks the monitoring tag \
                 (rabbitmqctl set_user_tags {} monitoring)",
                super::quoted(user)
            ))),
            (StatusCode::NOT_FOUND, ["queues", vhost]) => {
                Err(SourceError::Unavailable(format!("the vhost {vhost} does not exist")))
            }
            _ => Err(SourceError::Unavailable(format!("{api} answered {status} for {what}"))),
        }
    }

    fn no_permission(&self, vhost: Option<&str>) -> SourceError {
        let user = &self.api.username;
        SourceError::Denied(format!(
            "the user {user} has no permission on {}. An empty one is enough to watch: \
             rabbitmqctl set_permissions -p {} {} '^$' '^$' '^$'",
            vhost.map_or("any vhost".into(), |vhost| format!("the vhost {vhost}")),
            super::quoted(vhost.unwrap_or("/")),
            super::quoted(user),
        ))
    }
}

fn share_out<T>(
    items: Vec<InVhost<T>>,
    listings: &mut BTreeMap<String, Listing>,
    list: impl Fn(&mut Listing) -> &mut Vec<T>,
) {
    for InVhost { vhost, item } in items {
        if let Some(listing) = listings.get_mut(&vhost) {
            list(listing).push(item);
        }
    }
}
