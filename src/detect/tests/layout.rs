//! Describes the stored layout of a type, so that a test can notice any change to it.
//!
//! It runs the type's own `Deserialize` against a deserializer that writes down what is asked for. That
//! deserializer gives every option a value, and every list and map one element, so that all types are visited.

use serde::de::value::Error;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

/// One line for each stored value, in order, with its field name and its type. Nested values are indented.
pub fn describe<T: DeserializeOwned>() -> String {
    let mut text = String::new();
    T::deserialize(LayoutRecorder { text: &mut text, depth: 0 }).unwrap();
    text.trim_start().to_owned() + "\n"
}

struct LayoutRecorder<'a> {
    text: &'a mut String,
    depth: usize,
}

impl<'a> LayoutRecorder<'a> {
    fn record(&mut self, kind: &str) {
        self.text.push(' ');
        self.text.push_str(kind);
    }

    /// Records a type that holds other values, and returns those values under the given names.
    fn nested(mut self, kind: &str, names: &[&'static str]) -> NestedValues<'a> {
        self.record(kind);
        NestedValues { names: Vec::from(names).into_iter(), parent: self }
    }
}

macro_rules! record_simple_types {
    ($($method:ident: $kind:literal => $visit:ident($value:expr),)*) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
            self.record($kind);
            visitor.$visit($value)
        }
    )*};
}

impl<'de> Deserializer<'de> for LayoutRecorder<'_> {
    type Error = Error;

    record_simple_types! {
        deserialize_bool: "bool" => visit_bool(false),
        deserialize_u8: "u8" => visit_u8(0),
        deserialize_u16: "u16" => visit_u16(0),
        deserialize_u32: "u32" => visit_u32(0),
        deserialize_u64: "u64" => visit_u64(0),
        deserialize_u128: "u128" => visit_u128(0),
        deserialize_i64: "i64" => visit_i64(0),
        deserialize_f32: "f32" => visit_f32(0.0),
        deserialize_f64: "f64" => visit_f64(0.0),
        deserialize_str: "text" => visit_str(""),
        deserialize_string: "text" => visit_str(""),
    }

    serde::forward_to_deserialize_any! { i8 i16 i32 char bytes byte_buf unit_struct identifier ignored_any }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom(format!("cannot describe the type at the end of:\n{}", self.text)))
    }

    fn deserialize_unit<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.record("nothing");
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.record("optional");
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.nested("list", &["item"]))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.nested("map", &["key", "value"]))
    }

    // Tuples and structs have the same encoding, so both are recorded as a group.
    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.nested("group", &vec!["_"; length]))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.nested("group", fields))
    }

    // Only the names of the variants are recorded. No enum in the state holds data.
    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.record(&variants.join("|"));
        visitor.visit_enum(variants[0].into_deserializer())
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The fields of a group, the one item of a list, or the one key and value of a map.
struct NestedValues<'a> {
    parent: LayoutRecorder<'a>,
    names: std::vec::IntoIter<&'static str>,
}

impl<'de> de::SeqAccess<'de> for NestedValues<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some(name) = self.names.next() else { return Ok(None) };
        let depth = self.parent.depth + 1;
        self.parent.text.push_str(&format!("\n{}{name}:", "  ".repeat(depth)));
        seed.deserialize(LayoutRecorder { text: self.parent.text, depth }).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for NestedValues<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        Ok(de::SeqAccess::next_element_seed(self, seed)?.expect("a value follows its key"))
    }
}
