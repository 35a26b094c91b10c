//! Safe wrappers for the parts of librdkafka that the `rdkafka` crate leaves out. All of dlqd's `unsafe` code is in
//! this folder. This file sends requests, and `event` reads what comes back.
//!
//! The crate cannot get topic ids, the offsets of many partitions at once, or another group's offsets. It reads only as
//! a member of a group. It does not say which topic an error is about, and it panics on a header name that is not
//! UTF-8. Its callback for tokens cannot pass SASL extensions.
//!
//! Two rules make the code sound. First, librdkafka copies the arguments of a call before the call returns. Second,
//! what it returns from an event lives as long as the event, and an event cannot outlive its consumer.

mod event;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::ptr;
use std::time::Duration;

use rdkafka::bindings::*;
use rdkafka::client::Client;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::OwnedHeaders;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

pub use self::event::{ConfigEntries, EventKind, NativeEvent, PartitionReport};
use super::sign_in::TokenRenewal;
use crate::model::Time;
use crate::sources::format::Header;

/// A consumer that is in no group, so it cannot commit. Records, errors and answers all arrive through `poll`.
pub struct NativeConsumer {
    queue: *mut rd_kafka_queue_t,
    fetching: HashMap<(String, i32), *mut rd_kafka_topic_t>,
    tokens: TokenRenewal,
    pub consumer: BaseConsumer,
}

/// A question to the cluster.
///
/// Do not add `DescribeCluster`: librdkafka aborts the process when a starting broker answers it with no brokers.
pub enum AdminRequest<'a> {
    TopicIds {
        names: &'a [&'a str],
        broker: i32,
    },
    Offsets(&'a TopicPartitionList, LogEnd),
    /// A group's offsets. Without `partitions`, all that it has.
    Committed {
        group: &'a str,
        partitions: Option<&'a TopicPartitionList>,
    },
    /// The members of some groups, and what is assigned to them.
    Members(&'a [String]),
    Configs {
        owner: ConfigOwner,
        names: &'a [&'a str],
        keys: &'a [&'a str],
        broker: i32,
    },
}

/// Whose settings are asked for.
#[derive(Clone, Copy)]
pub enum ConfigOwner {
    Topic,
    Broker,
}

/// Which offset counts as the end of a partition.
#[derive(Clone, Copy, PartialEq)]
pub enum LogEnd {
    /// Before the first open transaction, which is as far as can be read.
    Stable,
    /// After the last record, whether or not its transaction has ended.
    Written,
}

impl NativeConsumer {
    pub fn new(consumer: BaseConsumer, tokens: TokenRenewal) -> Self {
        let queue = unsafe { rd_kafka_queue_get_main(consumer.client().native_ptr()) };
        Self { queue, fetching: HashMap::new(), tokens, consumer }
    }

    /// Starts to read a partition at `from`. Returns false when librdkafka refuses the topic's name or the offset.
    pub fn fetch(&mut self, topic: &str, partition: i32, from: Offset) -> bool {
        self.stop(topic, partition);
        let Some(offset) = from.to_raw() else { return false };
        unsafe {
            let native =
                rd_kafka_topic_new(self.consumer.client().native_ptr(), c_string(topic).as_ptr(), ptr::null_mut());
            if native.is_null() {
                return false;
            }
            self.fetching.insert((topic.to_owned(), partition), native);
            rd_kafka_consume_start_queue(native, partition, offset, self.queue) == 0
        }
    }

    /// Stops reading a partition, and discards the records that were fetched ahead.
    pub fn stop(&mut self, topic: &str, partition: i32) {
        if let Some(native) = self.fetching.remove(&(topic.to_owned(), partition)) {
            unsafe {
                rd_kafka_consume_stop(native, partition);
                rd_kafka_topic_destroy(native);
            }
        }
    }

    pub fn stop_all(&mut self) {
        for (topic, partition) in self.fetching.keys().cloned().collect::<Vec<_>>() {
            self.stop(&topic, partition);
        }
    }

    pub fn is_fetching(&self) -> bool {
        !self.fetching.is_empty()
    }

