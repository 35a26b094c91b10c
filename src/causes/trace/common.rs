//! Reads the stack traces of Node, the JVM, .NET, Ruby and Go.
//!
//! They share one layout: a header with the class and the message, then the frames from the innermost outwards, then
//! any causes in the same form. Only the form of a frame differs.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::frame::{FrameCandidate, FrameOwner, MAX_FRAME_BYTES, Naming, without_line_number};
use super::{FrameRules, MAX_CHAIN, PHRASES, StackFrame, Trace, header, lines, split};
use crate::causes::lexicon::{self, Roles};

/// A part of "Caused by: ", "[cause]: " and "cause: ", so that one search finds all three.
static CAUSE: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("ause"));
/// What .NET puts between an exception and its cause.
const ARROW: &str = " ---> ";

/// Reads a trace. `header` and `frames` are the two halves that `split` gives for it.
pub fn read<'a>(stack: &'a str, header: &'a str, frames: &'a str, rules: &FrameRules) -> Trace<'a> {
    let mut sections = sections(stack);
    let root = sections.len() - 1;
    let (root_header, root_frames) = if root == 0 { (header, frames) } else { split(sections[root]) };
    // The root may have been thrown in a library's own thread or callback. Then its wrappers say where.
    let wrappers = sections[..root].iter().rev().map(|section| split(section).1);
    let frame = [root_frames].into_iter().chain(wrappers).find_map(|frames| innermost(frames, rules));
    if root > 0 {
        sections[0] = &sections[0][..header.len().min(sections[0].len())];
    }
    sections.pop();
    // .NET puts the whole chain before the first frame. `contains` is much faster than a search that fails.
    let mut rest = root_header;
    while sections.len() < MAX_CHAIN
        && rest.contains(ARROW)
        && let Some((wrapper, cause)) = rest.split_once(ARROW)
    {
        sections.push(wrapper);
        rest = cause;
    }
    sections.push(rest);
    Trace { headers: sections, frame, source: None }
}

pub fn is_frame(line: &str) -> bool {
    after_at(line).is_some() || is_go_file(line) || ruby(line).is_some() || line.starts_with("\t... ")
}

/// Returns whether this is the second line of a frame of Go.
pub fn is_go_file(line: &str) -> bool {
    line.starts_with('\t') && line.contains(".go:")
}

/// Cuts the trace where each cause begins. The outermost exception comes first.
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
    // Of the members of Node's AggregateError, the first is taken for the root.
    let group = if last.starts_with("AggregateError") { last.split_once("[errors]: [\n") } else { None };
    match group {
        Some((group, members)) => sections.extend([group, members.trim_start()]),
        None => sections.push(last),
    }
    sections
}

fn innermost<'a>(frames: &'a str, rules: &FrameRules) -> Option<StackFrame<'a>> {
    let lines = lines(below_go_panic(frames)).map(|(_, line)| line).filter(|line| line.len() <= MAX_FRAME_BYTES);
    let mut previous = "";
    let candidates = lines.take_while(|line| !line.starts_with("\tSuppressed: ")).filter_map(|line| {
        let candidate = match after_at(line) {
            Some(call) => managed(call).or_else(|| node(call)),
            None if is_go_file(line) => go(previous, line),
            None => ruby(line),
        };
        previous = line;
        candidate
    });
    rules.innermost(candidates)
}

/// Returns the frames below the last `panic`, if this is a recovered panic of Go. Other frames are returned whole.
///
/// Go prints the trace from the function that recovered, so that function is on top, whatever went wrong.
fn below_go_panic(frames: &str) -> &str {
    if !lines(frames).nth(1).is_some_and(|(_, line)| is_go_file(line)) {
        return frames;
    }
    let first_goroutine = frames.split("\ngoroutine ").next().unwrap_or(frames);
    first_goroutine.rfind("\npanic(").map_or(frames, |panic| &frames[panic + 1..])
}

