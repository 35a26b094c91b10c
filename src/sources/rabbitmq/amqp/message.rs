use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::table::{Table, put_long, put_short, take_array, take_long, take_short};

/// A message as the broker sent it.
#[derive(Default)]
pub struct Message {
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    /// How many were ready behind it, if it answers a get.
    pub behind: u32,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn properties(&self) -> Properties<'_> {
        Properties::read(&self.properties)
    }

    /// The same on every delivery of a message. Only a message with the same bytes shares it.
    pub fn fingerprint(&self, key: u64) -> u64 {
        let hash = |parts: &[&[u8]]| {
            let mut hasher = SipHasher13::new_with_keys(key, key);
            for part in parts {
                hasher.write(&(part.len() as u64).to_le_bytes());
                hasher.write(part);
            }
            hasher.finish()
        };
        let mut properties = self.properties();
        // A sum, because the broker may order headers anew after a restart.
        let headers = properties.headers().entries().map(|(name, field)| hash(&[name, field.0]));
        let headers = headers.fold(0, u64::wrapping_add);
        properties.set(Property::Headers, None);
        hash(&[&self.exchange, &self.routing_key, &properties.write(), &headers.to_le_bytes(), &self.body])
    }
}

/// Each is numbered by its place on the wire.
#[derive(Clone, Copy)]
pub enum Property {
    Headers = 2,
    DeliveryMode = 3,
    Priority = 4,
    CorrelationId = 5,
    MessageId = 8,
    Timestamp = 9,
    Type = 10,
    UserId = 11,
}

/// The bytes of each property that is set.
#[derive(Clone, Copy, Default)]
pub struct Properties<'a>([Option<&'a [u8]>; 14]);

enum Size {
    Short,
    Long,
    Fixed(usize),
}

fn size(place: usize) -> Size {
    match place {
        _ if place == Property::Headers as usize => Size::Long,
        _ if place == Property::DeliveryMode as usize || place == Property::Priority as usize => Size::Fixed(1),
        _ if place == Property::Timestamp as usize => Size::Fixed(8),
        _ => Size::Short,
    }
}

impl<'a> Properties<'a> {
    fn read(mut rest: &'a [u8]) -> Self {
        let flags = take_array(&mut rest).map_or(0, u16::from_be_bytes);
        Self(std::array::from_fn(|place| match size(place) {
            _ if flags & (0x8000 >> place) == 0 => None,
            Size::Short => take_short(&mut rest),
            Size::Long => take_long(&mut rest),
            Size::Fixed(size) => rest.split_off(..size),
        }))
    }

    pub fn write(&self) -> Vec<u8> {
        let set = || self.0.iter().enumerate().filter_map(|(place, bytes)| Some((place, (*bytes)?)));
        let mut out = set().map(|(place, _)| 0x8000_u16 >> place).sum::<u16>().to_be_bytes().to_vec();
        for (place, bytes) in set() {
            match size(place) {
                Size::Short => put_short(&mut out, bytes),
                Size::Long => put_long(&mut out, bytes),
                Size::Fixed(_) => out.extend(bytes),
            }
        }
        out
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    pub fn set(&mut self, property: Property, bytes: Option<&'a [u8]>) {
        self.0[property as usize] = bytes;
    }

    pub fn headers(&self) -> Table<'a> {
        Table(self.get(Property::Headers).unwrap_or_default())
    }

    pub fn timestamp(&self) -> Option<u64> {
        self.get(Property::Timestamp)?.try_into().ok().map(u64::from_be_bytes)
    }
}
