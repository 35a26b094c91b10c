//! One Kafka record, as the broker holds it.

use std::borrow::Cow;

use bstr::ByteSlice;

use crate::model::Time;
use crate::sources::format::Header;

/// A record with its key, value and headers. It is unmasked: never store or log it.
#[derive(Clone, Default)]
pub struct KafkaRecord<'a> {
    pub topic: Cow<'a, str>,
    pub partition: i32,
    pub offset: i64,
    /// The timestamp in epoch milliseconds. A producer can set any value, so it may be absurd.
    pub stamp: i64,
    /// True when the topic has `LogAppendTime`, so the timestamp is the time of arrival.
    pub stamped_by_broker: bool,
    pub key: Option<Cow<'a, [u8]>>,
    pub value: Option<Cow<'a, [u8]>>,
    /// The headers in their order. A name may be repeated.
    pub headers: Vec<Header<'a>>,
    /// True when librdkafka could not parse the headers.
    pub headers_lost: bool,
}

impl KafkaRecord<'_> {
    /// The value of the last header with this name.
    pub fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        self.headers
            .iter()
            .rfind(|header| *header.name == *name.as_bytes())?
            .value
            .as_deref()
            .map(ByteSlice::to_str_lossy)
    }

    /// The time from which retention counts. Without a timestamp, the broker uses the time at which it wrote the
    /// record.
    pub fn retained_from(&self, now: Time) -> Time {
        if self.stamp > 0 { Time::from_millis(self.stamp).min(now) } else { now }
    }

    /// Roughly how many bytes of memory a copy of the record takes.
    pub fn size(&self) -> usize {
        let values = self.headers.iter().map(|header| &header.value).chain([&self.key, &self.value]);
        values.map(|value| size_of::<Header<'_>>() + value.as_deref().map_or(0, <[u8]>::len)).sum()
    }

    pub fn into_owned(self) -> KafkaRecord<'static> {
        let own = |bytes: Cow<'_, [u8]>| Cow::Owned(bytes.into_owned());
        let headers = self.headers.into_iter().map(|it| Header { name: own(it.name), value: it.value.map(own) });
        KafkaRecord {
            topic: self.topic.into_owned().into(),
            key: self.key.map(own),
            value: self.value.map(own),
            headers: headers.collect(),
            ..self
        }
    }
}
