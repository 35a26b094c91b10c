//! One frame of a stack trace: its function and file, and whether it is the application's own code.
//!
//! The reader for each language makes the frames. The innermost frame of the application becomes a part of the cause,
//! so its name must stay the same from one release of that application to the next.

use super::{php, rust};
use crate::causes::lexicon::{self, Roles};
use crate::model::Globs;

/// The length beyond which a line is generated code, or no frame at all.
pub const MAX_FRAME_BYTES: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StackFrame<'a> {
    /// The function as it was printed, with its package or receiver.
    pub function: &'a str,
    /// The file. It is empty where the function's name already says where it is.
    pub file: &'a str,
    pub naming: Naming,
}

/// How a language writes the name of a function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Naming {
    /// The name stands alone, and the file says where it is: Node, Python and Ruby.
    WithFile,
    /// `package.Class.method`: the JVM, .NET, Go and Elixir.
    Dotted,
    /// `Namespace\Class->method`
    Php,
    /// `module::Type::method`
    Rust,
}

/// Whose code a frame is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameOwner {
    Application,
    /// It may be either. Such a frame is used only if no frame is surely the application's.
    Doubtful,
    Library,
}

impl FrameOwner {
    pub fn library_if(is_library: bool) -> Self {
        if is_library { Self::Library } else { Self::Application }
    }
}

/// A frame as a reader found it, before the user's rules are applied.
#[derive(Clone, Copy)]
pub struct FrameCandidate<'a> {
    pub frame: StackFrame<'a>,
    /// The file for the user's rules to match. It is set even where the frame's own `file` is empty.
    pub path: &'a str,
    /// The owner, as far as the reader can tell.
    pub guess: FrameOwner,
}

impl<'a> FrameCandidate<'a> {
    pub fn new(naming: Naming, function: &'a str, path: &'a str, guess: FrameOwner) -> Self {
        let file = if naming == Naming::WithFile { path } else { "" };
        Self { frame: StackFrame { function, file, naming }, path, guess }
    }
}

/// The user's `application_frames` and `library_frames`.
#[derive(Default)]
pub struct FrameRules {
    pub application: Globs,
    pub libraries: Globs,
}

impl FrameRules {
    /// Returns the frame's owner. The user's rules come before the reader's guess.
    pub fn owner(&self, candidate: FrameCandidate<'_>) -> FrameOwner {
        let matches = |globs: &Globs| globs.matches(candidate.frame.function) || globs.matches(candidate.path);
        if matches(&self.libraries) {
            FrameOwner::Library
        } else if matches(&self.application) {
            FrameOwner::Application
        } else {
            candidate.guess
        }
    }

    /// Returns the first frame of the application, or else the first doubtful one. The innermost must come first.
    pub fn innermost<'a>(&self, candidates: impl Iterator<Item = FrameCandidate<'a>>) -> Option<StackFrame<'a>> {
        let mut doubtful = None;
        for candidate in candidates {
            match self.owner(candidate) {
                FrameOwner::Application => return Some(candidate.frame),
                FrameOwner::Doubtful => doubtful = doubtful.or(Some(candidate.frame)),
                FrameOwner::Library => {}
            }
        }
        doubtful
    }
}

/// Returns `/path/file.js` for `/path/file.js:1:2`.
pub fn without_line_number(place: &str) -> &str {
    place.trim_end_matches(|last: char| last.is_ascii_digit() || last == ':')
}

impl StackFrame<'_> {
    /// Returns the function's name without what a compiler or a caller adds to it. It is empty if there is none.
    pub fn name(&self) -> String {
        match self.naming {
            Naming::WithFile => {
                let function = self.function.split(" [as ").next().unwrap_or_default();
                let last = function.rsplit([' ', '.', '#']).next().unwrap_or_default();
                // A minifier's short names change with each build.
                if last.starts_with('<') || last.len() < 3 { String::new() } else { last.into() }
            }
            Naming::Dotted => {
                let parts: Vec<_> = self.function.split(['.', '+']).filter_map(written_name).collect();
                parts[parts.len().saturating_sub(2)..].join(".")
            }
            Naming::Php => php::short_name(self.function),
            Naming::Rust => rust::short_name(self.function),
        }
    }

    /// Returns the file's name and folder, without the parts that change from release to release.
    pub fn place(&self) -> String {
        let mut parts = self.file.rsplit(['/', '\\']);
        let name = parts.next().unwrap_or_default();
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        // Bundlers put a hash in the name, as in `main.9f3c1ab.js`.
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

/// Returns the name that the programmer wrote: `run` for Java's `lambda$run$0` or .NET's `<run>d__4`. Returns `None`
/// for a generated one, such as `MoveNext` or Go's `func1`.
fn written_name(part: &str) -> Option<&str> {
    if part == "<init>" {
        return Some("new");
    }
    let part = part.strip_prefix("lambda$").unwrap_or(part).trim_start_matches(['<', '(', '*']);
    let name = part.split(['$', '>', '`', '[', ')']).next()?;
    let is_closure = name.trim_start_matches("func").bytes().all(|byte| byte.is_ascii_digit());
    (!is_closure && name != "MoveNext").then_some(name)
}
