//! One line of a trace from Node, the JVM, .NET, Ruby or Go, and whether it is the application's.

use super::lines;
use crate::causes::lexicon::{self, Roles};
use crate::model::Globs;

/// A longer line is generated code, or no frame at all.
pub const MAX_FRAME_BYTES: usize = 600;
/// .NET translates the word.
const AT: [&str; 8] = ["at ", "bei ", "à ", "en ", "em ", "위치: ", "場所 ", "在 "];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StackFrame<'a> {
    /// As printed, with its package or receiver.
    pub function: &'a str,
    /// Empty where the function's name already says where it is.
    pub file: &'a str,
}

/// The user's word on which frames are the application's.
#[derive(Default)]
pub struct FrameRules {
    pub application: Globs,
    pub libraries: Globs,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameOwner {
    Application,
    /// Under `org.`, `io.` or `net.`, where most packages are libraries.
    Doubtful,
    Library,
}

impl FrameRules {
    pub fn of(&self, frame: StackFrame<'_>, guess: FrameOwner) -> FrameOwner {
        let names = |globs: &Globs| globs.matches(frame.function) || globs.matches(frame.file);
        if names(&self.libraries) {
            FrameOwner::Library
        } else if names(&self.application) {
            FrameOwner::Application
        } else {
            guess
        }
    }
}

fn after_at(line: &str) -> Option<&str> {
    let text = line.trim_ascii_start();
    let call = AT.iter().find_map(|at| text.strip_prefix(at))?;
    let ends_as_frame =
        call.ends_with(|last: char| last.is_ascii_digit() || matches!(last, ')' | '{' | ']' | ',' | '>'));
    // Jackson's messages go on with " at [Source: …".
    (ends_as_frame && !call.starts_with('[') && (text.len() < line.len() || call.ends_with(')'))).then_some(call)
}

pub fn is_frame(line: &str) -> bool {
    after_at(line).is_some() || is_go_file(line) || ruby(line).is_some() || line.starts_with("\t... ")
}

pub fn is_go_file(line: &str) -> bool {
    line.starts_with('\t') && line.contains(".go:")
}

pub fn innermost<'a>(frames: &'a str, frame_rules: &FrameRules) -> Option<StackFrame<'a>> {
    let mut doubtful = None;
    let mut previous = "";
    for (_, line) in lines(frames).filter(|(_, line)| line.len() <= MAX_FRAME_BYTES) {
        let read = match after_at(line) {
            Some(call) => managed(call).or_else(|| node(call)),
            None if line.starts_with("\tSuppressed: ") => break,
            None if is_go_file(line) => go(previous, line),
            None => ruby(line),
        };
        previous = line;
        let Some((frame, guess)) = read else { continue };
        match frame_rules.of(frame, guess) {
            FrameOwner::Application => return Some(frame),
            FrameOwner::Doubtful => doubtful = doubtful.or(Some(frame)),
            FrameOwner::Library => {}
        }
    }
    doubtful
}

fn owner(is_library: bool) -> FrameOwner {
    if is_library { FrameOwner::Library } else { FrameOwner::Application }
}

/// `module/a.b.Class.method(File.java:1)` or `A.B.Class.Method(Type name) in File.cs:line 1`.
fn managed(call: &str) -> Option<(StackFrame<'_>, FrameOwner)> {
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
        "org" | "io" | "net" => FrameOwner::Doubtful,
        _ => FrameOwner::Application,
    };
    Some((StackFrame { function, file: "" }, guess))
}

/// `async Type.method [as alias] (/path/file.js:1:2)` or `/path/file.js:1:2`.
fn node(call: &str) -> Option<(StackFrame<'_>, FrameOwner)> {
    let call = call.strip_prefix("async ").unwrap_or(call).trim_end_matches([' ', '{', ',']);
    let open = memchr::memchr(b'(', call.as_bytes()).filter(|_| call.ends_with(')'));
    let (function, place) =
        open.map_or(("", call), |open| (call[..open].trim_ascii_end(), &call[open + 1..call.len() - 1]));
    let file = place.trim_end_matches(|last: char| last.is_ascii_digit() || last == ':');
    let is_runtime =
        file.starts_with("node:") || file.starts_with("internal/") || file.starts_with("ext:") || file.ends_with('>');
    let is_library = file.len() == place.len()
        || is_runtime
        || file.contains("node_modules")
        || !file.contains(['/', '\\', '.'])
        || file.contains("/.yarn/");
    Some((StackFrame { function, file }, owner(is_library)))
}

