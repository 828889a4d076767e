//! `why --objects`: reads the manifests, and answers from them and from what is known of the cluster.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tracer_model::{
    cluster::{Directory, Target},
    filter::UsageError,
    time::Time,
};
use tracer_objects::Manifests;
use tracer_reach::{DeclaredCluster, ObjectAnswer, Question};
use tracer_terminal::{
    StdStream,
    results::{self, OutputFormat, OutputStyle},
};

use super::{QuestionArgs, show::conclude, usage};
use crate::cli::exit::Exit;

const MAX_BYTES: u64 = 32 << 20;
/// As for `kubectl apply -f DIRECTORY`.
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

impl QuestionArgs {
    /// Objects with no namespace get that of `-n`, or else `preferred`.
    pub fn manifests(&self, files: &[ManifestFile], preferred: Option<&str>) -> Result<Manifests> {
        let given = self
            .namespace
            .as_deref()
            .map(Target::namespace)
            .transpose()
            .map_err(|it| usage(it.into()))?;
        let mut manifests = Manifests::new(given.as_deref().or(preferred).unwrap_or("default"));
        let mut count = 0;
        for (name, bytes) in files {
            count += manifests.add(name, bytes).map_err(|error| UsageError(error.to_string()))?;
        }
        let names = tracer_output::list(files.iter().map(|(name, _)| name));
        ensure!(
            count > 0,
            UsageError(format!(
                "there is no Kubernetes object in {names}; give manifests, or what `kubectl get -o yaml` prints"
            ))
        );
        Ok(manifests)
    }

    pub fn manifest_files(&self) -> Result<Vec<ManifestFile>> {
        let (mut files, mut room) = (Vec::new(), MAX_BYTES);
        for path in self.objects.iter().map(|it| files_at(it)).collect::<Result<Vec<_>>>()?.concat()
        {
            let is_stdin = path == Path::new("-");
            let name =
                if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
            let mut bytes = Vec::new();
            let read = match is_stdin {
                true => io::stdin().take(room + 1).read_to_end(&mut bytes),
                false => File::open(&path).and_then(|it| it.take(room + 1).read_to_end(&mut bytes)),
            };
            let Some(left) =
                room.checked_sub(read.with_context(|| format!("cannot read {name}"))? as u64)
            else {
                bail!(UsageError(format!(
                    "--objects takes up to {} MiB, and {name} goes past that; give only the namespaces of both ends",
                    MAX_BYTES >> 20
                )));
            };
            room = left;
            files.push((name, bytes));
        }
        Ok(files)
    }
}

/// A name for messages, and the contents.
pub type ManifestFile = (String, Vec<u8>);

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)
        .and_then(|all| all.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>());
    let mut files = entries.with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|it| {
        it.is_file()
            && EXTENSIONS
                .iter()
                .any(|known| it.extension().is_some_and(|own| own.eq_ignore_ascii_case(known)))
    });
    files.sort();
    ensure!(
        !files.is_empty(),
        UsageError(format!(
            "{} has no .yaml, .yml or .json file; give each folder that has some with --objects",
            path.display()
        ))
    );
    Ok(files)
}

/// `known` is what an API server, a node or a snapshot has. With no API server's policies in it, the manifests are all there is.
pub fn answer(
    question: &Question,
    manifests: &Manifests,
    mut known: Directory,
) -> Result<ObjectAnswer> {
    let is_whole = known.cluster_policies().is_none();
    manifests.lay_over(&mut known, is_whole);
    let time = Time(jiff::Timestamp::now().as_nanosecond().try_into().unwrap_or_default());
    let cluster = DeclaredCluster {
        directory: known,
        scaled_to_zero: manifests.scaled_to_zero(),
        is_whole,
        time,
    };
    cluster.answer(question).map_err(usage)
}

pub fn show(answer: &ObjectAnswer, style: OutputStyle, stream: StdStream) -> Result<Exit> {
    let out = results::writer(stream);
    let written = match style.format {
        OutputFormat::Text => tracer_output::write_object_answer(
            out,
            answer,
            results::has_colour(stream),
            style.verbose,
        ),
        OutputFormat::Json => tracer_output::write_object_answer_json(out, answer),
    };
    conclude(written, answer.verdict)
}
