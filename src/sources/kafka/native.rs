//! Safe wrappers for the parts of librdkafka that the `rdkafka` crate leaves out. All of dlqd's `unsafe` code is here.
//!
//! The crate cannot get topic ids, the offsets of many partitions at once, or another group's offsets. It reads only as a
//! member of a group. It does not say which topic an error is about, and it panics on a header name that is not UTF-8.
//!
//! Two rules make the code sound. First, librdkafka copies the arguments of a call before the call returns. Second, what
//! it returns from an event lives as long as the event, and an event cannot outlive its consumer.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::time::Duration;
use std::{ptr, slice};

use rdkafka::bindings::*;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::OwnedHeaders;
use rdkafka::{Offset, TopicPartitionList};

use super::connection::GroupActivity;
use super::record::Record;
use crate::sources::format::Header;

/// A consumer that is in no group, so it cannot commit. Records, errors and answers all arrive through `poll`.
pub struct NativeConsumer {
    queue: *mut rd_kafka_queue_t,
    fetching: HashMap<(String, i32), *mut rd_kafka_topic_t>,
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

/// Something that librdkafka reports: a record, an error, or the answer to a request.
pub struct NativeEvent<'a>(*mut rd_kafka_event_t, PhantomData<&'a NativeConsumer>);

pub enum EventKind {
    Record,
    Error,
    Log,
    Answer,
}

/// What librdkafka reports about one partition: an offset, or an error.
pub struct PartitionReport {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub code: Code,
}

/// The settings of a topic or a broker, by name.
pub type ConfigEntries = BTreeMap<String, String>;

impl NativeConsumer {
    pub fn new(consumer: BaseConsumer) -> Self {
        let queue = unsafe { rd_kafka_queue_get_main(consumer.client().native_ptr()) };
        Self { queue, fetching: HashMap::new(), consumer }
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
        let event = unsafe { rd_kafka_queue_poll(self.queue, wait.as_millis() as i32) };
        (!event.is_null()).then(|| NativeEvent(event, PhantomData))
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

impl NativeEvent<'_> {
    pub fn kind(&self) -> EventKind {
        match unsafe { rd_kafka_event_type(self.0) } {
            RD_KAFKA_EVENT_FETCH => EventKind::Record,
            RD_KAFKA_EVENT_ERROR => EventKind::Error,
            RD_KAFKA_EVENT_LOG | RD_KAFKA_EVENT_STATS | RD_KAFKA_EVENT_OAUTHBEARER_TOKEN_REFRESH => EventKind::Log,
            _ => EventKind::Answer,
        }
    }

    pub fn code(&self) -> Code {
        unsafe { rd_kafka_event_error(self.0) }.into()
    }

    /// The number of the request that this event answers.
    pub fn request_number(&self) -> usize {
        unsafe { rd_kafka_event_opaque(self.0) }.addr()
    }

    pub fn reason(&self) -> String {
        unsafe { text(rd_kafka_event_error_string(self.0)) }.into_owned()
    }

    /// The partition that an error is about.
    pub fn place(&self) -> Option<PartitionReport> {
        unsafe {
            let native = rd_kafka_event_topic_partition(self.0);
            let found = place(native.as_ref()?);
            rd_kafka_topic_partition_destroy(native);
            Some(found)
        }
    }

    /// The event's record, if it has one. A second call returns `None`.
    pub fn record(&self) -> Option<Record<'_>> {
        use rd_kafka_timestamp_type_t::{RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME, RD_KAFKA_TIMESTAMP_NOT_AVAILABLE};
        unsafe {
            let message = rd_kafka_event_message_next(self.0).as_ref()?;
            let mut clock = RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
            let mut list = ptr::null_mut();
            let mut headers = Vec::new();
            let stamp = rd_kafka_message_timestamp(message, &mut clock);
            let parsed = Code::from(rd_kafka_message_headers(message, &mut list));
            if parsed == Code::NoError {
                headers.extend((0..rd_kafka_header_cnt(list)).map(|index| {
                    let mut name = c"".as_ptr();
                    let mut value = ptr::null();
                    let mut size = 0;
                    rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size);
                    Header { name: CStr::from_ptr(name).to_bytes().into(), value: bytes(value, size) }
                }));
            }
            Some(Record {
                topic: text(rd_kafka_topic_name(message.rkt)),
                partition: message.partition,
                offset: message.offset,
                stamp,
                stamped_by_broker: clock == RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME,
                key: bytes(message.key, message.key_len),
                value: bytes(message.payload, message.len),
                headers,
                headers_lost: !matches!(parsed, Code::NoError | Code::NoEnt),
            })
        }
    }

    pub fn topic_ids(&self) -> Vec<(String, Result<String, Code>)> {
        unsafe {
            let topics = items(rd_kafka_event_DescribeTopics_result(self.0), rd_kafka_DescribeTopics_result_topics);
            let describe = |&topic: &*const rd_kafka_TopicDescription_t| {
                let id = rd_kafka_TopicDescription_topic_id(topic);
                let id = checked(rd_kafka_TopicDescription_error(topic)).map(|()| {
                    let high = rd_kafka_Uuid_most_significant_bits(id);
                    format!("{high:016x}{:016x}", rd_kafka_Uuid_least_significant_bits(id))
                });
                (text(rd_kafka_TopicDescription_name(topic)).into_owned(), id)
            };
            topics.iter().map(describe).collect()
        }
    }

    pub fn offsets(&self) -> Vec<PartitionReport> {
        unsafe {
            let infos = items(rd_kafka_event_ListOffsets_result(self.0), rd_kafka_ListOffsets_result_infos);
            infos.iter().map(|&info| place(&*rd_kafka_ListOffsetsResultInfo_topic_partition(info))).collect()
        }
    }

    pub fn committed(&self) -> Result<Vec<PartitionReport>, Code> {
        let mut places = Vec::new();
        unsafe {
            let result = rd_kafka_event_ListConsumerGroupOffsets_result(self.0);
            for &group in items(result, rd_kafka_ListConsumerGroupOffsets_result_groups) {
                checked(rd_kafka_group_result_error(group))?;
                places.extend(places_in(rd_kafka_group_result_partitions(group)));
            }
        }
        Ok(places)
    }

    pub fn group_activity(&self) -> Vec<(String, GroupActivity)> {
        unsafe {
            let result = rd_kafka_event_DescribeConsumerGroups_result(self.0);
            let describe = |&group: &*const rd_kafka_ConsumerGroupDescription_t| {
                (text(rd_kafka_ConsumerGroupDescription_group_id(group)).into_owned(), activity(group))
            };
            items(result, rd_kafka_DescribeConsumerGroups_result_groups).iter().map(describe).collect()
        }
    }

    pub fn configs(&self) -> Vec<(String, Result<ConfigEntries, Code>)> {
        unsafe {
            let setting = |&entry: &*const rd_kafka_ConfigEntry_t| {
                (text(rd_kafka_ConfigEntry_name(entry)).into(), text(rd_kafka_ConfigEntry_value(entry)).into())
            };
            let describe = |&resource: &*const rd_kafka_ConfigResource_t| {
                let settings = match rd_kafka_ConfigResource_error(resource).into() {
                    Code::NoError => Ok(items(resource, rd_kafka_ConfigResource_configs).iter().map(setting).collect()),
                    code => Err(code),
                };
                (text(rd_kafka_ConfigResource_name(resource)).into_owned(), settings)
            };
            let result = rd_kafka_event_DescribeConfigs_result(self.0);
            items(result, rd_kafka_DescribeConfigs_result_resources).iter().map(describe).collect()
        }
    }
}

