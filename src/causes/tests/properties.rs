//! Tests what must hold for any input, on random inputs from fixed seeds. `DLQD_FUZZ_ROUNDS` sets how many are tried.

use fastrand::Rng;
use serde_json::Value;

use super::classifier;
use crate::model::Failure;

/// Returns the labelled errors of the fixture, one JSON object a line.
pub fn fixture() -> String {
    std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/causes/errors.ndjson")).unwrap()
}

/// Pieces of text that the parsers look for. They are put into real errors at random places.
#[rustfmt::skip]
const PIECES: [&str; 94] = [
    "\"", "'", "`", "\\", "\\\"", "\\n", "(", ")", "[", "]", "{", "}", "<", ">", ":", "::", "=", "=>", ",", ";", ".",
    "...", "-", "_", "/", "@", "%", "%40", "%25", "+", "$", " ", "\n", "\r\n", "\t", "é", "님", "は", "“", "”", "…",
    "😀", "\u{a0}", "\0", "0", "010", "4242", "1111", "503", "DE89", "://", ")=(", "password", "token ",
    "Authorization: ", "first_name=", "payload", "values (", "Failing row contains (", "[Source: ", "input_value=",
    " is not valid JSON", "Unexpected token '", "PRIVATE KEY-----", "eyJ", "aB3dE5gH7j", "\nCaused by: ",
    "\n  [cause]: ", " ---> ", "\n    at ", "\n  File \"", "\", line 1, in ", ":in `", "\n\t/a.go:1", "<email>",
    "select a from ", "`a` = ", "` in (", "<password>", "name=token,", "secret: |\n ", "\n#0 /a.php(1): ", "\n\nNext ", " in /a.php:1", "** (", "\n    lib/a.ex:1: ", "\n    (a) ", "panicked at ", "\n 1: a::", "\n 2: <a as b>::", "\npanic(", "exited in: ", "from a to ", "\u{1b}[",
];

/// Returns every message and stack trace of the fixture.
fn texts() -> Vec<String> {
    let fixture = fixture();
    let records = fixture.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records
        .flat_map(|record| ["error", "stack"].map(|field| record[field].as_str().map(String::from)))
        .flatten()
        .collect()
}

/// Returns one of the texts, or an empty one, with some random pieces put in.
fn mutated(rng: &mut Rng, texts: &[String]) -> String {
    let mut text = if rng.u8(..3) == 0 { String::new() } else { texts[rng.usize(..texts.len())].clone() };
    for _ in 0..rng.usize(1..16) {
        let start = text.floor_char_boundary(rng.usize(..=text.len().min(300)));
        let end = text.floor_char_boundary(start + [0, 0, 0, 1, 8, 4000][rng.usize(..6)]);
        text.replace_range(start..end, PIECES[rng.usize(..PIECES.len())]);
    }
    text
}

fn word(rng: &mut Rng, alphabet: &str, len: usize) -> String {
    (0..len).map(|_| char::from(alphabet.as_bytes()[rng.usize(..alphabet.len())])).collect()
}

