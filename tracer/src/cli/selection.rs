//! The captures that `read`, `report` and `anonymize` are given, and the part of them that the user chooses.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempDir};
use tracer_model::{cluster::Target, filter::Filter, finding::FlowId};
use tracer_replay::{FlowSelection, ReplayMessage, TimeSpec};
use tracer_terminal::console;

use super::{args::FilterArgs, files, tcpdump};

#[derive(Debug, clap::Args)]
pub(super) struct SelectionArgs {
    /// Captures, viptrace's or tcpdump's, gzipped or not; - is standard input. Those of several nodes are joined
    #[arg(value_name = "FILE")]
    pub file: PathBuf,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub part: PartArgs,
}

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Part")]
pub(super) struct PartArgs {
    /// Only from this time on: 14:03:20, a date and time, +30s after the start, or 5m before the end
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<TimeSpec>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<TimeSpec>,
    /// Only the flow with this number
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = flow)]
    flow: Vec<FlowId>,
    /// Only flows that have a warning or an error
    #[arg(long)]
    failed: bool,
}

/// Text shows it as `#7`.
fn flow(text: &str) -> Result<FlowId, String> {
    text.trim()
        .trim_start_matches('#')
        .parse()
        .map(FlowId)
        .map_err(|_| "not a flow's number".to_owned())
}

pub(super) struct Inputs {
    pub paths: Vec<PathBuf>,
    pub filter: Filter,
    /// Some of what the user gave could not be read, and the user has been told.
    pub has_failed: bool,
    /// It holds the file in `paths`, once they have been cut.
    _excerpt: Option<NamedTempFile>,
}

impl SelectionArgs {
    /// Tells the files from the targets.
    pub(super) fn inputs(&self) -> Result<Inputs> {
        let mut filter = self.filter.clone();
        let words = std::mem::take(&mut filter.targets).into_iter().map(PathBuf::from);
        let mut paths = Vec::new();
        for word in std::iter::once(self.file.clone()).chain(words) {
            if is_file(&word) && !tcpdump::is_operator(&word.to_string_lossy(), &filter.targets) {
                paths.push(word)
            } else {
                filter.targets.push(word.display().to_string())
            }
        }
        if paths.is_empty() {
            // Opening it says what is wrong with it.
            paths.push(self.file.clone());
            filter.targets.remove(0);
        }
        files::check_inputs(&paths)?;
        for path in paths.iter().filter(|path| !is_stream(path)) {
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(Inputs { paths, filter: filter.filter()?, has_failed: false, _excerpt: None })
    }

    /// Whether the user asks for more than a filter can choose as the records come.
    pub(super) fn needs_cut(&self) -> bool {
        let PartArgs { since, until, flow, failed } = &self.part;
        since.is_some() || until.is_some() || !flow.is_empty() || *failed
    }

    /// Whether anything is left out.
    pub(super) fn narrows(&self, inputs: &Inputs) -> bool {
        self.needs_cut() || inputs.filter.selects_flows() || inputs.filter.drops
    }

    /// One temporary capture of what is chosen, which needs no filter any more.
    pub(super) fn cut(&self, inputs: Inputs, snaplen: Option<u16>) -> Result<Inputs> {
        let spool = TempDir::new().context("cannot make a temporary folder; set TMPDIR")?;
        let paths: Vec<_> = inputs
            .paths
            .iter()
            .enumerate()
            .map(|(number, path)| rereadable(path, spool.path(), number))
            .collect::<Result<_>>()?;
        let PartArgs { since, until, ref flow, failed } = self.part;
        let view = Filter { drops: inputs.filter.drops, ..Filter::default() };
        let selection = FlowSelection {
            filter: inputs.filter,
            since,
            until,
            flows: flow.clone(),
            only_failed: failed,
            snaplen: snaplen.unwrap_or(0),
        };
        let excerpt = NamedTempFile::new().context("cannot make a temporary file; set TMPDIR")?;
        // The notices come again when the excerpt is read.
        let replayed = tracer_replay::cut(
            &paths,
            &selection,
            excerpt.as_file(),
            &mut |message: ReplayMessage| {
                if !matches!(message, ReplayMessage::Notice(_)) {
                    console::tell(&message.to_string());
                }
            },
        )?;
        Ok(Inputs {
            paths: vec![excerpt.path().to_owned()],
            filter: view,
            has_failed: replayed.failed > 0,
            _excerpt: Some(excerpt),
        })
    }
}

fn is_stream(path: &Path) -> bool {
    path == Path::new("-") || (path.exists() && !path.is_file() && !path.is_dir())
}

/// A pipe is copied into the folder.
fn rereadable(path: &Path, folder: &Path, number: usize) -> Result<PathBuf> {
    if !is_stream(path) {
        return Ok(path.to_owned());
    }
    let copy = folder.join(format!("input-{}", number + 1));
    let mut out = File::create(&copy)?;
    let copied = if path == Path::new("-") {
        io::copy(&mut io::stdin(), &mut out)
    } else {
        File::open(path).and_then(|mut pipe| io::copy(&mut pipe, &mut out))
    };
    copied.with_context(|| format!("cannot copy {} to a temporary file", path.display()))?;
    Ok(copy)
}

/// A word that can be a target is one, unless a capture has that name or it looks like a capture's.
fn is_file(word: &Path) -> bool {
    let Some(text) = word.to_str() else { return true };
    let is_target = Target::parse_list(text, None).is_ok();
    let endings = [".pcapng", ".pcap", ".cap", ".gz"];
    text == "-"
        || text.starts_with(['/', '.', '~'])
        || endings.iter().any(|ending| text.to_lowercase().ends_with(ending))
        || if is_target { tracer_capture::is_capture(word) } else { word.exists() }
}
