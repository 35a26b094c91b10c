//! Combines the class, the message and the stack that a broker recorded into one account of the error.
//!
//! Any of the three may be missing, or may repeat another. The result names the root exception, the classes that wrap
//! it, and the application's frame.

use super::header::MAX_CLASS_BYTES;
use super::{Exception, FrameRules, StackFrame, Trace, is_trace, short_class};
use crate::model::Failure;

/// The length beyond which a line of code is ignored. It becomes a part of a cache's key.
const MAX_SOURCE_BYTES: usize = 400;
/// How many classes are followed inside one message. Each costs another search of it.
const MAX_WRAPPERS: usize = 8;

/// An error, taken apart. Nothing in it is masked yet.
pub struct ParsedFailure<'a> {
    /// The message that the job failed with.
    pub message: &'a str,
    /// The classes of the exceptions around the root, outermost first.
    pub wrappers: Vec<&'a str>,
    pub root: Exception<'a>,
    pub frame: Option<StackFrame<'a>>,
    /// The frame's line of code. It is set only when the message ends in quoted text, which may be a name or a value.
    pub source: Option<&'a str>,
}

impl<'a> ParsedFailure<'a> {
    pub fn new(failure: &Failure<'a>, frame_rules: &FrameRules) -> Self {
        let message = failure.message.map(str::trim_ascii).filter(|message| !message.is_empty());
        let stack = failure.stack.filter(|stack| !stack.trim_ascii().is_empty());
        // Some producers have one field, and put the whole trace in it.
        let (plain_message, trace_in_message) =
            if message.is_some_and(is_trace) { (None, message) } else { (message, None) };
        let read = |text| Trace::read(text, frame_rules);
        let Trace { mut headers, mut frame, source } = stack.or(trace_in_message).map(read).unwrap_or_default();
        // A stack may have only frames, and the message the rest of the trace.
        if let (Some(trace_in_message), [""]) = (trace_in_message, &headers[..]) {
            let in_message = read(trace_in_message);
            headers = in_message.headers;
            frame = frame.or(in_message.frame);
        }
        let printed = || headers.first().map(|header| Exception::from_header(header)).unwrap_or_default();
        let class = failure.class.map(short_class).filter(|class| (1..=MAX_CLASS_BYTES).contains(&class.len()));
        let mut root = Exception {
            class: class.unwrap_or_else(|| printed().class),
            message: plain_message.unwrap_or_else(|| printed().message),
        };
        let message = message.unwrap_or(root.message);

        let mut wrappers = Vec::new();
        // The recorded class may be that of a cause. Then the class that the trace starts with is a wrapper too.
        if headers.len() > 1
            && class.is_some_and(|class| !headers[0].split(':').next().is_some_and(|name| name.ends_with(class)))
        {
            wrappers.push(printed().class);
        }
        for header in headers.iter().skip(1) {
            wrappers.push(root.class);
            root = Exception::from_header(header);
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

    /// Returns every class of the chain, from the outermost to the root.
    pub fn classes(&self) -> impl Iterator<Item = &'a str> {
        self.wrappers.iter().copied().chain([self.root.class])
    }
}
