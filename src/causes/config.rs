//! The `[causes]` table of the config file, with which users adjust masking, grouping and nature. This file also
//! checks the rules, compiles them, and finds the ones that apply to an error.

use regex::{Regex, RegexBuilder};
use serde::Deserialize;

use super::mask::Masker;
use super::trace::{FrameRules, ParsedFailure};
use crate::model::{Globs, Nature};

/// The most memory that one compiled regular expression may take.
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

/// A mistake in the `[causes]` table. The message names the rule and says what is wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RuleError(String);

/// The `[causes]` table, checked and compiled.
pub(super) struct CompiledRules {
    pub masker: Masker,
    pub frame_rules: FrameRules,
    overrides: Vec<CompiledRule>,
}

struct CompiledRule {
    rule: RuleConfig,
    /// The compiled form of the rule's `message`.
    pattern: Option<Regex>,
}

/// What the user's rules say about one error.
#[derive(Default)]
pub(super) struct RuleEffects {
    pub title: Option<String>,
    pub nature: Option<Nature>,
}

impl CompiledRules {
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
            frame_rules: FrameRules {
                application: config.application_frames.clone(),
                libraries: config.library_frames.clone(),
            },
            overrides: overrides.collect::<Result<_, _>>()?,
        })
    }

    /// Applies the rules to an error. `messages` are the masked messages of its root and its outermost exception.
    pub fn overrides(&self, parsed: &ParsedFailure<'_>, messages: [&str; 2]) -> RuleEffects {
        let function = || parsed.frame.map(|frame| frame.name()).unwrap_or_default();
        let mut result = RuleEffects::default();
        for CompiledRule { rule, pattern } in &self.overrides {
            let message =
                messages.iter().find(|message| pattern.as_ref().is_none_or(|pattern| pattern.is_match(message)));
            let Some(message) = message else { continue };
            if !parsed.classes().any(|class| rule.class.admits(class))
                || !rule.function.is_empty() && !rule.function.matches(&function())
            {
                continue;
            }
            result.nature = result.nature.or(rule.nature);
            if let (None, Some(title)) = (&result.title, &rule.title) {
                result.title = Some(expand_title(title, pattern.as_ref(), message));
            }
        }
        result
    }
}

/// Returns the title with `$1` and `${name}` replaced by the groups that `pattern` finds in the message.
fn expand_title(title: &str, pattern: Option<&Regex>, message: &str) -> String {
    let with_groups = pattern.filter(|pattern| pattern.captures_len() > 1);
    let Some(groups) = with_groups.and_then(|pattern| pattern.captures(message)) else { return title.into() };
    let mut expanded = String::new();
    groups.expand(title, &mut expanded);
    expanded
}

/// Checks and compiles one rule. `name` is how an error message refers to it.
fn check(rule: &RuleConfig, name: &str) -> Result<CompiledRule, RuleError> {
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
            return Ok(CompiledRule { rule: rule.clone(), pattern });
        }
        "`title` names a group that `message` does not have; write $$ for a dollar sign, and ${1} before a letter"
    };
    Err(RuleError(format!("{name}: {fault}")))
}

/// Returns whether the title names a group that the pattern lacks. That would silently expand to nothing.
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
