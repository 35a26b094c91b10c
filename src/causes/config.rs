//! The `[causes]` table, and its compiled form.

use regex::{Regex, RegexBuilder};
use serde::Deserialize;

use super::mask::Masker;
use super::trace::{Ownership, Reading};
use crate::model::{Globs, Nature};

const MAX_PATTERN_BYTES: usize = 1 << 20;

/// How errors are masked and grouped into causes. The defaults need no tuning.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CausesConfig {
    /// Regular expressions for further text to hide, such as your own member numbers. Where one has a
    /// capture group, only that group is hidden.
    pub mask: Vec<String>,
    /// Regular expressions for text that only looks personal, such as order numbers shaped like phone numbers.
    pub keep: Vec<String>,
    /// Files or functions that are your own code although they look like a library's, such as "*/node_modules/@acme/*".
    pub application_frames: Globs,
    /// Files or functions to pass over in a stack trace, such as a shared HTTP helper, so that its callers get a cause each.
    pub library_frames: Globs,
    /// Overrides of grouping and nature. The first matching rule with a title, and the first with a nature, apply.
    pub rules: Vec<RuleConfig>,
}

/// A rule applies when all of its conditions hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "CauseRule")]
pub struct RuleConfig {
    /// The class of any exception in the chain, without its package, such as "Stripe*Error".
    pub class: Globs,
    /// A regular expression to find in the masked message of the outermost or the root exception.
    pub message: Option<String>,
    /// The innermost application function, as a cause's title names it.
    pub function: Globs,
    /// Makes every matching error one cause with this title. With $1 or ${name} from `message`, each value gets its own.
    pub title: Option<String>,
    /// Whether an unchanged retry of the matching errors may succeed.
    pub nature: Option<Nature>,
}

/// Names the rule that is wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RuleError(String);

pub(super) struct Rules {
    pub masker: Masker,
    pub ownership: Ownership,
    overrides: Vec<(RuleConfig, Option<Regex>)>,
}

#[derive(Default)]
pub(super) struct Override {
    pub title: Option<String>,
    pub nature: Option<Nature>,
}

impl Rules {
    pub fn new(config: &CausesConfig) -> Result<Self, RuleError> {
        let patterns = |key: &str, patterns: &[String]| {
            let compiled = patterns
                .iter()
                .zip(1..)
                .map(|(pattern, number)| compile(pattern, &format!("causes.{key}, pattern {number}")));
            compiled.collect::<Result<Vec<_>, _>>()
        };
        let overrides =
            config.rules.iter().zip(1..).map(|(rule, number)| check(rule, &format!("causes.rules, rule {number}")));
        Ok(Self {
            masker: Masker { hide: patterns("mask", &config.mask)?, keep: patterns("keep", &config.keep)? },
            ownership: Ownership {
                application: config.application_frames.clone(),
                libraries: config.library_frames.clone(),
            },
            overrides: overrides.collect::<Result<_, _>>()?,
        })
    }

    /// `messages` are masked.
    pub fn overrides(&self, reading: &Reading<'_>, messages: [&str; 2]) -> Override {
        let function = || reading.frame.map(|frame| frame.name()).unwrap_or_default();
        let mut result = Override::default();
        for (rule, pattern) in &self.overrides {
            let message =
                messages.iter().find(|message| pattern.as_ref().is_none_or(|pattern| pattern.is_match(message)));
            let Some(message) = message else { continue };
            if !reading.classes().any(|class| rule.class.admits(class))
                || !rule.function.is_empty() && !rule.function.matches(&function())
            {
                continue;
            }
            result.nature = result.nature.or(rule.nature);
            if let (None, Some(title)) = (&result.title, &rule.title) {
                let expanded = result.title.insert(String::new());
                match pattern
                    .as_ref()
                    .filter(|pattern| pattern.captures_len() > 1)
                    .and_then(|pattern| pattern.captures(message))
                {
                    Some(groups) => groups.expand(title, expanded),
                    None => expanded.push_str(title),
                }
            }
        }
        result
    }
}

fn check(rule: &RuleConfig, name: &str) -> Result<(RuleConfig, Option<Regex>), RuleError> {
    let fault = if rule.class.is_empty() && rule.message.is_none() && rule.function.is_empty() {
        "give `class`, `message` or `function`, to say which errors it is for"
    } else if rule.title.is_none() && rule.nature.is_none() {
        "give `title` or `nature`, to say what it changes"
    } else if rule.title.as_ref().is_some_and(|title| title.trim().is_empty()) {
        "`title` is empty"
    } else if rule.class.patterns().any(|class| class.contains('.') || class.contains("::")) {
        "write `class` without its package, as in \"SocketTimeoutException\""
    } else {
        let pattern =
            rule.message.as_ref().map(|pattern| compile(pattern, &format!("{name}, `message`"))).transpose()?;
        if !pattern.as_ref().zip(rule.title.as_ref()).is_some_and(|(pattern, title)| lacks_group(pattern, title)) {
            return Ok((rule.clone(), pattern));
        }
        "`title` names a group that `message` does not have; write $$ for a dollar sign, and ${1} before a letter"
    };
    Err(RuleError(format!("{name}: {fault}")))
}

/// Such a reference would silently expand to nothing.
fn lacks_group(pattern: &Regex, title: &str) -> bool {
    let is_group = |name: &str| match name.parse::<usize>() {
        Ok(number) => number < pattern.captures_len(),
        Err(_) => name.is_empty() || pattern.capture_names().any(|known| known == Some(name)),
    };
    let is_unknown = |reference: &str| {
        !reference
            .trim_start_matches('{')
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .next()
            .is_some_and(is_group)
    };
    pattern.captures_len() > 1 && title.replace("$$", "").split('$').skip(1).any(is_unknown)
}

fn compile(pattern: &str, name: &str) -> Result<Regex, RuleError> {
    RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build().map_err(|error| {
        // The lines before the last repeat the pattern, which may spell out a secret.
        let reason = error.to_string();
        let reason = reason.lines().last().unwrap_or_default().trim_start_matches("error: ");
        RuleError(format!("{name} is not a valid regular expression: {reason}"))
    })
}
