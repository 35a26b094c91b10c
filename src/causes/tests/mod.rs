//! Unit tests of masking and grouping, and the helpers that they share. Most tests are tables of cases that go through
//! `Classifier`.

mod grouping;
mod masking;
mod nature;
mod properties;
mod rules;
mod traces;

use std::sync::Arc;

use super::{CausesConfig, Classifier};
use crate::model::{Cause, Failure};

fn classifier() -> Classifier {
    Classifier::new(&CausesConfig::default()).unwrap()
}

fn cause(message: &str) -> Arc<Cause> {
    classifier().classify(&Failure { message: Some(message), ..Failure::default() }).cause
}

fn cause_of_stack(stack: &str) -> Arc<Cause> {
    classifier().classify(&Failure { stack: Some(stack), ..Failure::default() }).cause
}

/// Runs each `input  =>  expected` line of a table, and reports every one that differs.
/// A line with no arrow must come through unchanged. `␤` is a line break.
#[track_caller]
fn check(table: &str, run: impl Fn(&str) -> String) {
    let rows = table.lines().map(str::trim).filter(|row| !row.is_empty());
    let wrong = rows.filter_map(|row| {
        let (input, expected) = row.rsplit_once("  =>  ").unwrap_or((row, row));
        let got = run(&input.replace('␤', "\n")).replace('\n', "␤");
        (got != expected).then(|| format!("\n   input {input}\n     got {got}\nexpected {expected}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}
