//! Records the scenarios that have no recording yet, and writes every recording's snapshot again.
//!
//! A guest cannot write to this machine's files, so the end-to-end tests print each recording as a line,
//! `recording FILE BASE64`, and this side stores it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;

use crate::artifacts::{Artifacts, cargo_for_tests};
use crate::guest::{self, Guest, Series};
use crate::process::{Run, root_env};
use crate::{dataplane, paths, setup};

const FOLDER: &str = "tracer/tests/recordings/data";

pub(crate) fn run(snapshots_only: bool) -> Result<()> {
    if !snapshots_only {
        record_missing()?;
    }
    cargo_for_tests("test")
        .args(["--test=recordings", "--quiet"])
        .env("UPDATE_EXPECT", "1")
        .run()?;
    eprintln!("record: read the changes with `git diff {FOLDER}` before you commit them");
    Ok(())
}

fn record_missing() -> Result<()> {
    setup::lab_tools()?;
    let built = Artifacts::build(false)?;
    let words = vec![
        format!("VIPTRACE_BIN={}", built.viptrace()?.display()),
        format!("VIPTRACE_RECORD={}", paths::workspace().join(FOLDER).display()),
        dataplane::compile()?,
        built.find("e2e", true)?.display().to_string(),
    ];
    store_recordings(root_env().args(&words))?;
    for &series in Series::value_variants() {
        let mut guest = Guest::prepare(series, &guest::as_node(words.clone()))?;
        store_recordings(&mut guest.qemu)?;
        guest.outcome()?;
    }
    Ok(())
}

fn store_recordings(tests: &mut Command) -> Result<()> {
    let mut child = tests.stdout(Stdio::piped()).spawn().context("cannot start the tests")?;
    for line in BufReader::new(child.stdout.take().context("no pipe")?).lines() {
        let line = line?;
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["recording", file, bytes] => {
                let path = paths::workspace().join(FOLDER).join(file);
                fs::write(path, BASE64_STANDARD.decode(bytes)?)?;
            }
            [] => {}
            _ => println!("{line}"),
        }
    }
    ensure!(child.wait()?.success(), "a scenario failed, and was not recorded");
    Ok(())
}
