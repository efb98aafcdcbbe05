//! Opens a run's input where its checkpoint left off.

use std::path::{Path, PathBuf};

use super::changes::{self, AllowedChange, refusal};
use super::first_row::await_layout;
use super::roles::roles_in;
use super::{RunContext, long_stream, style};
use crate::checkpoint::committer::Committer;
use crate::checkpoint::manifest::{InputProgress, InputSchema};
use crate::feed::Feed;
use crate::feed::anchor_log::AnchorLog;
use crate::feed::files::{FileFeed, FileProgress};
use crate::feed::inventory::{FileEntry, ListedFiles};
use crate::feed::live::{LiveFeed, OpenStream, StreamProgress};
use crate::shared::{Pass, Shared};
use undrift_connectors::anchors::topic::AnchorTopics;
use undrift_connectors::files::folder::staging;
use undrift_connectors::files::input::{self, InputFiles};
use undrift_connectors::files::listing::ListedFile;
use undrift_connectors::files::ordered::OrderedInput;
use undrift_connectors::kafka::source::TopicStream;
use undrift_connectors::kafka::start::StartOffset;
use undrift_connectors::kafka::{self, TopicAddress};
use undrift_connectors::stdio::lines::{self, LineStream};
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::header::Header;
use undrift_formats::long::pivot;
use undrift_formats::message::{Stream, StreamPosition};
use undrift_formats::settings::input::InputSettings;

pub enum InputKind {
    Files(Vec<ListedFile>),
    Topics(Vec<TopicAddress>),
    Lines,
}

#[expect(clippy::large_enum_variant, reason = "a run has one")]
pub enum OpenedInput {
    Files(FileProgress, Vec<(Vec<FileEntry>, OrderedInput)>),
    /// With the topics of anchors, if there are any.
    Stream(StreamProgress, OpenStream, Option<TopicStream>),
}

impl InputKind {
    /// Hindsight and peers need the rows in order of time, so for them a stream is first read to its end.
    pub fn list(RunContext { pipeline, model, connector, .. }: &RunContext<'_>) -> Result<Self> {
        let inputs = &pipeline.input.paths;
        let topics = inputs
            .iter()
            .filter(|input| kafka::is_address(input))
            .map(|input| TopicAddress::parse(input))
            .collect::<Result<Vec<_>>>()?;
        let obstacles = [
            (pipeline.correction.hindsight, "hindsight"),
            (model.roles().peers().is_some(), "a model with peers"),
            (!topics.is_empty() && topics.len() < inputs.len(), "an input of both files and topics"),
        ];
        match obstacles.iter().find(|(holds, _)| *holds) {
            Some((_, obstacle)) if !topics.is_empty() && !pipeline.stream.until_end => Err(Error::usage(format!(
                "{obstacle} needs finished logs, and a topic goes on. Give --until-end, to stop at what it holds now."
            ))),
            None if !topics.is_empty() => Ok(Self::Topics(topics)),
            None if inputs == &["-"] && lines::is_json() => Ok(Self::Lines),
            _ => input::list(inputs, connector, Some(model), pipeline.output.dir.as_deref()).map(Self::Files),
        }
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        if let Self::Files(files) = self { files.iter().map(|file| file.path.clone()).collect() } else { Vec::new() }
    }

    /// Afterwards the ledger has the run's model and settings, and knows the input's columns.
    pub fn open(self, run: &RunContext<'_>, keeper: &mut Committer) -> Result<OpenedInput> {
        let is_unused = keeper.ledger.understanding.is_none();
        let opened = match (self, keeper.ledger.reading.clone()) {
            (Self::Files(files), InputProgress::Files(read)) => open_files(run, keeper, files, read),
            (Self::Files(files), _) if is_unused => {
                let pass = if run.pipeline.correction.hindsight { Pass::Survey } else { Pass::Causal };
                open_files(run, keeper, files, FileProgress::new(pass))
            }
            (Self::Files(_), _) => Err(refusal(keeper, "of a stream, to which files cannot be added")),
            (stream, InputProgress::Stream(read)) => stream.open_stream(run, keeper, read),
            (stream, _) if is_unused => stream.open_stream(run, keeper, StreamProgress::default()),
            _ => Err(refusal(
                keeper,
                "of files, to which a stream cannot be added. To go on live from them, give the model that --save-model writes",
            )),
        }?;
        if !is_unused && !opened.is_exhausted() {
            let message =
                format!("Going on from checkpoint {}, after {} rows.", keeper.ledger.number, keeper.ledger.rows_in());
            run.connector.progress.inform("resumed", &message);
        }
        Ok(opened)
    }

