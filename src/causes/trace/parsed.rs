//! Reconciles a failure's class, message and stack, any of which may be missing or may repeat another.

use super::{Exception, FrameRules, StackFrame, Trace, has_frames, short_class};
use crate::model::Failure;

const MAX_CLASS_BYTES: usize = 200;
const MAX_SOURCE_BYTES: usize = 400;
const MAX_WRAPPERS: usize = 8;

pub struct ParsedFailure<'a> {
    /// The message that the job failed with.
    pub message: &'a str,
    /// The classes of the exceptions around the root, outermost first.
    pub wrappers: Vec<&'a str>,
    pub root: Exception<'a>,
    pub frame: Option<StackFrame<'a>>,
    /// The frame's line of code, when the message alone cannot say whether it is a name or a value.
    pub source: Option<&'a str>,
}

impl<'a> ParsedFailure<'a> {
    pub fn new(failure: &Failure<'a>, frame_rules: &FrameRules) -> Self {
        let message = failure.message.map(str::trim_ascii).filter(|message| !message.is_empty());
        let stack = failure.stack.filter(|stack| !stack.trim_ascii().is_empty());
        // Some producers have one field, and put the whole trace in it.
        let (bare, traced) = if message.is_some_and(has_frames) { (None, message) } else { (message, None) };
        let Trace { headers, frame, source } =
            stack.or(traced).map(|stack| Trace::read(stack, frame_rules)).unwrap_or_default();
        let printed = || headers.first().map(|header| Exception::from_header(header)).unwrap_or_default();
        let class = failure.class.map(short_class).filter(|class| (1..=MAX_CLASS_BYTES).contains(&class.len()));
        let mut root = Exception {
            class: class.unwrap_or_else(|| printed().class),
            message: bare.unwrap_or_else(|| printed().message),
        };
        let message = message.unwrap_or(root.message);

        let mut wrappers = Vec::new();
        // The failure's class may be a cause's, or more exact than the one printed.
        if headers.len() > 1
            && class.is_some_and(|class| !headers[0].split(':').next().is_some_and(|name| name.ends_with(class)))
        {
            wrappers.push(printed().class);
        }
        for header in headers.iter().skip(1) {
            wrappers.push(std::mem::replace(&mut root, Exception::from_header(header)).class);
        }
        for _ in 0..MAX_WRAPPERS {
            let Some(inner) = root.wrapped() else { break };
            wrappers.push(root.class);
            // Node's plain Error says less than its wrapper.
            root = if inner.class == "Error" && !root.class.is_empty() {
                Exception { class: root.class, ..inner }
            } else {
                inner
            };
        }
        let source = source.filter(|source| source.len() <= MAX_SOURCE_BYTES && root.message.ends_with(['\'', '"']));
        Self { message, wrappers, root, frame, source }
    }

    pub fn classes(&self) -> impl Iterator<Item = &'a str> {
        self.wrappers.iter().copied().chain([self.root.class])
    }
}