#[test]
fn any_input_gives_a_bounded_result_that_no_cache_changes() {
    let rounds = std::env::var("DLQD_FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    let texts = texts();
    let cold = classifier();
    let mut warm = classifier();
    for seed in 0..rounds {
        let rng = &mut Rng::with_seed(seed);
        let [class, message, stack] = [8, 1, 2].map(|odds| (rng.u8(..odds) == 0).then(|| mutated(rng, &texts)));
        let failure = Failure { class: class.as_deref(), message: message.as_deref(), stack: stack.as_deref() };
        let first = warm.classify(&failure);
        let fresh = cold.clone().classify(&failure);
        assert_eq!((&first.cause, &first.error), (&fresh.cause, &fresh.error), "seed {seed}");
        assert_eq!(warm.classify(&failure).cause, fresh.cause, "seed {seed}");
        assert!(first.error.len() <= 1024 && first.cause.title.chars().count() <= 330, "seed {seed}");
        assert!(!first.cause.title.is_empty() && !first.cause.title.contains(char::is_control), "seed {seed}");
        assert!(warm.mask_stack(failure.stack.unwrap_or_default()).len() <= 16 << 10, "seed {seed}");
    }
}

/// If the time grew faster than the length of the text, this test would not finish.
#[test]
fn long_repeats_of_each_piece_are_read() {
    let mut classifier = classifier();
    for piece in PIECES {
        let text = format!("{piece}a").repeat(30_000 / (piece.len() + 1));
        let found = classifier.classify(&Failure { class: None, message: Some(&text), stack: Some(&text) });
        assert!(found.error.len() <= 1024 && classifier.mask_stack(&text).len() <= 16 << 10, "{piece:?}");
    }
}

#[test]
fn a_secret_planted_between_the_words_of_a_real_error_is_hidden() {
    let texts = texts();
    let mut classifier = classifier();
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let letters = word(rng, "qzxj", 8);
        let digits = word(rng, "0123456789", 4);
        let (planted, part) = match seed % 7 {
            0 => (format!("{letters}@example.com"), letters),
            1 => (format!("{letters}%40example.com"), letters),
            2 => (format!("password={letters}"), letters),
            3 => (format!("amqp://app:{letters}@mq"), letters),
            4 => (format!("Authorization: Bearer {letters}"), letters),
            5 => (format!("+44 7700 90{digits}"), format!("90{digits}")),
            _ => (format!("010-0{}-{digits}", &digits[1..]), format!("{}-{digits}", &digits[1..])),
        };
        let mut text = texts[rng.usize(..texts.len())].clone();
        let at = rng.choice(text.match_indices(' ').map(|(at, _)| at).collect::<Vec<_>>()).unwrap_or(0);
        text.insert_str(at, &format!(" {planted} "));
        let found = classifier.classify(&Failure { class: None, message: Some(&text), stack: Some(&text) });
        let shown = format!("{:?} {} {}", found.cause, found.error, classifier.mask_stack(&text));
        assert!(!shown.contains(&part), "seed {seed}: {planted} in {shown}");
    }
}

#[test]
fn ordinary_ids_come_through() {
    const HEX: &str = "0123456789abcdef";
    const BASE62: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let rng = &mut Rng::with_seed(1);
    let classifier = classifier();
    for _ in 0..3000 {
        let uuid = [8, 4, 4, 4, 12].map(|len| word(rng, HEX, len)).join("-");
        let number = rng.u64(1..10_000_000_000);
        let millis = rng.u64(1_500_000_000_000..2_000_000_000_000);
        let version = format!("{}.{}.{}+{}", rng.u8(..), rng.u8(..), rng.u16(..1000), word(rng, HEX, 7));
        let dated = format!("2026.{:02}.{:02}-{}", rng.u8(1..13), rng.u8(1..29), rng.u16(..));
        let sha = word(rng, HEX, 40);
        let object = word(rng, HEX, 24);
        let snowflake = rng.u64(1 << 57..1 << 63);
        let ids = [format!("order-{number}"), format!("{millis}-0"), format!("pi_{}", word(rng, BASE62, 24))];
        for id in ids.into_iter().chain([uuid, version, dated, sha, object, snowflake.to_string(), number.to_string()])
        {
            assert_eq!(classifier.mask(&id), id);
        }
    }
}

#[test]
fn distinct_errors_take_bounded_memory() {
    let rng = &mut Rng::with_seed(1);
    let mut classifier = classifier();
    for _ in 0..6000 {
        let message = format!("no column '{}'", word(rng, "abcdefghij", 100));
        classifier.classify(&Failure { message: Some(&message), ..Failure::default() });
    }
    assert!((1..4000).contains(&classifier.grouper.cached()));
}
