//! Decides whether an unchanged retry of an error may succeed, and says what that is based on.
//!
//! `rules.toml` holds the rules, and the lists of phrases that they look for. The first rule that matches decides.
//! Where the wording could mean either, or no rule matches, the nature is `unknown`.

mod evidence;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use self::evidence::{NatureEvidence, PhraseIndex};
use super::phrases::{self, Phrases};
use crate::model::{Nature, NatureBasis};

/// How far apart two phrases may start for `near`: about five words. More would join unrelated clauses.
const NEAR_BYTES: usize = 32;

static TABLE: LazyLock<NatureTable> = LazyLock::new(|| phrases::load(include_str!("rules.toml")));
static INDEX: LazyLock<PhraseIndex> = LazyLock::new(|| PhraseIndex::new(&TABLE.lists));

/// A nature, and the reason for it.
#[derive(Clone, Copy, Default)]
pub struct Judgement {
    pub nature: Nature,
    /// `None` when nothing speaks for either nature.
    pub basis: Option<NatureBasis>,
}

/// The contents of `rules.toml`, which explains each field.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NatureTable {
    declares_persistent: Phrases,
    declares_transient: Phrases,
    interruptions: Phrases,
    misleading_classes: Phrases,
    vague_classes: Phrases,
    rules: Vec<NatureRule>,
    lists: BTreeMap<String, Phrases>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NatureRule {
    nature: Nature,
    basis: Option<NatureBasis>,
    class: Option<String>,
    says: Option<String>,
    and: Option<String>,
    near: Option<String>,
    #[serde(default)]
    status: Vec<u16>,
    #[serde(default)]
    sqlstate: Phrases,
}

/// Returns the nature that a class declares in its name, as `RetryableError` does.
pub fn declared(class: &str) -> Option<Nature> {
    // This runs for every class of every error. Each declaring word has one of these parts, and few other classes do.
    let is_part = |three: &[u8]| matches!(three, b"etr" | b"cov" | b"sie" | b"rma" | b"mpo" | b"Fat" | b"Req");
    if !class.as_bytes().windows(3).any(is_part) {
        None
    } else if TABLE.declares_persistent.any_in(class) {
        Some(Nature::Persistent)
    } else if TABLE.declares_transient.any_in(class) {
        Some(Nature::Transient)
    } else {
        None
    }
}

/// Judges an error by its root's class, its message's template, and the nature that a class in its chain declares.
pub fn judge(class: &str, template: &str, declared: Option<Nature>) -> Judgement {
    if TABLE.interruptions.any_starts(template) {
        return Judgement { nature: Nature::Transient, basis: Some(NatureBasis::Wording) };
    }
    if let Some(nature) = declared
        && !TABLE.misleading_classes.any_starts(class)
    {
        return Judgement { nature, basis: Some(NatureBasis::Declared) };
    }
    let class = if TABLE.vague_classes.has(class) { "" } else { class };
    let evidence = NatureEvidence::new(class, template, &INDEX);
    TABLE.rules.iter().find_map(|rule| rule.apply(&evidence)).unwrap_or_default()
}

impl NatureRule {
    /// Returns the rule's judgement, if all of its conditions hold.
    fn apply(&self, evidence: &NatureEvidence) -> Option<Judgement> {
        let in_class = |list: &String| evidence.positions(list).any(|at| evidence.is_in_class(at));
        let anywhere = |list: &String| evidence.positions(list).next().is_some();
        let is_near = |list: &String| {
            let mut starts = evidence.positions(self.says.as_deref().unwrap_or_default());
            starts.any(|at| evidence.positions(list).any(|other| other.abs_diff(at) <= NEAR_BYTES))
        };
        let holds = self.class.as_ref().is_none_or(in_class)
            && self.says.as_ref().is_none_or(anywhere)
            && self.and.as_ref().is_none_or(anywhere)
            && self.near.as_ref().is_none_or(is_near)
            && (self.status.is_empty() || evidence.status.is_some_and(|status| self.status.contains(&status)))
            && (self.sqlstate.is_empty() || evidence.sqlstate.as_ref().is_some_and(|it| self.sqlstate.any_starts(it)));
        if !holds {
            return None;
        }
        let basis = match self.basis {
            Some(NatureBasis::Wording) if self.says.as_ref().is_some_and(in_class) => Some(NatureBasis::Class),
            basis => basis,
        };
        Some(Judgement { nature: self.nature, basis })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_and_the_lists_fit_together() {
        let named = TABLE.rules.iter().flat_map(|rule| [&rule.class, &rule.says, &rule.and, &rule.near]).flatten();
        let named: std::collections::BTreeSet<_> = named.collect();
        assert_eq!(named, TABLE.lists.keys().collect());
        assert!(TABLE.rules.iter().all(|rule| rule.basis.is_none() == (rule.nature == Nature::Unknown)));
        for phrase in TABLE.lists.values().flat_map(|list| list.iter()) {
            assert_eq!(evidence::words(phrase).trim(), phrase.trim(), "no text can match this phrase");
        }
        assert!(TABLE.declares_persistent.iter().all(|word| declared(word) == Some(Nature::Persistent)));
        assert!(TABLE.declares_transient.iter().all(|word| declared(word) == Some(Nature::Transient)));
    }
}
