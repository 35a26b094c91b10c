//! Finds the root of an error: what went wrong, whichever function met it.
//!
//! An error that says that a dependency is failing gets that dependency as its root, as exactly as the error names
//! it. Any other error gets a hash of its cause's title without the function. `phrases.toml` holds the wording.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use siphasher::sip::SipHasher13;

use crate::model::{Cause, Nature, Root, RootKind, clip};

/// How much of an error is read. Drivers name the fault and the address first, and more would only cost time.
const MAX_READ_BYTES: usize = 400;

/// The contents of `phrases.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RootPhrases {
    connection_faults: AnyPhrase,
    restarts: AnyPhrase,
    web_ports: Vec<u16>,
    products: Vec<KnownProduct>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KnownProduct {
    title: String,
    ports: Vec<u16>,
    names: AnyPhrase,
    outages: AnyPhrase,
}

/// A list of phrases, compiled to find any of them in the result of [`words_of`].
#[derive(Deserialize)]
#[serde(from = "Vec<String>")]
struct AnyPhrase(Regex);

static PHRASES: LazyLock<RootPhrases> = LazyLock::new(|| {
    let file = config::File::from_str(include_str!("phrases.toml"), config::FileFormat::Toml);
    let phrases = config::Config::builder().add_source(file).build().and_then(config::Config::try_deserialize);
    phrases.expect("phrases.toml is compiled in, and the tests load it")
});

/// A port after an address, as in `db:5432`, `port=443` and `('10.0.0.5', 5432)`.
static PORT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?i-u)(?:[a-z0-9\]>`]:`?|\bport[ =:]+|', )([0-9]{2,5})(?:(?u:[^0-9:])|: |:$|$)"#));
/// A host in a URL, after a word that introduces one, or before a port.
static HOST: LazyLock<Regex> = LazyLock::new(|| {
    let host = r"([a-z][a-z0-9_-]*(?:\.[a-z0-9_-]+)*)";
    pattern(&format!(
        r#"(?i-u)https?://{host}|(?:enotfound |eai_again |host=['"]|tcp: lookup ){host}|\b{host}:[0-9]{{2,5}}\b"#
    ))
});

/// The root of an error, given its cause and its masked message. It is `None` if no error was recorded.
pub fn root_of(cause: &Cause, error: &str) -> Option<Root> {
    if !cause.has_error() {
        return None;
    }
    let in_function = cause.function.as_ref().and_then(|function| {
        let before = cause.title.strip_suffix(function.as_str())?;
        before.strip_suffix(" in ")
    });
    let title = in_function.unwrap_or(&cause.title);
    if cause.nature != Nature::Persistent
        && let Some(dependency) = failing_dependency(title, clip(error, MAX_READ_BYTES), cause.nature)
    {
        return Some(dependency);
    }
    // A class without a message says too little to link the errors of two functions.
    let text = if cause.class.as_deref() == Some(title) { &cause.title } else { title };
    let kind = if cause.nature == Nature::Transient { RootKind::Transient } else { RootKind::Error };
    Some(Root::new(kind, &format!("{:012x}", SipHasher13::new().hash(text.as_bytes()) >> 16)))
}

/// Whether an error says that the server itself is stopping or starting.
pub(super) fn is_server_restart(cause: &Cause) -> bool {
    PHRASES.restarts.is_in(&words_of(&cause.title))
}

fn failing_dependency(title: &str, error: &str, nature: Nature) -> Option<Root> {
    let words = words_of(title) + &words_of(error);
    let products = &PHRASES.products;
    let root_of_product = |product: &KnownProduct| Root::new(RootKind::Product, &product.title);
    if let Some(product) = products.iter().find(|product| product.outages.is_in(&words)) {
        return Some(root_of_product(product));
    }
    if !PHRASES.connection_faults.is_in(&words) {
        // A web service also fails by answering, for example with the status 503.
        let is_web_fault = nature == Nature::Transient && error.contains("://");
        return if is_web_fault { host_in(error) } else { None };
    }
    let port = PORT.captures(error).and_then(|found| found[1].parse::<u16>().ok());
    let by_port = products.iter().find(|product| port.is_some_and(|port| product.ports.contains(&port)));
    if let Some(product) = by_port.or_else(|| products.iter().find(|product| product.names.is_in(&words))) {
        return Some(root_of_product(product));
    }
    Some(match port {
        Some(port) if PHRASES.web_ports.contains(&port) => {
            host_in(error).unwrap_or_else(|| Root::new(RootKind::Host, "a web service"))
        }
        Some(port) if !error.contains("http") => Root::new(RootKind::Port, &port.to_string()),
        _ => host_in(error).unwrap_or_else(|| Root::new(RootKind::Connection, "unknown")),
    })
}

fn host_in(error: &str) -> Option<Root> {
    let host = HOST.captures(error)?.iter().skip(1).flatten().next()?;
    Some(Root::new(RootKind::Host, &host.as_str().to_ascii_lowercase()))
}

/// The words of a text in lower case, each with one space before and after it.
fn words_of(text: &str) -> String {
    let mut words = String::with_capacity(text.len() + 2);
    words.push(' ');
    for word in text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty()) {
        words.push_str(word);
        words.push(' ');
    }
    words.make_ascii_lowercase();
    words
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is compiled in, and the tests use it")
}

impl AnyPhrase {
    fn is_in(&self, words: &str) -> bool {
        self.0.is_match(words)
    }
}

impl From<Vec<String>> for AnyPhrase {
    fn from(phrases: Vec<String>) -> Self {
        Self(pattern(&format!(" (?:{})", phrases.join("|"))))
    }
}