    pub fn poll(&self, wait: Duration) -> Option<NativeEvent<'_>> {
        self.tokens.renew_if_due(self.consumer.client());
        let event = unsafe { rd_kafka_queue_poll(self.queue, wait.as_millis() as i32) };
        (!event.is_null()).then(|| unsafe { NativeEvent::own(event) })
    }

    /// Sends a request. Exactly one answer with the same `number` follows, at the latest after `timeout`.
    pub fn request(&self, request: &AdminRequest<'_>, number: usize, timeout: Duration) {
        let client = self.consumer.client().native_ptr();
        let queue = self.queue;
        unsafe {
            let options = rd_kafka_AdminOptions_new(client, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
            rd_kafka_AdminOptions_set_request_timeout(options, timeout.as_millis() as i32, ptr::null_mut(), 0);
            rd_kafka_AdminOptions_set_opaque(options, ptr::without_provenance_mut(number));
            // librdkafka would wait for the controller, which some clusters do not name.
            if let AdminRequest::TopicIds { broker, .. } | AdminRequest::Configs { broker, .. } = *request {
                rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
            }
            match *request {
                AdminRequest::TopicIds { names, .. } => {
                    let names: Vec<_> = names.iter().map(|name| c_string(name)).collect();
                    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
                    let topics = rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
                    rd_kafka_DescribeTopics(client, topics, options, queue);
                    rd_kafka_TopicCollection_destroy(topics);
                }
                AdminRequest::Offsets(partitions, end) => {
                    if end == LogEnd::Stable {
                        let level = rd_kafka_IsolationLevel_t::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED;
                        rd_kafka_AdminOptions_set_isolation_level(options, level);
                    }
                    rd_kafka_ListOffsets(client, partitions.ptr(), options, queue);
                }
                AdminRequest::Committed { group, partitions } => {
                    let partitions = partitions.map_or(ptr::null_mut(), TopicPartitionList::ptr);
                    let mut wanted = rd_kafka_ListConsumerGroupOffsets_new(c_string(group).as_ptr(), partitions);
                    rd_kafka_ListConsumerGroupOffsets(client, &mut wanted, 1, options, queue);
                    rd_kafka_ListConsumerGroupOffsets_destroy(wanted);
                }
                AdminRequest::Members(groups) => {
                    let names: Vec<_> = groups.iter().map(|name| c_string(name)).collect();
                    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
                    rd_kafka_DescribeConsumerGroups(client, pointers.as_mut_ptr(), pointers.len(), options, queue);
                }
                AdminRequest::Configs { owner, names, keys, .. } => {
                    let kind = match owner {
                        ConfigOwner::Topic => rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC,
                        ConfigOwner::Broker => rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER,
                    };
                    let resources = names.iter().map(|name| rd_kafka_ConfigResource_new(kind, c_string(name).as_ptr()));
                    let mut resources: Vec<_> = resources.filter(|resource| !resource.is_null()).collect();
                    for (&resource, key) in resources.iter().flat_map(|it| keys.iter().map(move |key| (it, key))) {
                        rd_kafka_ConfigResource_set_config(resource, c_string(key).as_ptr(), c"".as_ptr());
                    }
                    rd_kafka_DescribeConfigs(client, resources.as_mut_ptr(), resources.len(), options, queue);
                    rd_kafka_ConfigResource_destroy_array(resources.as_mut_ptr(), resources.len());
                }
            }
            rd_kafka_AdminOptions_destroy(options);
        }
    }
}

impl Drop for NativeConsumer {
    /// The consumer, dropped after this, waits for every topic and queue to be released.
    fn drop(&mut self) {
        self.stop_all();
        unsafe { rd_kafka_queue_destroy(self.queue) }
    }
}

/// Builds the headers of a record to publish. Their names may hold any bytes.
pub fn headers(headers: &[Header<'_>]) -> OwnedHeaders {
    let owned = OwnedHeaders::new_with_capacity(headers.len());
    // A `BorrowedHeaders` is an empty type at the address of the native list, which `owned` alone holds.
    let list = ptr::from_ref(owned.as_borrowed()).cast::<rd_kafka_headers_t>().cast_mut();
    for Header { name, value } in headers {
        let (value, size) = value.as_deref().map_or((ptr::null(), 0), |value| (value.as_ptr(), value.len()));
        unsafe { rd_kafka_header_add(list, name.as_ptr().cast(), name.len() as isize, value.cast(), size as isize) };
    }
    owned
}

/// Gives a client the token with which it signs in from now on. Returns false if librdkafka refuses it.
pub fn set_token(
    client: &Client<impl ClientContext>,
    token: &str,
    expires_at: Time,
    extensions: &BTreeMap<String, String>,
) -> bool {
    let extensions: Vec<_> = extensions.iter().flat_map(|(name, value)| [c_string(name), c_string(value)]).collect();
    let mut pointers: Vec<_> = extensions.iter().map(|text| text.as_ptr()).collect();
    let mut unread_error = [0; 256];
    let code = unsafe {
        rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            c_string(token).as_ptr(),
            expires_at.millis(),
            // The broker takes the user from the token, and never gets this name.
            c"dlqd".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            unread_error.as_mut_ptr(),
            unread_error.len(),
        )
    };
    code == rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR
}

/// A name as a C string. No topic or group has a NUL in its name, so such a name becomes one that no broker knows.
fn c_string(name: &str) -> CString {
    CString::new(name).unwrap_or_else(|_| c"?".into())
}
