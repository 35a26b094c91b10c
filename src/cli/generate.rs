//! `dlqd generate`: prints shell completions, the config's JSON schema or the OpenAPI document.
//!
//! All three are made from the code, so they cannot disagree with it.

use std::io::{self, Write};

use clap::CommandFactory;

use super::output::print_json;
use crate::config::Config;
use crate::http;

#[derive(clap::Subcommand)]
pub enum Document {
    /// Shell completions
    Completions { shell: clap_complete::Shell },
    /// The JSON schema of the config file
    ConfigSchema,
    /// The OpenAPI document of the HTTP API
    Openapi,
}

pub fn run(document: &Document) -> io::Result<()> {
    match document {
        Document::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut super::Cli::command(), "dlqd", &mut script);
            io::stdout().write_all(&script)
        }
        Document::ConfigSchema => print_json(&schemars::schema_for!(Config)),
        Document::Openapi => print_json(&http::openapi()),
    }
}
