//! A client for RabbitMQ's HTTP management API.
//!
//! It lists queues, exchanges, bindings and policies. Its only write is to declare a tap on a chosen node of a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tokio::time::timeout;
use url::Url;

use super::quoted;
use super::settings::{ApiAccess, RabbitSettings};
use super::topology::{BrokerVersion, ClusterNode, RabbitQueue, Vhost, VhostListing};
use crate::net;
use crate::sources::SourceError;

/// How long one request may take. The API is slow on a busy broker, and a shorter time would report it as down.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a cheap request waits for one address before it also tries the next.
/// Lists are costly for the broker, so they move on only after `REQUEST_TIMEOUT`.
const HEAD_START: Duration = Duration::from_secs(2);
/// The largest answer that is read. It bounds memory, and has room for some hundred thousand queues.
const MAX_ANSWER_BYTES: usize = 256 << 20;

const QUEUE_COLUMNS: &str = "vhost,name,type,state,durable,auto_delete,exclusive,arguments,policy,\
    effective_policy_definition,node,leader,members,online,\
    consumers,messages,messages_unacknowledged,messages_persistent,head_message_timestamp";
const EXCHANGE_COLUMNS: &str = "vhost,name,type,durable,auto_delete,arguments,policy";
const BINDING_COLUMNS: &str = "vhost,source,destination,destination_type,routing_key,arguments";
const POLICY_COLUMNS: &str = "vhost,name,pattern,apply-to,priority,definition";
const TRAFFIC_COLUMNS: &str = "messages_ready,messages_unacknowledged,message_bytes_ready,consumers,\
    message_stats.ack,message_stats.deliver_no_ack";

pub struct Management {
    client: reqwest::Client,
    api: Arc<ApiAccess>,
}

/// A queue's statistics. They are some seconds old.
#[derive(Clone, Copy, Default)]
pub struct QueueTraffic {
    /// The messages that wait for a consumer.
    pub ready: Option<u64>,
    pub ready_bytes: u64,
    /// The messages that consumers hold and have not acknowledged.
    pub in_progress: u64,
    /// A running total of the messages that consumers have finished.
    pub finished: u64,
    pub consumers: Option<u64>,
}

/// An entry of a list that may span vhosts.
struct InVhost<T> {
    vhost: String,
    item: T,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for InVhost<T> {
    /// Goes through a JSON value, which accepts a repeated key. After a partition, RabbitMQ 3.10 writes `node` twice.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = Value::deserialize(deserializer)?;
        let vhost = entry["vhost"].as_str().ok_or_else(|| D::Error::missing_field("vhost"))?.to_owned();
        Ok(Self { vhost, item: T::deserialize(entry).map_err(D::Error::custom)? })
    }
}

struct ApiRequest<'a> {
    method: Method,
    /// The segments after `/api`.
    path: &'a [&'a str],
    /// The fields to return, separated by commas.
    columns: &'a str,
    body: Option<Value>,
}

struct ApiAnswer {
    /// The API's address, as a phrase for messages.
    from: String,
    status: StatusCode,
    body: Vec<u8>,
}

impl Management {
    pub fn new(api: &Arc<ApiAccess>) -> Result<Self, SourceError> {
        let client = net::client_for(api.urls.all[0].as_str())
            .tls_backend_preconfigured((*api.tls).clone())
            // AMQP cannot use an HTTP proxy, so the broker must be directly reachable anyway.
            .no_proxy()
            .timeout(REQUEST_TIMEOUT)
            .build()
            .map_err(|error| SourceError::Config(format!("cannot set up HTTP: {}", net::describe(error))))?;
        Ok(Self { client, api: api.clone() })
    }