    fn open_stream(
        self,
        run: &RunContext<'_>,
        keeper: &mut Committer,
        mut read: StreamProgress,
    ) -> Result<OpenedInput> {
        let RunContext { pipeline, model, connector, .. } = run;
        if !pipeline.checkpoint.enabled && keeper.has_folder() {
            return Err(Error::usage(
                "a stream's files are published by its checkpoints, so checkpoint.enabled cannot be false. Leave it out.",
            ));
        }
        let topics = if let Self::Topics(topics) = &self { &topics[..] } else { &[] };
        let is_same = topics.iter().any(|address| read.position.topics.contains_key(&address.topic))
            || topics.is_empty() && read.position.topics.is_empty();
        if !is_same && read.layout.is_some() && keeper.is_recorded {
            return Err(refusal(keeper, "of another stream. To add a topic, name the earlier one as well"));
        }
        changes::take_up(run, keeper, AllowedChange::Policies)?;
        let (start, is_bounded) = (StartOffset::parse(pipeline.stream.start.as_deref())?, pipeline.stream.until_end);
        if read.layout.is_none() && read.start != pipeline.stream.start {
            (read.position, read.start) = (StreamPosition::default(), pipeline.stream.start.clone());
        }
        let connect = |position: &StreamPosition| -> Result<Box<dyn Stream>> {
            Ok(match topics {
                [] => Box::new(LineStream::open(position, &connector.halt)),
                _ => Box::new(TopicStream::open(topics, position, start, is_bounded, connector)?),
            })
        };
        let name = if topics.is_empty() { lines::NAME.to_owned() } else { pipeline.input.paths.join(", ") };
        let mut stream = connect(&read.position)?;
        let anchors = Some(anchor_topics(run)).filter(|inputs| !inputs.is_empty());
        let anchors =
            anchors.map(|inputs| AnchorTopics::connect(&inputs, &read.anchors, is_bounded, connector)).transpose()?;
        read.position = stream.position();
        let (layout, sample) = match read.layout.clone() {
            Some(layout) => (layout, None),
            None => {
                // The first row may be long in coming, and "the end" must not move meanwhile.
                keeper.ledger.reading = InputProgress::Stream(read.clone());
                changes::begin(keeper, model).and_then(|()| keeper.commit(false))?;
                let (layout, sample) = await_layout(run, &name, stream.as_mut())?;
                stream = if sample.is_some() { stream } else { connect(&read.position)? };
                let understanding = long_stream::understand(run, &name, &layout, sample.as_ref())?;
                keeper.ledger.understanding = Some(style::of_stream(run, understanding, &layout, sample.as_ref())?);
                (read.layout.insert(layout).clone(), sample)
            }
        };
        keeper.ledger.reading = InputProgress::Stream(read.clone());
        long_stream::write_all_from_now(run, keeper)?;
        let header = Header::new(&name, layout.columns());
        let pivot = keeper
            .ledger
            .understanding
            .as_ref()
            .map(|known| long_stream::pivot(run, &header, known))
            .transpose()?
            .flatten();
        Ok(OpenedInput::Stream(read, OpenStream { header, stream, layout, pivot, sample }, anchors))
    }
}

fn anchor_topics(run: &RunContext<'_>) -> Vec<String> {
    run.pipeline.anchors.paths.iter().filter(|input| kafka::is_address(input)).cloned().collect()
}

fn open_files(
    run: &RunContext<'_>,
    keeper: &mut Committer,
    files: Vec<ListedFile>,
    mut read: FileProgress,
) -> Result<OpenedInput> {
    let RunContext { pipeline, connector, .. } = run;
    let is_new = read.inventory.is_empty();
    let [current, gained] = pipeline.run.in_parallel(|| read.inventory.sort(files, connector))?;
    let leeway = match () {
        () if pipeline.correction.hindsight => AllowedChange::Nothing,
        () if !keeper.is_recorded => AllowedChange::Policies,
        () if current.is_empty() && !gained.is_empty() => AllowedChange::Model,
        () => AllowedChange::Nothing,
    };
    changes::take_up(run, keeper, leeway)?;
    let obstacles = [
        (pipeline.correction.hindsight && !gained.is_empty(), "of hindsight, which new files would change"),
        (
            !keeper.ledger.is_resumable && (!gained.is_empty() || pipeline.fleet.save.is_some()),
            "that were made with checkpoint.enabled=false, so nothing can be added to them",
        ),
        (
            keeper.is_recorded && keeper.ledger.states_model.is_some() && keeper.folder.lacks_a_table(),
            "of which a table has been deleted",
        ),
    ];
    if let Some((_, why)) = obstacles.iter().find(|(holds, _)| *holds && !is_new) {
        return Err(refusal(keeper, why));
    }
    if current.is_empty() {
        long_stream::write_all_from_now(run, keeper)?;
    }
    let queue = [current, gained]
        .into_iter()
        .filter(|listed| !listed.is_empty())
        .map(|listed| open_source(run, keeper, listed));
    let queue = queue.collect::<Result<_>>()?;
    keeper.ledger.reading = InputProgress::Files(read.clone());
    Ok(OpenedInput::Files(read, queue))
}

