//! Reads Python's tracebacks.
//!
//! They are in the opposite order to most languages: the root exception comes first, the innermost frame is the last,
//! and the message follows the frames. A fixed sentence joins each traceback to the next.

use super::frame::{FrameCandidate, FrameOwner, FrameRules, MAX_FRAME_BYTES, Naming, StackFrame};
use super::{MAX_CHAIN, PHRASES, Trace, lines};

const CAUSED: &str = "The above exception was the direct cause of the following exception:";
const HANDLING: &str = "During handling of the above exception, another exception occurred:";
const FIRST_OF_GROUP: &str = "+---------------- 1 ----------------";

/// One exception's traceback.
#[derive(Default)]
struct Traceback<'a> {
    /// The class and the message.
    header: &'a str,
    /// The innermost frame of the application.
    frame: Option<StackFrame<'a>>,
    /// That frame's line of code.
    source: Option<&'a str>,
    /// Whether the outermost frame, which caught it, is the application's.
    caught_by_application: bool,
    /// Whether the innermost frame is the application's own `raise`.
    raised_by_application: bool,
    /// Whether it was raised while the one before it was being handled, with no `from`.
    is_incidental: bool,
}

/// Returns the line without its indent, and without the margin that exception groups draw.
fn unindented(line: &str) -> &str {
    line.trim_start_matches([' ', '|'])
}

pub fn is_frame(line: &str) -> bool {
    unindented(line).starts_with("File \"") && line.contains("\", line ")
}

pub fn is_traceback(header: &str, frames: &str) -> bool {
    unindented(frames).starts_with("File \"") || frames.is_empty() && header.starts_with("Traceback (")
}

pub fn read<'a>(stack: &'a str, frame_rules: &FrameRules) -> Trace<'a> {
    // Of an exception group, the first member is taken for the root. `contains` is much faster than a search that fails.
    let group = if stack.contains(FIRST_OF_GROUP) { stack.rsplit_once(FIRST_OF_GROUP) } else { None };
    let mut chain = Vec::new();
    if let Some((_, members)) = group {
        let end =
            lines(members).find(|(_, line)| line.trim_start().starts_with("+-")).map_or(members.len(), |(at, _)| at);
        read_tracebacks(&members[..end], frame_rules, &mut chain);
    }
    read_tracebacks(group.map_or(stack, |(outer, _)| outer), frame_rules, &mut chain);
    // A call that fails within the application's `except` is a fault of its own, not a wrapper.
    let stands_alone = |at: &usize| {
        let traceback = &chain[*at];
        traceback.is_incidental && chain[at - 1].caught_by_application && !traceback.raised_by_application
    };
    let chain = &chain[(1..chain.len()).rfind(stands_alone).unwrap_or(0)..];
    let site = chain.iter().find(|traceback| traceback.frame.is_some());
    Trace {
        headers: chain.iter().rev().map(|traceback| traceback.header).collect(),
        frame: site.and_then(|traceback| traceback.frame),
        source: site.and_then(|traceback| traceback.source),
    }
}

/// Adds each traceback in `text` to `chain`, with the root first.
fn read_tracebacks<'a>(text: &'a str, frame_rules: &FrameRules, chain: &mut Vec<Traceback<'a>>) {
    let mut traceback = Traceback::default();
    let mut header_start = None;
    let mut frame_indent = None;
    let mut wants_source = false;
    let mut finish = |mut traceback: Traceback<'a>, start: Option<usize>, end: usize| {
        traceback.header = text[start.unwrap_or(end)..end].trim_end_matches([' ', '|', '\n', '\r', '+', '-']);
        chain.truncate(MAX_CHAIN);
        chain.push(traceback);
    };
    for (at, line) in lines(text) {
        let body = unindented(line);
        let indent = line.len() - body.len();
        if body == CAUSED || body == HANDLING {
            finish(traceback, header_start, at);
            traceback = Traceback { is_incidental: body == HANDLING, ..Traceback::default() };
            header_start = None;
            frame_indent = None;
            wants_source = false;
        } else if let Some(candidate) = frame(body) {
            let frame = candidate.frame;
            let is_application = frame_rules.owner(candidate) == FrameOwner::Application;
            traceback.caught_by_application |= is_application && frame_indent.is_none();
            traceback.raised_by_application = is_application;
            // From Python 3.12 on, a comprehension has no frame. Skipping it keeps the cause the same across versions.
            if is_application && !frame.function.ends_with("comp>") && frame.function != "<genexpr>" {
                traceback.frame = Some(frame);
            }
            if is_application {
                traceback.source = None;
            }
            header_start = None;
            frame_indent = Some(indent);
            wants_source = is_application;
        } else if header_start.is_some() || body.is_empty() || body.ends_with("(most recent call last):") {
            continue;
        } else if frame_indent.is_none_or(|frame_indent| indent < frame_indent) {
            header_start = Some(at + indent);
        } else if wants_source {
            wants_source = false;
            traceback.source = Some(body);
            traceback.raised_by_application = body.starts_with("raise");
        }
    }
    finish(traceback, header_start, text.len());
}

/// Reads `File "/path/file.py", line 1, in function`.
fn frame(body: &str) -> Option<FrameCandidate<'_>> {
    if body.len() > MAX_FRAME_BYTES {
        return None;
    }
    let rest = body.strip_prefix("File \"")?;
    let (file, rest) = rest.split_once('"')?;
    let function = rest
        .strip_prefix(", line ")?
        .trim_start_matches(|c: char| c.is_ascii_digit())
        .strip_prefix(", in ")
        .unwrap_or("");
    let is_library = file.starts_with('<') || PHRASES.python_libraries.any_in(file) || !file.ends_with(".py");
    Some(FrameCandidate::new(Naming::WithFile, function, file, FrameOwner::library_if(is_library)))
}
