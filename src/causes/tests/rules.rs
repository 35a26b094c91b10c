//! Tests the user's rules in the `[causes]` table.

use serde_json::{Value, json};

use super::classifier;
use crate::causes::Classifier;
use crate::model::{Failure, Nature, NatureBasis};

fn with(config: Value) -> Result<Classifier, String> {
    Classifier::new(&serde_json::from_value(config).unwrap()).map_err(|error| error.to_string())
}

fn failure<'a>(class: &'a str, message: &'a str) -> Failure<'a> {
    Failure { class: Some(class), message: Some(message), stack: None }
}

#[test]
fn a_title_merges_and_a_capture_group_splits() {
    let mut classifier = with(json!({"rules": [
        {"class": "Stripe*", "title": "Stripe is failing"},
        {"message": "ENOTFOUND (\\S+)", "title": "Cannot resolve $1"},
        {"class": ["StripeCardError"], "nature": "transient"},
    ]}))
    .unwrap();
    let mut cause = |class, message| classifier.classify(&failure(class, message)).cause;
    let card = cause("stripe.StripeCardError", "declined");
    let key = cause("StripeKeyError", "invalid key");
    assert_eq!((&card.id, card.title.as_str()), (&key.id, "Stripe is failing"));
    assert_eq!((card.nature, key.nature), (Nature::Transient, Nature::Persistent));
    assert_eq!((card.nature_basis, key.nature_basis), (Some(NatureBasis::Rule), Some(NatureBasis::Class)));
    let first = cause("Error", "ENOTFOUND a.example");
    let second = cause("Error", "ENOTFOUND jane@example.com");
    assert_eq!([&first.title, &second.title], ["Cannot resolve a.example", "Cannot resolve <email>"]);
    assert_ne!(first.id, second.id);
}

#[test]
fn patterns_hide_more_and_less() {
    let classifier = with(json!({"mask": ["member (M\\d+)", "example"], "keep": ["PO \\d{3}-\\d{3}-\\d{4}"]})).unwrap();
    assert_eq!(
        classifier.mask("member M17, PO 415-555-0151, 415-555-0152, jane@example.com"),
        "member <masked>, PO 415-555-0151, <phone>, <email>"
    );
}

#[test]
fn frames_can_be_claimed_and_disowned() {
    let stack = "Error: x\n    at get (/app/http.js:1:2)\n    at pay (/app/node_modules/@acme/pay/i.js:1:2)";
    let config = json!({"library_frames": "*/http.js", "application_frames": "*/@acme/*", "rules": [{"function": "pay", "nature": "transient"}]});
    let cause = with(config).unwrap().classify(&Failure { stack: Some(stack), ..Failure::default() }).cause;
    assert_eq!((cause.function.as_deref(), cause.nature), (Some("pay"), Nature::Transient));
}

#[test]
fn the_method_follows_only_the_rules_that_regroup() {
    let method = |config| with(config).unwrap().method();
    assert_eq!(method(json!({"rules": [{"class": "A", "nature": "transient"}]})), classifier().method());
    assert_ne!(method(json!({"rules": [{"class": "A", "title": "a"}]})), classifier().method());
    assert_ne!(method(json!({"mask": ["a"]})), classifier().method());
}

#[test]
fn a_wrong_rule_is_named() {
    for (config, expected) in [
        (
            json!({"mask": ["a", "hunter2("]}),
            "causes.mask, pattern 2 is not a valid regular expression: unclosed group",
        ),
        (json!({"rules": [{"title": "a"}]}), "causes.rules, rule 1: give `class`, `message` or `function`"),
        (json!({"rules": [{"class": "A"}]}), "causes.rules, rule 1: give `title` or `nature`"),
        (json!({"rules": [{"class": "a.B", "title": "a"}]}), "causes.rules, rule 1: write `class` without its package"),
        (json!({"rules": [{"message": "(a)", "title": "$2"}]}), "causes.rules, rule 1: `title` names a group"),
    ] {
        let error = with(config).err().unwrap();
        assert!(error.starts_with(expected) && !error.contains("hunter2"), "{error}");
    }
}