fn open_source(
    RunContext { pipeline, model, connector, .. }: &RunContext<'_>,
    keeper: &mut Committer,
    listed: ListedFiles,
) -> Result<(Vec<FileEntry>, OrderedInput)> {
    let (entries, mut files): (_, Vec<ListedFile>) = listed.into_iter().unzip();
    // Files that are added are read as the first were.
    let mut connector = connector.clone();
    if let Some(earlier) = &keeper.ledger.understanding {
        connector = IoContext { input: earlier.settings()?, ..connector };
        let header = std::sync::Arc::new(earlier.header());
        files.iter_mut().for_each(|file| file.context.earlier = Some(header.clone()));
    }
    let mut files = InputFiles::of(files, &connector, Some(model))?;
    let understanding = match keeper.ledger.understanding.clone() {
        Some(earlier) => earlier,
        None => {
            let roles = roles_in(&files.columns()?, model, &files.settings, &connector.progress)?;
            style::of_files(pipeline, InputSchema::new(&files.columns()?, roles, &files.settings), &files)?
        }
    };
    files.earlier = keeper.ledger.understanding.replace(understanding.clone()).map(|earlier| earlier.header());
    if let (Some(long), Some(earlier)) = (&mut files.long, &files.earlier) {
        pivot::follow(long, earlier);
    }
    // Hindsight learns from the rows round the period too, and leaves them out only as it writes.
    if pipeline.correction.hindsight {
        files.settings = InputSettings { from: None, until: None, ..files.settings };
    }
    let source = files.with_roles(understanding.roles.clone())?;
    source.notes.iter().for_each(|note| connector.progress.note(note));
    let (had, has) = (understanding.columns()?, &source.columns);
    let unlike =
        has.schema.fields().iter().find(|field| !had.schema.fields()[..].contains(field)).map(|field| field.name());
    match unlike.or((had.clock.data_type != has.clock.data_type).then_some(&has.roles.time)) {
        Some(name) => Err(refusal(
            keeper,
            &format!(
                "whose files would not read as one table with the new ones, where the column `{name}` is new or of a wider type"
            ),
        )),
        None => Ok((entries, source)),
    }
}

impl OpenedInput {
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(..))
    }

    pub fn listens(&self) -> bool {
        matches!(self, Self::Stream(.., Some(_)))
    }

    /// There are only files that have been read to their end.
    pub fn is_exhausted(&self) -> bool {
        matches!(self, Self::Files(_, queue) if queue.is_empty())
    }

    pub fn time_starts_again(&self) -> bool {
        matches!(self, Self::Files(_, queue) if queue.iter().any(|(_, source)| source.time_starts_again()))
    }

    pub fn pass(&self) -> Pass {
        if let Self::Files(read, _) = self { read.pass } else { Pass::Causal }
    }

    pub fn into_feed(
        self,
        run: &RunContext<'_>,
        shared: &Shared,
        book: &AnchorLog,
        root: &Path,
    ) -> Result<Box<dyn Feed>> {
        let (connector, columns) = (&run.connector, &shared.schemas.columns);
        Ok(match self {
            Self::Files(read, queue) => {
                Box::new(FileFeed::new(read, queue, shared, staging(root), &connector.progress))
            }
            Self::Stream(read, tap, anchors) => {
                let logs = (run.model.channels(), &columns.clock, columns.roles.device.is_some());
                let anchors = anchors
                    .map(|topics| AnchorTopics::new(&anchor_topics(run), topics, logs, &book.notices(), connector))
                    .transpose()?;
                Box::new(LiveFeed::new(read, tap, anchors, shared, connector)?)
            }
        })
    }
}