    /// Reads the vhost that the URL names, or every vhost that the user can see.
    pub async fn vhosts(&self, settings: &RabbitSettings) -> Result<Vec<Vhost>, SourceError> {
        let only = settings.vhost.as_deref();
        // This cheap request also finds an address that answers, for the lists below.
        let overview: Value = self.get(&["overview"], "rabbitmq_version", HEAD_START).await?;
        let version = BrokerVersion::parse(overview["rabbitmq_version"].as_str().unwrap_or_default());
        // Queues come first, so that no queue is seen without the exchanges and bindings that were made before it.
        let queues = self.list("queues", only, QUEUE_COLUMNS).await?;
        let (exchanges, bindings, policies, operator_policies, nodes) = tokio::try_join!(
            self.list("exchanges", only, EXCHANGE_COLUMNS),
            self.list("bindings", only, BINDING_COLUMNS),
            self.list_if_allowed("policies", only, POLICY_COLUMNS),
            self.list_if_allowed("operator-policies", only, POLICY_COLUMNS),
            self.list_if_allowed::<ClusterNode>("nodes", None, "name,running"),
        )?;
        // Every vhost has exchanges, but a user who has no permission on a vhost is shown none of them.
        let mut listings = BTreeMap::<String, VhostListing>::new();
        for InVhost { vhost, item } in exchanges {
            let listing = listings.entry(vhost).or_insert_with(|| VhostListing::on_nodes(&nodes));
            listing.exchanges.push(item);
        }
        if listings.is_empty() {
            return Err(self.no_permission(only));
        }
        add_to_listings(queues, &mut listings, |listing| &mut listing.queues);
        add_to_listings(bindings, &mut listings, |listing| &mut listing.bindings);
        add_to_listings(policies, &mut listings, |listing| &mut listing.policies);
        add_to_listings(operator_policies, &mut listings, |listing| &mut listing.operator_policies);
        let named_dlqs = &settings.config().dead_letter_queues;
        Ok(listings.into_iter().map(|(name, listing)| Vhost::new(name, version, listing, named_dlqs)).collect())
    }

    pub async fn traffic(&self, vhost: &str, queue: &str) -> Result<QueueTraffic, SourceError> {
        let queue: Value = self.get(&["queues", vhost, queue], TRAFFIC_COLUMNS, HEAD_START).await?;
        let number = |pointer| queue.pointer(pointer).and_then(Value::as_u64);
        let acknowledged = number("/message_stats/ack").unwrap_or(0);
        Ok(QueueTraffic {
            ready: number("/messages_ready"),
            ready_bytes: number("/message_bytes_ready").unwrap_or(0),
            in_progress: number("/messages_unacknowledged").unwrap_or(0),
            finished: acknowledged.saturating_add(number("/message_stats/deliver_no_ack").unwrap_or(0)),
            consumers: number("/consumers"),
        })
    }

    /// Whether the broker says that a memory or disk alarm is on. It then takes no message from any publisher.
    pub async fn reports_alarm(&self) -> bool {
        let path = &["health", "checks", "alarms"];
        let request = ApiRequest { method: Method::GET, path, columns: "alarms", body: None };
        let Ok(Ok(answer)) = timeout(2 * HEAD_START, self.send(&request, HEAD_START)).await else { return false };
        // A proxy can also answer 503, so the body decides.
        let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        body["alarms"].as_array().is_some_and(|alarms| !alarms.is_empty())
    }

    /// Declares a durable queue from `node`, and returns it as the broker made it. AMQP cannot choose the node.
    pub async fn declare_queue_on(
        &self,
        node: &str,
        vhost: &str,
        name: &str,
        arguments: Value,
    ) -> Result<RabbitQueue, SourceError> {
        let path = &["queues", vhost, name];
        let body = Some(json!({ "durable": true, "node": node, "arguments": arguments }));
        let answer =
            self.send(&ApiRequest { method: Method::PUT, path, columns: "name", body }, REQUEST_TIMEOUT).await?;
        if answer.is_refusal() {
            return Err(SourceError::Refused(format!(
                r"a tap on a cluster is declared through {}, so the user {} needs configure on ^dlqd\. there",
                answer.from,
                quoted(&self.api.username)
            )));
        }
        if !answer.status.is_success() {
            return Err(SourceError::Unavailable(format!("{} answered {} for a new tap", answer.from, answer.status)));
        }
        self.get(path, QUEUE_COLUMNS, REQUEST_TIMEOUT).await
    }

    async fn list<T: DeserializeOwned>(
        &self,
        what: &str,
        vhost: Option<&str>,
        columns: &str,
    ) -> Result<Vec<T>, SourceError> {
        let path: Vec<_> = [what].into_iter().chain(vhost).collect();
        self.get(&path, columns, REQUEST_TIMEOUT).await
    }