impl Drop for NativeEvent<'_> {
    fn drop(&mut self) {
        unsafe { rd_kafka_event_destroy(self.0) }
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

/// A name as a C string. No topic or group has a NUL in its name, so such a name becomes one that no broker knows.
fn c_string(name: &str) -> CString {
    CString::new(name).unwrap_or_else(|_| c"?".into())
}

unsafe fn text<'a>(native: *const c_char) -> Cow<'a, str> {
    if native.is_null() { "".into() } else { unsafe { CStr::from_ptr(native) }.to_string_lossy() }
}

unsafe fn bytes<'a>(start: *const c_void, size: usize) -> Option<Cow<'a, [u8]>> {
    (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start.cast(), size) }.into())
}

/// The list that librdkafka's function `list` gives for `owner`. It is empty when `owner` is null.
unsafe fn items<'a, O, T>(owner: *const O, list: unsafe extern "C" fn(*const O, *mut usize) -> *mut T) -> &'a [T] {
    let mut count = 0;
    let start = if owner.is_null() { ptr::null_mut() } else { unsafe { list(owner, &mut count) } };
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

unsafe fn checked(error: *const rd_kafka_error_t) -> Result<(), Code> {
    if error.is_null() { Ok(()) } else { Err(unsafe { rd_kafka_error_code(error) }.into()) }
}

unsafe fn activity(group: *const rd_kafka_ConsumerGroupDescription_t) -> GroupActivity {
    unsafe {
        // The broker calls a group dead when it is not of the kind that was asked for.
        let dead = rd_kafka_consumer_group_state_t::RD_KAFKA_CONSUMER_GROUP_STATE_DEAD;
        let has_error = checked(rd_kafka_ConsumerGroupDescription_error(group)).is_err();
        if has_error || rd_kafka_ConsumerGroupDescription_state(group) == dead {
            return GroupActivity::Hidden;
        }
        let members = rd_kafka_ConsumerGroupDescription_member_count(group);
        let mut topics = BTreeSet::new();
        for index in 0..members {
            let assignment =
                rd_kafka_MemberDescription_assignment(rd_kafka_ConsumerGroupDescription_member(group, index));
            if !assignment.is_null() {
                let assigned = places_in(rd_kafka_MemberAssignment_partitions(assignment));
                topics.extend(assigned.into_iter().map(|place| place.topic));
            }
        }
        if members == 0 { GroupActivity::NoMembers } else { GroupActivity::Reading(topics) }
    }
}

unsafe fn places_in(list: *const rd_kafka_topic_partition_list_t) -> Vec<PartitionReport> {
    let Some(list) = (unsafe { list.as_ref() }) else { return Vec::new() };
    (0..list.cnt as usize).map(|index| unsafe { place(&*list.elems.add(index)) }).collect()
}

unsafe fn place(native: &rd_kafka_topic_partition_t) -> PartitionReport {
    let topic = unsafe { text(native.topic) }.into_owned();
    PartitionReport { topic, partition: native.partition, offset: native.offset, code: native.err.into() }
}
