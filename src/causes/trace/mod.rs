//! Reads a stack trace as a chain of exceptions, and finds the application's frame that is nearest to the root.
//!
//! The root is the innermost exception, which caused the others. `ParsedFailure` is the entry point. This file tells
//! the language from the first frame, and passes the trace to the reader for that language.

mod common;
mod elixir;
mod frame;
mod header;
mod parsed;
mod php;
mod phrases;
mod python;
mod rust;

pub use self::frame::{FrameRules, StackFrame};
use self::header::{Exception, short_class};
pub use self::parsed::ParsedFailure;
use self::phrases::PHRASES;

/// How many exceptions of a chain are read, besides the root. Real chains have only a few.
const MAX_CHAIN: usize = 32;

/// What a stack trace says.
#[derive(Default)]
pub struct Trace<'a> {
    /// The text with each exception's class and message, from the outermost to the root.
    pub headers: Vec<&'a str>,
    /// The innermost frame of the application.
    pub frame: Option<StackFrame<'a>>,
    /// That frame's line of code, where the runtime prints it.
    pub source: Option<&'a str>,
}

impl<'a> Trace<'a> {
    pub fn read(stack: &'a str, rules: &FrameRules) -> Self {
        let (header, frames) = split(stack);
        let first_frame = lines(frames).next().map_or("", |(_, line)| line);
        if python::is_traceback(header, frames) {
            python::read(stack, rules)
        } else if php::is_frame(first_frame) {
            php::read(stack, rules)
        } else if elixir::is_frame(first_frame) {
            elixir::read(header, frames, rules)
        } else if rust::is_frame(first_frame) || rust::is_panic(header) {
            rust::read(header, frames, rules)
        } else {
            common::read(stack, header, frames, rules)
        }
    }

    /// Returns where the root exception's header starts in `stack`, which must be the text that was read.
    pub fn root_offset(&self, stack: &str) -> usize {
        let Some(root) = self.headers.last() else { return 0 };
        root.as_ptr().addr().saturating_sub(stack.as_ptr().addr()).min(stack.len())
    }
}

/// Returns whether a message is really a stack trace.
fn is_trace(text: &str) -> bool {
    rust::is_panic(text) || memchr::memchr(b'\n', text.as_bytes()).is_some() && !split(text).1.is_empty()
}

/// Returns the text before the first frame, and the rest.
fn split(section: &str) -> (&str, &str) {
    let mut previous = 0;
    for (start, line) in lines(section) {
        if common::is_frame(line)
            || python::is_frame(line)
            || php::is_frame(line)
            || elixir::is_frame(line)
            || rust::is_frame(line)
        {
            // Go names the function on the line before its file.
            let start = if common::is_go_file(line) { previous } else { start };
            return (section[..start].trim_ascii_end(), &section[start..]);
        }
        previous = start;
    }
    (section.trim_ascii_end(), "")
}

/// Returns each line with its offset, and without the white space at its end.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text.as_bytes()).chain([text.len()]).map(move |end| {
        let line = (start, text[start..end].trim_ascii_end());
        start = end + 1;
        line
    })
}