    /// Returns an empty list when the user may not read it. This is for lists that dlqd can watch without.
    async fn list_if_allowed<T: DeserializeOwned>(
        &self,
        what: &str,
        vhost: Option<&str>,
        columns: &str,
    ) -> Result<Vec<T>, SourceError> {
        match self.list(what, vhost, columns).await {
            Err(SourceError::Denied(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        columns: &str,
        head_start: Duration,
    ) -> Result<T, SourceError> {
        let request = &ApiRequest { method: Method::GET, path, columns, body: None };
        let attempt = |base| async move { self.parse(&self.send_to(base, request).await?, path) };
        self.api.urls.first_answer(head_start, attempt).await
    }

    async fn send(&self, request: &ApiRequest<'_>, head_start: Duration) -> Result<ApiAnswer, SourceError> {
        self.api.urls.first_answer(head_start, |base| self.send_to(base, request)).await
    }

    async fn send_to(&self, base: &Url, request: &ApiRequest<'_>) -> Result<ApiAnswer, SourceError> {
        let from = format!("the management API at {}", base.origin().ascii_serialization());
        let unreachable = |error: reqwest::Error| {
            let hint = ". Enable the rabbitmq_management plugin, or give its address with ?management=URL";
            let hint = if error.is_connect() { hint } else { "" };
            SourceError::Unavailable(format!("cannot read {from}: {}{hint}", net::describe(error)))
        };
        let mut builder = self
            .client
            .request(request.method.clone(), api_url(base, request.path))
            .basic_auth(&self.api.username, Some(self.api.password.expose()))
            .query(&[("columns", request.columns), ("enable_queue_totals", "true")]);
        if let Some(body) = &request.body {
            builder = builder.json(body);
        }
        let mut response = builder.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                let limit = MAX_ANSWER_BYTES >> 20;
                let problem = format!("{from} sent over {limit} MiB: name one vhost in the URL");
                return Err(SourceError::Unavailable(problem));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(ApiAnswer { from, status: response.status(), body })
    }

    /// Reads the answer to a GET of `path`, or explains its status.
    fn parse<T: DeserializeOwned>(&self, answer: &ApiAnswer, path: &[&str]) -> Result<T, SourceError> {
        let ApiAnswer { from, status, body } = answer;
        let user = &self.api.username;
        let what = path[0];
        match (*status, path) {
            (StatusCode::OK, _) => serde_json::from_slice(body)
                .map_err(|_| SourceError::Unavailable(format!("{from} did not answer as RabbitMQ does for {what}"))),
            (_, [_, vhost, ..]) if answer.is_refusal() => Err(self.no_permission(Some(vhost))),
            _ if answer.is_refusal() => Err(SourceError::Denied(format!(
                "{from} refused the user {user}: the password is wrong, or the user lacks the monitoring tag \
                 (rabbitmqctl set_user_tags {} monitoring)",
                quoted(user)
            ))),
            (StatusCode::NOT_FOUND, ["queues", vhost]) => {
                Err(SourceError::Unavailable(format!("the vhost {vhost} does not exist")))
            }
            _ => Err(SourceError::Unavailable(format!("{from} answered {status} for {what}"))),
        }
    }

    fn no_permission(&self, vhost: Option<&str>) -> SourceError {
        let user = &self.api.username;
        SourceError::Denied(format!(
            "the user {user} has no permission on {}. An empty one is enough to watch: \
             rabbitmqctl set_permissions -p {} {} '^$' '^$' '^$'",
            vhost.map_or("any vhost".into(), |vhost| format!("the vhost {vhost}")),
            quoted(vhost.unwrap_or("/")),
            quoted(user),
        ))
    }
}

impl ApiAnswer {
    fn is_refusal(&self) -> bool {
        [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&self.status)
    }
}

/// Joins the configured address, which may already end in `/api`, with a request's path.
fn api_url(base: &Url, path: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty();
        if base.path().trim_end_matches('/').ends_with("/api") {
            segments.pop();
        }
        segments.push("api").extend(path);
    }
    url
}

/// Adds each item to the listing of its vhost. `list` picks the field to add it to.
fn add_to_listings<T>(
    items: Vec<InVhost<T>>,
    listings: &mut BTreeMap<String, VhostListing>,
    list: impl Fn(&mut VhostListing) -> &mut Vec<T>,
) {
    for InVhost { vhost, item } in items {
        if let Some(listing) = listings.get_mut(&vhost) {
            list(listing).push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::rabbitmq::topology::RabbitQueue;

    #[test]
    fn an_entry_may_repeat_a_key() {
        let json = r#"{"vhost": "/", "name": "orders.dlq", "node": "rabbit@a", "node": "rabbit@b"}"#;
        let entry: InVhost<RabbitQueue> = serde_json::from_str(json).unwrap();
        assert_eq!((&*entry.vhost, &*entry.item.name), ("/", "orders.dlq"));
    }
}
