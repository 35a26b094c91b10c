//! Reads a stack trace as a chain of exceptions, and finds where the application met the root of it.

mod frame;
mod header;
mod parsed;
mod python;

use std::sync::LazyLock;

use memchr::memmem::Finder;

pub use frame::{FrameRules, StackFrame};
use header::{Exception, short_class};
pub use parsed::ParsedFailure;

/// Real chains have a handful of links. Beyond this, the middle ones are passed over.
const MAX_CHAIN: usize = 32;

/// Part of "Caused by: ", "[cause]: " and "cause: ", so that one pass finds them all.
static CAUSE: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("ause"));

#[derive(Default)]
pub struct Trace<'a> {
    /// Each exception's class and message, from the outermost to the root.
    pub headers: Vec<&'a str>,
    pub frame: Option<StackFrame<'a>>,
    /// That frame's line of code, where the runtime prints it.
    pub source: Option<&'a str>,
}

impl<'a> Trace<'a> {
    pub fn read(stack: &'a str, frame_rules: &FrameRules) -> Self {
        let (header, frames) = split(stack);
        if python::is_traceback(header, frames) {
            return python::read(stack, frame_rules);
        }
        let mut sections = sections(stack);
        let root = sections.len() - 1;
        let (root_header, root_frames) = if root == 0 { (header, frames) } else { split(sections[root]) };
        // The root may have died in a library's own thread or callback; then its wrappers say where.
        let wrappers = sections[..root].iter().rev().map(|section| split(section).1);
        let frame = [root_frames].into_iter().chain(wrappers).find_map(|frames| frame::innermost(frames, frame_rules));
        if root > 0 {
            sections[0] = &sections[0][..header.len().min(sections[0].len())];
        }
        sections.pop();
        // .NET puts the whole chain before the first frame.
        let mut rest = root_header;
        while let Some(arrow) =
            rest.contains(" ---> ").then(|| rest.find(" ---> ")).flatten().filter(|_| sections.len() < MAX_CHAIN)
        {
            sections.push(&rest[..arrow]);
            rest = &rest[arrow + 6..];
        }
        sections.push(rest);
        Self { headers: sections, frame, source: None }
    }

    /// Where the root exception's header starts in the `stack` that was read.
    pub fn root_offset(&self, stack: &str) -> usize {
        self.headers
            .last()
            .map_or(0, |root| root.as_ptr().addr().saturating_sub(stack.as_ptr().addr()).min(stack.len()))
    }
}

/// Whether a message is really a stack trace.
fn has_frames(text: &str) -> bool {
    memchr::memchr(b'\n', text.as_bytes()).is_some() && !split(text).1.is_empty()
}

/// Cuts the trace where each cause begins.
fn sections(stack: &str) -> Vec<&str> {
    let mut sections = Vec::with_capacity(4);
    let mut start = 0;
    for at in CAUSE.find_iter(stack.as_bytes()) {
        let Some(marker) = ["aused by: ", "ause]: ", "ause: "].iter().find(|marker| stack[at..].starts_with(*marker))
        else {
            continue;
        };
        let lead = stack[..at].strip_suffix(['c', 'C']).map(|lead| lead.strip_suffix('[').unwrap_or(lead));
        // A tab marks the cause of a suppressed exception, which is another chain.
        let Some(lead) = lead.map(|lead| lead.trim_end_matches(' ')).filter(|lead| lead.ends_with('\n')) else {
            continue;
        };
        let next = at + marker.len();
        if stack[next..].starts_with("[CIRCULAR")
            || !marker.starts_with("aused") && !header::starts_with_class(&stack[next..])
        {
            continue;
        }
        if sections.len() < MAX_CHAIN {
            sections.push(&stack[start.min(lead.len())..lead.len()]);
        }
        start = next;
    }
    let last = &stack[start..];
    let first_of_many = last.starts_with("AggregateError").then(|| last.split_once("[errors]: [\n")).flatten();
    match first_of_many {
        Some((group, members)) => sections.extend([group, members.trim_start()]),
        None => sections.push(last),
    }
    sections
}

/// The text before the first frame, and the rest.
fn split(section: &str) -> (&str, &str) {
    let mut previous = 0;
    for (start, line) in lines(section) {
        if frame::is_frame(line) || python::is_frame(line) {
            // Go names the function on the line before its file.
            let start = if frame::is_go_file(line) { previous } else { start };
            return (section[..start].trim_ascii_end(), &section[start..]);
        }
        previous = start;
    }
    (section.trim_ascii_end(), "")
}

/// Each line with its offset.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text.as_bytes()).chain([text.len()]).map(move |end| {
        let line = (start, text[start..end].trim_ascii_end());
        start = end + 1;
        line
    })
}