/// ``/path/file.rb:1:in `method'``
fn ruby(line: &str) -> Option<(StackFrame<'_>, FrameOwner)> {
    let (place, rest) = line.contains(":in ").then(|| line.split_once(":in "))??;
    let function = rest.strip_prefix(['`', '\''])?.split('\'').next()?;
    let file = place
        .trim_ascii_start()
        .trim_start_matches("from ")
        .trim_end_matches(|last: char| last.is_ascii_digit() || last == ':');
    let is_library = file.contains("/gems/") || file.contains("/lib/ruby/") || file.starts_with('<');
    Some((StackFrame { function, file }, owner(is_library)))
}

/// `host/module/package.(*Type).Method(0x1)`, and then `\t/path/file.go:1 +0x1d`.
fn go<'a>(call: &'a str, place: &'a str) -> Option<(StackFrame<'a>, FrameOwner)> {
    let function = if call.ends_with(')') { &call[..call.rfind('(')?] } else { call };
    let is_library =
        ["/pkg/mod/", "/vendor/", "/go/src/", "/libexec/src/", "@v"].iter().any(|part| place.contains(part))
            && !place.contains("/go/src/github.com/")
            || function == "panic"
            || function.starts_with("runtime.")
            || function.starts_with("runtime/");
    Some((StackFrame { function: function.rsplit('/').next()?, file: "" }, owner(is_library)))
}

impl StackFrame<'_> {
    /// The function's name without what a compiler or a caller adds to it. Empty when it has none.
    pub fn name(&self) -> String {
        if self.file.is_empty() {
            let parts: Vec<_> = self.function.split(['.', '+']).filter_map(written_name).collect();
            return parts[parts.len().saturating_sub(2)..].join(".");
        }
        let function = self.function.split(" [as ").next().unwrap_or_default();
        let last = function.rsplit([' ', '.', '#']).next().unwrap_or_default();
        // A minifier's names change with each build.
        if last.starts_with('<') || last.len() < 3 { String::new() } else { last.into() }
    }

    /// The file's name and folder, without what changes from release to release.
    pub fn place(&self) -> String {
        let mut parts = self.file.rsplit(['/', '\\']);
        let name = parts.next().unwrap_or_default();
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        let is_hash = |part: &&str| {
            part.len() >= 6
                && part.contains(|c: char| c.is_ascii_digit())
                && !lexicon::roles(part.as_bytes()).has(Roles::KNOWN)
        };
        let stem = stem
            .split(['.', '-'])
            .enumerate()
            .filter(|(at, part)| *at == 0 || !is_hash(part))
            .map(|(_, part)| part)
            .collect::<Vec<_>>()
            .join("-");
        let roles = |part: Option<&str>| lexicon::roles(part.unwrap_or_default().as_bytes());
        match (parts.next(), parts.next()) {
            (folder @ Some(name), above)
                if roles(folder).has(Roles::KNOWN) && !roles(folder).has(Roles::ROOT) && above != Some("releases") =>
            {
                format!("{name}/{stem}")
            }
            _ => stem,
        }
    }
}

/// `run` for Java's `lambda$run$0` or .NET's `<run>d__4`; nothing for `MoveNext`, `<>c` or Go's `func1`.
fn written_name(part: &str) -> Option<&str> {
    if part == "<init>" {
        return Some("new");
    }
    let part = part.strip_prefix("lambda$").unwrap_or(part).trim_start_matches(['<', '(', '*']);
    let name = part.split(['$', '>', '`', '[', ')']).next()?;
    let is_closure = name.trim_start_matches("func").bytes().all(|byte| byte.is_ascii_digit());
    (!is_closure && name != "MoveNext").then_some(name)
}
