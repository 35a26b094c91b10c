//! The manual's examples work, as do those of released manuals, and its generated references are current.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use regex::Regex;

use crate::support::{BINARY, Certificates, Daemon, dlqd, repository};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.chain(["README.md", "ARCHITECTURE.md"].map(|name| repository().join(name)));
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// Today's pages, and the examples in the manual of each released version.
fn pages_of_all_versions() -> Vec<(PathBuf, String)> {
    let released =
        fs::read_dir(repository().join("tests/fixtures/manuals")).unwrap().map(|entry| entry.unwrap().path());
    released.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).chain(pages()).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn every_config_example_loads() {
    let example = fs::read_to_string(repository().join("dlqd.example.toml")).unwrap();
    let uncommented = Regex::new(r"(?m)^#(\S)").unwrap().replace_all(&example, "$1").into_owned();
    let pages = pages_of_all_versions();
    let configs = pages.iter().flat_map(|(_, page)| blocks(page, "toml")).chain([&*example, &uncommented]);
    let file = tempfile::NamedTempFile::new().unwrap();
    let certificates = Certificates::new();
    let secret = Regex::new(r#"(\w+) = \{ (env|file) = "[^"]+" \}"#).unwrap();
    let pem = Regex::new(r#"\b(ca|cert|key) = "[^"]+\.(pem|crt|key)""#).unwrap();
    for config in configs {
        let filled = secret.replace_all(config, |found: &regex::Captures<'_>| match &found[1] {
            "url" => "url = 'http://127.0.0.1'".to_owned(),
            key => format!("{key} = 'whsec_c2VjcmV0c2VjcmV0'"),
        });
        let filled = pem.replace_all(&filled, |found: &regex::Captures<'_>| {
            format!("{} = {:?}", &found[1], if &found[1] == "key" { &certificates.key } else { &certificates.cert })
        });
        fs::write(&file, &*filled).unwrap();
        let output = Command::new(BINARY).args(["check", "--offline", "--config"]).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{config}\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn every_command_line_in_the_manual_parses() {
    use clap::Parser;
    let command = Regex::new(r"(?m)(?:^|^\$ |\| )dlqd ([^|>#\n]*)").unwrap();
    let word = Regex::new(r#"'[^']*'|"[^"]*"|\S+"#).unwrap();
    let mut count = 0;
    for (path, page) in pages_of_all_versions() {
        for block in ["sh", "console"].into_iter().flat_map(|language| blocks(&page, language)) {
            for found in command
                .captures_iter(&block.replace("\\\n", " "))
                .filter(|found| !block.starts_with("$ ") || found[0].starts_with(['$', '|']))
            {
                let words = word.find_iter(&found[1]).map(|word| word.as_str().trim_matches(['\'', '"']));
                let parsed = ::dlqd::testing::Cli::try_parse_from(std::iter::once("dlqd").chain(words));
                assert!(
                    parsed.as_ref().err().is_none_or(|error| !error.use_stderr()),
                    "{path:?}: {}: {}",
                    &found[0],
                    parsed.err().unwrap()
                );
                count += 1;
            }
        }
    }
    assert!(count > 20);
}

#[tokio::test]
async fn the_shell_examples_on_events_and_deploys_run() {
    let daemon = Daemon::start(&[], "").await;
    let path = format!("{}:{}", PathBuf::from(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    for name in ["events.md", "deploys.md"] {
        for script in blocks(&fs::read_to_string(repository().join("docs").join(name)).unwrap(), "sh") {
            let variables =
                [("PATH", &*path), ("DLQD_SERVER", &daemon.url), ("DLQD_TOKEN", "unused"), ("GIT_SHA", "4f2a91c")];
            let output = Command::new("bash")
                .args(["-eu", "-c", script])
                .envs(variables)
                .current_dir(daemon.path(""))
                .output()
                .unwrap();
            assert!(output.status.success(), "{script}\n{output:?}");
        }
    }
    let metrics = daemon.metrics().await;
    assert!(
        metrics.sum("dlqd_dead_letters_total", &[]) >= Some(1.0) && metrics.sum("dlqd_deploys_total", &[]) >= Some(2.0)
    );
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let link = Regex::new(r"\]\(([^)#:]+)[#)]").unwrap();
    for (path, page) in pages() {
        link.captures_iter(&page)
            .for_each(|found| assert!(path.with_file_name(&found[1]).exists(), "{path:?}: {}", &found[1]));
    }
}

#[tokio::test]
async fn the_generated_references_are_current() {
    for (document, file) in [("config-schema", "docs/config.schema.json"), ("openapi", "docs/openapi.json")] {
        let fresh = dlqd(&["generate", document]).await.ok().stdout;
        assert!(
            fs::read_to_string(repository().join(file)).unwrap() == fresh,
            "run: dlqd generate {document} > {file}"
        );
    }
    assert!(dlqd(&["generate", "completions", "bash"]).await.ok().stdout.contains("--accept-group"));
}
