use std::sync::OnceLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Kind, Queue, Vhost};

/// A classic queue ignores the whole of a policy that has one of these.
const QUORUM_KEYS: [&str; 2] = ["dead-letter-strategy", "delivery-limit"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub name: String,
    pub priority: i64,
    pub definition: Value,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: String,
    #[serde(skip)]
    compiled: OnceLock<Option<Pattern>>,
}

/// A regular expression, perhaps led by `^(?!…)`: the one look-ahead that is common in policies.
struct Pattern {
    unless: Option<Regex>,
    rest: Regex,
}

impl Pattern {
    fn new(text: &str) -> Option<Self> {
        let Some(ahead) = text.strip_prefix("^(?!") else {
            return Some(Self { unless: None, rest: Regex::new(text).ok()? });
        };
        let anchored = |part: &str| Regex::new(&format!("^(?:{part})")).ok();
        ahead.match_indices(')').find_map(|(end, _)| {
            Some(Self { unless: Some(anchored(&ahead[..end])?), rest: anchored(&ahead[end + 1..])? })
        })
    }
}

impl Policy {
    /// Whether it is meant for such a queue. `None` when its pattern cannot be evaluated here.
    pub fn aims_at(&self, name: &str, kind: Kind) -> Option<bool> {
        match (self.apply_to.as_str(), kind) {
            ("all" | "queues", _)
            | ("classic_queues", Kind::Classic)
            | ("quorum_queues", Kind::Quorum)
            | ("streams", Kind::Stream) => {}
            _ => return Some(false),
        }
        let Pattern { unless, rest } = self.compiled.get_or_init(|| Pattern::new(&self.pattern)).as_ref()?;
        Some(rest.is_match(name) && !unless.as_ref().is_some_and(|unless| unless.is_match(name)))
    }

    pub fn has(&self, key: &str) -> bool {
        self.definition.get(key).is_some()
    }

    pub fn quorum_only_key(&self) -> Option<&'static str> {
        QUORUM_KEYS.into_iter().find(|key| self.has(key))
    }
}

impl Vhost {
    /// The API shows no policy on a queue until its first statistics, and none at all where those are off.
    pub(super) fn predict_policy(&self, queue: &mut Queue) {
        let mut definition = Map::new();
        for (policies, by_operator) in [(&self.policies, false), (&self.operator_policies, true)] {
            for policy in policies {
                match policy.aims_at(&queue.name, queue.kind) {
                    None => return,
                    Some(true) if queue.kind == Kind::Quorum || policy.quorum_only_key().is_none() => {
                        definition.extend(policy.definition.as_object().cloned().unwrap_or_default());
                        if !by_operator {
                            queue.policy = policy.name.as_str().into();
                        }
                        break;
                    }
                    Some(_) => {}
                }
            }
        }
        queue.effective_policy_definition = Some(definition.into());
    }

    /// A policy that would, or might, delete a classic queue of this name when it is unused.
    pub fn expiring_policy(&self, name: &str) -> Option<&Policy> {
        [&self.policies, &self.operator_policies].into_iter().find_map(|policies| {
            let decides = |policy: &&Policy| match policy.aims_at(name, Kind::Classic) {
                Some(aims) => aims && policy.quorum_only_key().is_none(),
                None => policy.has("expires"),
            };
            policies.iter().find(decides).filter(|policy| policy.has("expires"))
        })
    }
}