/// Returns the rest of a frame that starts with "at".
fn after_at(line: &str) -> Option<&str> {
    let text = line.trim_ascii_start();
    let call = PHRASES.frame_starts.strip_from(text)?;
    let ends_as_frame =
        call.ends_with(|last: char| last.is_ascii_digit() || matches!(last, ')' | '{' | ']' | ',' | '>'));
    let is_indented = text.len() < line.len();
    // Jackson's messages go on with " at [Source: …", which is no frame.
    (ends_as_frame && !call.starts_with('[') && (is_indented || call.ends_with(')'))).then_some(call)
}

/// Reads a frame of the JVM, `module/a.b.Class.method(File.java:1)`, or of .NET, `A.Class.Method(Type name) in
/// File.cs`.
fn managed(call: &str) -> Option<FrameCandidate<'_>> {
    let open = memchr::memchr2(b'(', b' ', call.as_bytes()).filter(|&at| call.as_bytes()[at] == b'(')?;
    let function = &call[memchr::memrchr(b'/', &call.as_bytes()[..open]).map_or(0, |slash| slash + 1)..open];
    let mut dots = function.bytes().enumerate().filter(|&(_, byte)| byte == b'.').map(|(at, _)| at);
    let first = dots.next().unwrap_or(0);
    let second = dots.next();
    let is_listed = |end: usize| lexicon::listed(&function.as_bytes()[..end]).has(Roles::LIBRARY);
    let is_generated = || {
        first == 0
            || function.starts_with("0x")
            || function.contains("$$")
            || function.contains("$Proxy")
            || function.contains("$HibernateProxy")
    };
    let guess = match &function[..first] {
        _ if second.is_some_and(is_listed) || is_listed(first) || is_generated() => FrameOwner::Library,
        // Most packages under these names are libraries.
        "org" | "io" | "net" => FrameOwner::Doubtful,
        _ => FrameOwner::Application,
    };
    Some(FrameCandidate::new(Naming::Dotted, function, "", guess))
}

/// Reads a frame of Node: `async Type.method [as alias] (/path/file.js:1:2)`, or only `/path/file.js:1:2`.
fn node(call: &str) -> Option<FrameCandidate<'_>> {
    let call = call.strip_prefix("async ").unwrap_or(call).trim_end_matches([' ', '{', ',']);
    let (function, place) = match memchr::memchr(b'(', call.as_bytes()) {
        Some(open) if call.ends_with(')') => (call[..open].trim_ascii_end(), &call[open + 1..call.len() - 1]),
        _ => ("", call),
    };
    let file = without_line_number(place);
    let is_runtime =
        file.starts_with("node:") || file.starts_with("internal/") || file.starts_with("ext:") || file.ends_with('>');
    let is_library = file.len() == place.len()
        || is_runtime
        || file.contains("node_modules")
        || !file.contains(['/', '\\', '.'])
        || file.contains("/.yarn/");
    Some(FrameCandidate::new(Naming::WithFile, function, file, FrameOwner::library_if(is_library)))
}

/// Reads a frame of Ruby: ``/path/file.rb:1:in `method'``.
fn ruby(line: &str) -> Option<FrameCandidate<'_>> {
    // `contains` is much faster than a search that fails.
    if !line.contains(":in ") {
        return None;
    }
    let (place, rest) = line.split_once(":in ")?;
    let function = rest.strip_prefix(['`', '\''])?.split('\'').next()?;
    let file = without_line_number(place.trim_ascii_start().trim_start_matches("from "));
    let is_library = file.contains("/gems/") || file.contains("/lib/ruby/") || file.starts_with('<');
    Some(FrameCandidate::new(Naming::WithFile, function, file, FrameOwner::library_if(is_library)))
}

/// Reads a frame of Go, which has two lines: `host/module/package.(*Type).Method(0x1)` and `/path/file.go:1 +0x1d`.
fn go<'a>(call: &'a str, place: &'a str) -> Option<FrameCandidate<'a>> {
    let function = if call.ends_with(')') { &call[..call.rfind('(')?] } else { call };
    let is_library = PHRASES.go_libraries.any_in(place) && !place.contains("/go/src/github.com/")
        || function == "panic"
        || function.starts_with("runtime.")
        || function.starts_with("runtime/");
    Some(FrameCandidate::new(Naming::Dotted, function.rsplit('/').next()?, "", FrameOwner::library_if(is_library)))
}
