//! Python's tracebacks, which put the root first and each message after its frames.

use super::frame::{FrameOwner, FrameRules, MAX_FRAME_BYTES, StackFrame};
use super::{MAX_CHAIN, Trace, lines};

const CAUSED: &str = "The above exception was the direct cause of the following exception:";
const HANDLING: &str = "During handling of the above exception, another exception occurred:";
const FIRST_OF_GROUP: &str = "+---------------- 1 ----------------";

/// One exception's traceback.
#[derive(Default)]
struct Block<'a> {
    header: &'a str,
    /// The innermost frame of the application, and its line of code.
    frame: Option<StackFrame<'a>>,
    source: Option<&'a str>,
    /// Whether the outermost frame, which caught it, is the application's.
    caught_by_application: bool,
    /// Whether the innermost frame is the application's own `raise`.
    raised_by_application: bool,
    /// It was raised while the one before it was being handled, with no `from`.
    is_incidental: bool,
}

/// Exception groups draw a margin.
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
    let group = stack.contains(FIRST_OF_GROUP).then(|| stack.rsplit_once(FIRST_OF_GROUP)).flatten();
    let mut chain = Vec::new();
    if let Some((_, members)) = group {
        let end =
            lines(members).find(|(_, line)| line.trim_start().starts_with("+-")).map_or(members.len(), |(at, _)| at);
        blocks(&members[..end], frame_rules, &mut chain);
    }
    blocks(group.map_or(stack, |(outer, _)| outer), frame_rules, &mut chain);
    // A call that fails within the application's `except` is a fault of its own, not a wrapper.
    let stands_alone = |at: &usize| {
        let block = &chain[*at];
        block.is_incidental && chain[at - 1].caught_by_application && !block.raised_by_application
    };
    let chain = &chain[(1..chain.len()).rfind(stands_alone).unwrap_or(0)..];
    let site = chain.iter().find(|block| block.frame.is_some());
    Trace {
        headers: chain.iter().rev().map(|block| block.header).collect(),
        frame: site.and_then(|block| block.frame),
        source: site.and_then(|block| block.source),
    }
}

fn blocks<'a>(text: &'a str, frame_rules: &FrameRules, chain: &mut Vec<Block<'a>>) {
    let mut block = Block::default();
    let mut header_start = None;
    let mut frame_indent = None;
    let mut wants_source = false;
    let mut finish = |mut block: Block<'a>, start: Option<usize>, end: usize| {
        block.header = text[start.unwrap_or(end)..end].trim_end_matches([' ', '|', '\n', '\r', '+', '-']);
        chain.truncate(MAX_CHAIN);
        chain.push(block);
    };
    for (at, line) in lines(text) {
        let body = unindented(line);
        let indent = line.len() - body.len();
        if body == CAUSED || body == HANDLING {
            finish(block, header_start, at);
            block = Block { is_incidental: body == HANDLING, ..Block::default() };
            header_start = None;
            frame_indent = None;
            wants_source = false;
        } else if let Some((frame, guess)) = frame(body) {
            let is_own = frame_rules.of(frame, guess) == FrameOwner::Application;
            block.caught_by_application |= is_own && frame_indent.is_none();
            block.raised_by_application = is_own;
            // Python 3.12 no longer gives a comprehension a frame.
            if is_own && !frame.function.ends_with("comp>") && frame.function != "<genexpr>" {
                block.frame = Some(frame);
            }
            block.source = block.source.filter(|_| !is_own);
            header_start = None;
            frame_indent = Some(indent);
            wants_source = is_own;
        } else if header_start.is_some() || body.is_empty() || body.ends_with("(most recent call last):") {
            continue;
        } else if frame_indent.is_none_or(|frame_indent| indent < frame_indent) {
            header_start = Some(at + indent);
        } else if std::mem::take(&mut wants_source) {
            block.source = Some(body);
            block.raised_by_application = body.starts_with("raise");
        }
    }
    finish(block, header_start, text.len());
}

/// `File "/path/file.py", line 1, in function`
fn frame(body: &str) -> Option<(StackFrame<'_>, FrameOwner)> {
    let rest = body.strip_prefix("File \"").filter(|_| body.len() <= MAX_FRAME_BYTES)?;
    let (file, rest) = rest.split_once('"')?;
    let function = rest
        .strip_prefix(", line ")?
        .trim_start_matches(|c: char| c.is_ascii_digit())
        .strip_prefix(", in ")
        .unwrap_or("");
    let is_library = file.starts_with('<')
        || file.contains("-packages")
        || file.contains("/lib/python")
        || file.contains("/lib64/python")
        || file.contains("\\Lib\\")
        || !file.ends_with(".py");
    Some((StackFrame { function, file }, if is_library { FrameOwner::Library } else { FrameOwner::Application }))
}
