//! The `dlqd classify` command, which prints the cause of each dead letter in a file. It needs no daemon, so users can
//! try their rules with it.

use std::cmp::Reverse;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;
use indicatif::ProgressDrawTarget;
use serde::Serialize;

use super::output::{print_line, print_table};
use crate::causes::{Classified, Classifier};
use crate::config::Config;
use crate::intake::{EventFile, Kind, Line, LineError};
use crate::model::{Cause, CauseId, Nature, NatureBasis, clip, printable};

/// The length at which an id or an error is cut in a row, so that the row fits a wide terminal.
const MAX_CELL_BYTES: usize = 160;
/// How many causes the summary counts one by one. This bounds the memory for a file of any size.
const MAX_TALLIED: usize = 10_000;

#[derive(clap::Args)]
pub struct ClassifyArgs {
    /// Events, one JSON object a line; - reads standard input
    file: PathBuf,
    /// Print one JSON object a line, with the whole masked error and stack
    #[arg(long)]
    json: bool,
}

/// One line of the output with `--json`.
#[derive(Serialize)]
struct ClassifiedLine<'a> {
    id: Option<&'a str>,
    cause: &'a str,
    cause_title: &'a str,
    nature: Nature,
    nature_basis: Option<NatureBasis>,
    error: &'a str,
    stack: Option<String>,
}

pub fn run(args: &ClassifyArgs, config: &Config) -> anyhow::Result<()> {
    let mut classifier = Classifier::new(&config.causes)?;
    let file = EventFile::open(&args.file)?;
    if io::stdout().is_terminal() {
        file.progress().set_draw_target(ProgressDrawTarget::hidden());
    }
    let mut out = BufWriter::with_capacity(1 << 18, io::stdout());
    let mut table = CauseTable::default();
    let mut written = Ok(());
    let read = file.for_each(|line| {
        if line.kind == Kind::DeadLetter {
            written = if args.json {
                write_json(line, &mut classifier, &mut out)
            } else {
                table.write_row(line, &mut classifier, &mut out)
            };
        }
        // Returning any error stops the reading. The error that the user sees is the one in `written`.
        if written.is_ok() { Ok(()) } else { Err(LineError::TooLong) }
    });
    let summary = || if args.json || read.is_err() { Ok(()) } else { table.print_causes() };
    match written.and_then(|()| out.flush()).and_then(|()| summary()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Err(error) => anyhow::bail!("cannot write the output: {error}"),
        Ok(()) => Ok(read?),
    }
}

fn write_json(line: &Line<'_>, classifier: &mut Classifier, out: &mut impl Write) -> io::Result<()> {
    let failure = line.failure();
    let Classified { cause, error } = classifier.classify(&failure);
    let id = line.id().map(|id| classifier.mask(id));
    let stack = failure.stack.map(|stack| classifier.mask_stack(stack));
    let record = ClassifiedLine {
        id: id.as_deref(),
        cause: &cause.id,
        cause_title: &cause.title,
        nature: cause.nature,
        nature_basis: cause.nature_basis,
        error: &error,
        stack,
    };
    serde_json::to_writer(&mut *out, &record)?;
    out.write_all(b"\n")
}

/// The output for people. Rows are printed as they are read, and a summary of the causes follows.
#[derive(Default)]
struct CauseTable {
    id_width: usize,
    causes: HashMap<CauseId, CountedCause>,
    /// The dead letters whose causes did not fit in `causes`.
    untallied: u64,
}

struct CountedCause {
    cause: Arc<Cause>,
    count: u64,
}

impl CauseTable {
    fn write_row(&mut self, line: &Line<'_>, classifier: &mut Classifier, out: &mut impl Write) -> io::Result<()> {
        let Classified { cause, error } = classifier.classify(&line.failure());
        let id = cell(&classifier.mask(line.id().unwrap_or("-")));
        self.id_width = self.id_width.max(id.chars().count().clamp(8, 40));
        let width = self.id_width;
        if self.causes.is_empty() {
            writeln!(out, "{:width$}  {:12}  {:10}  ERROR", "ID", "CAUSE", "NATURE")?;
        }
        writeln!(out, "{id:width$}  {}  {:10}  {}", cause.id, cause.nature.as_str(), cell(&error))?;
        if self.causes.len() < MAX_TALLIED || self.causes.contains_key(&cause.id) {
            self.causes.entry(cause.id.clone()).or_insert(CountedCause { cause, count: 0 }).count += 1;
        } else {
            self.untallied += 1;
        }
        Ok(())
    }

    fn print_causes(&self) -> io::Result<()> {
        print_line(if self.causes.is_empty() { "No dead letters." } else { "" })?;
        let mut causes: Vec<_> = self.causes.values().collect();
        causes.sort_by_key(|CountedCause { cause, count }| (Reverse(*count), &cause.id));
        let rows = causes.iter().map(|CountedCause { cause, count }| {
            [count.to_string(), cause.id.to_string(), cause.nature.as_str().into(), cause.title.clone()]
        });
        let others = (self.untallied > 0).then(|| {
            [
                self.untallied.to_string(),
                "other".into(),
                String::new(),
                format!("Causes beyond the first {MAX_TALLIED}"),
            ]
        });
        print_table(["COUNT", "CAUSE", "NATURE", "TITLE"], rows.chain(others))
    }
}

/// Returns the text on one line, and cut to length.
fn cell(text: &str) -> String {
    let line = printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    if line.len() > MAX_CELL_BYTES { format!("{}…", clip(&line, MAX_CELL_BYTES)) } else { line }
}
