//! Reads the events that librdkafka reports: records, errors, and the answers to requests.
//!
//! Whatever librdkafka returns from an event lives as long as the event. So a record borrows from its event, and every
//! other value is copied.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::{ptr, slice};

use rdkafka::bindings::*;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::NativeConsumer;
use crate::sources::format::Header;
use crate::sources::kafka::connection::GroupActivity;
use crate::sources::kafka::record::KafkaRecord;

/// Something that librdkafka reports: a record, an error, or the answer to a request.
pub struct NativeEvent<'a>(*mut rd_kafka_event_t, PhantomData<&'a NativeConsumer>);

pub enum EventKind {
    Record,
    Error,
    /// A log line, statistics, or a request to refresh an OAuth token.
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

impl NativeEvent<'_> {
    /// Takes ownership of an event that a poll returned. It must not be null.
    pub(super) unsafe fn own(event: *mut rd_kafka_event_t) -> Self {
        Self(event, PhantomData)
    }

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
    pub fn record(&self) -> Option<KafkaRecord<'_>> {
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
            Some(KafkaRecord {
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

    /// The answer to `DescribeTopics`: each topic's name, with its id in hexadecimal.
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

    /// The answer to `ListOffsets`.
    pub fn offsets(&self) -> Vec<PartitionReport> {
        unsafe {
            let infos = items(rd_kafka_event_ListOffsets_result(self.0), rd_kafka_ListOffsets_result_infos);
            infos.iter().map(|&info| place(&*rd_kafka_ListOffsetsResultInfo_topic_partition(info))).collect()
        }
    }

    /// The answer to `ListConsumerGroupOffsets`: the offsets that the group has committed.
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

    /// The answer to `DescribeConsumerGroups`: each group's id, with what its members read.
    pub fn group_activity(&self) -> Vec<(String, GroupActivity)> {
        unsafe {
            let result = rd_kafka_event_DescribeConsumerGroups_result(self.0);
            let describe = |&group: &*const rd_kafka_ConsumerGroupDescription_t| {
                (text(rd_kafka_ConsumerGroupDescription_group_id(group)).into_owned(), activity(group))
            };
            items(result, rd_kafka_DescribeConsumerGroups_result_groups).iter().map(describe).collect()
        }
    }

    /// The answer to `DescribeConfigs`: each topic's or broker's name, with its settings.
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
