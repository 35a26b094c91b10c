//! The `[links.NAME]` tables: templates that link a dead letter to the user's traces, logs or admin pages.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::intake::is_masked_value;
use crate::model::{Globs, Span, Time};

/// A name in braces. Any other brace is text, because the addresses of some log tools hold JSON.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| fixed(r"\{([\w.-]+)\}"));
/// A W3C `traceparent`: its version, trace id, span id and flags.
static TRACEPARENT: LazyLock<Regex> =
    LazyLock::new(|| fixed(r"^[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}"));

/// Every character is escaped but those that mean nothing in any part of an address.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// How far `{from}` and `{to}` lie from the death. A wider range finds earlier attempts, and more lines of other jobs.
const LOG_MARGIN: Span = Span::from_mins(15);
const FIELD_PREFIX: &str = "fields.";
const PLACEHOLDER_NAMES: [&str; 10] =
    ["id", "source", "queue", "job_type", "trace_id", "span_id", "from", "to", "from_ms", "to_ms"];

/// One `[links.NAME]` table. The page of a dead letter shows the link under that name.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkTemplate {
    /// The address. It may hold {id}, {fields.NAME}, {trace_id}, {span_id}, {source}, {queue}, {job_type}, and a range
    /// of time around the death as {from} and {to}, or {from_ms} and {to_ms}.
    pub url: String,
    /// Show the link only for the sources that match.
    #[serde(default)]
    pub source: Globs,
    /// Show the link only for the dead letter queues that match.
    #[serde(default)]
    pub queue: Globs,
    /// Show the link only for the job types that match.
    #[serde(default)]
    pub job_type: Globs,
}

/// What a template can use of one dead letter. All of it is masked.
pub struct LinkValues<'a> {
    pub source: &'a str,
    pub queue: &'a str,
    pub job_type: &'a str,
    pub id: Option<&'a str>,
    pub fields: &'a BTreeMap<String, String>,
    pub died_at: Time,
}

impl LinkTemplate {
    /// The error follows the words "links.NAME.url".
    pub fn validate(&self) -> Result<(), String> {
        let after_scheme = self.url.strip_prefix("https://").or_else(|| self.url.strip_prefix("http://"));
        let after_scheme = after_scheme.ok_or("must start with https:// or http://")?;
        // Whoever can make a job fail chooses the values, so they must not choose the site.
        let host = after_scheme.split(['/', '?', '#']).next().unwrap_or_default();
        if host.is_empty() || host.contains(['{', '\\']) {
            return Err("must have a fixed host: a placeholder may stand only in the path or after it".into());
        }
        for (_, [name]) in PLACEHOLDER.captures_iter(&self.url).map(|found| found.extract()) {
            if !PLACEHOLDER_NAMES.contains(&name) && !name.starts_with(FIELD_PREFIX) {
                let known = PLACEHOLDER_NAMES.join("}, {");
                return Err(format!("has the unknown placeholder {{{name}}}: use {{fields.NAME}}, {{{known}}}"));
            }
        }
        Ok(())
    }

    /// The address for one dead letter. There is none if the template is for others, or lacks a value.
    pub fn expand(&self, values: &LinkValues<'_>) -> Option<String> {
        if !(self.source.admits(values.source)
            && self.queue.admits(values.queue)
            && self.job_type.admits(values.job_type))
        {
            return None;
        }
        let mut address = String::new();
        let mut copied = 0;
        for found in PLACEHOLDER.captures_iter(&self.url) {
            let value = values.get(&found[1])?;
            // A masked value would lead nowhere. A browser reads dots alone as a step in the path, even when escaped.
            if is_masked_value(&value) || value.trim_matches('.').is_empty() {
                return None;
            }
            let place = found.get(0)?;
            address.push_str(&self.url[copied..place.start()]);
            address.extend(utf8_percent_encode(&value, ESCAPED));
            copied = place.end();
        }
        Some(address + &self.url[copied..])
    }
}

impl LinkValues<'_> {
    fn get(&self, placeholder: &str) -> Option<String> {
        let from = self.died_at - LOG_MARGIN;
        let to = self.died_at + LOG_MARGIN;
        Some(match placeholder {
            "id" => self.id?.into(),
            "source" => self.source.into(),
            "queue" => self.queue.into(),
            "job_type" => self.job_type.into(),
            "trace_id" => self.traceparent()?[1].into(),
            "span_id" => self.traceparent()?[2].into(),
            "from" => from.to_string(),
            "to" => to.to_string(),
            "from_ms" => from.millis().to_string(),
            "to_ms" => to.millis().to_string(),
            field => self.fields.get(field.strip_prefix(FIELD_PREFIX)?)?.clone(),
        })
    }

    /// The parts of the first kept field that is a `traceparent`, whatever its name.
    fn traceparent(&self) -> Option<regex::Captures<'_>> {
        self.fields.values().find_map(|value| TRACEPARENT.captures(value))
    }
}

fn fixed(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is fixed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(url: &str) -> LinkTemplate {
        LinkTemplate {
            url: url.into(),
            source: Globs::default(),
            queue: Globs::new(["bill*"]),
            job_type: Globs::default(),
        }
    }

    #[test]
    fn values_are_escaped_and_a_link_that_would_lead_nowhere_is_left_out() {
        let fields = [
            ("order", "a/b?c=d&e#\"가"),
            ("customer", "<email>~kqzvxmfaeobwd"),
            ("up", ".."),
            ("trace", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"),
        ];
        let fields = &fields.map(|(name, value)| (name.into(), value.into())).into();
        let died_at = Time::from_millis(1_000_000);
        let values =
            LinkValues { source: "main", queue: "billing", job_type: "charge", id: Some("7"), fields, died_at };
        for (path, expected) in [
            ("{fields.order}", Some("a%2Fb%3Fc%3Dd%26e%23%22%EA%B0%80")),
            ("{trace_id}/{span_id}", Some("4bf92f3577b34da6a3ce929d0e0e4736/00f067aa0ba902b7")),
            (r#"?q={"id":"{id}","from":{from_ms}}"#, Some(r#"?q={"id":"7","from":100000}"#)),
            ("{fields.customer}", None),
            ("{fields.up}/x", None),
            ("{fields.absent}", None),
        ] {
            let template = template(&format!("https://example.com/{path}"));
            assert_eq!(template.validate(), Ok(()));
            assert_eq!(template.expand(&values), expected.map(|path| format!("https://example.com/{path}")));
        }
        assert_eq!(template("https://example.com/").expand(&LinkValues { queue: "mail", ..values }), None);
    }

    #[test]
    fn a_wrong_template_is_refused() {
        for (url, problem) in [
            ("javascript:{id}", "must start with"),
            ("https://{id}.example.com/", "fixed host"),
            ("https:///{id}", "fixed host"),
            ("https://example.com/{order}", "{fields.NAME}"),
        ] {
            assert!(template(url).validate().unwrap_err().contains(problem), "{url}");
        }
    }
}
