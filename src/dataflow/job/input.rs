//! Opens a run's input where its checkpoint left off.

use std::path::{Path, PathBuf};

use super::changes::{self, Leeway, refusal};
use super::first_row::await_layout;
use super::{Run, long_stream, roles_in, style};
use crate::dataflow::checkpoint::{Keeper, Reading, Understanding};
use crate::dataflow::feed::Feed;
use crate::dataflow::feed::book::Book;
use crate::dataflow::feed::files::{FileFeed, FilesRead};
use crate::dataflow::feed::inventory::{Entry, Listed};
use crate::dataflow::feed::live::{LiveFeed, StreamRead, Tap};
use crate::dataflow::shared::{Pass, Shared};
use crate::error::{Error, Result};
use crate::io::anchors::AnchorTopics;
use crate::io::connector::Connector;
use crate::io::files::{self, Files};
use crate::io::header::Header;
use crate::io::kafka::source::{Start, Topics};
use crate::io::kafka::{self, Address};
use crate::io::lines::{self, Lines};
use crate::io::listing::InputFile;
use crate::io::long::pivot;
use crate::io::message::{Position, Stream};
use crate::io::settings::InputSettings;
use crate::io::source::Source;
use crate::io::write::folder::staging;

pub enum Input {
    Files(Vec<InputFile>),
    Topics(Vec<Address>),
    Lines,
}

#[expect(clippy::large_enum_variant, reason = "a run has one")]
pub enum Opened {
    Files(FilesRead, Vec<(Vec<Entry>, Source)>),
    /// With the topics of anchors, if there are any.
    Stream(StreamRead, Tap, Option<Topics>),
}

impl Input {
    /// Hindsight and peers need the rows in order of time, so for them a stream is first read to its end.
    pub fn list(Run { pipeline, model, connector, .. }: &Run<'_>) -> Result<Self> {
        let inputs = &pipeline.input.paths;
        let topics = inputs
            .iter()
            .filter(|input| kafka::is_address(input))
            .map(|input| Address::parse(input))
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
            _ => files::list(inputs, connector, Some(model), pipeline.output.dir.as_deref()).map(Self::Files),
        }
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        if let Self::Files(files) = self { files.iter().map(|file| file.path.clone()).collect() } else { Vec::new() }
    }

    /// Afterwards the ledger has the run's model and settings, and knows the input's columns.
    pub fn open(self, run: &Run<'_>, keeper: &mut Keeper) -> Result<Opened> {
        let is_unused = keeper.ledger.understanding.is_none();
        let opened = match (self, keeper.ledger.reading.clone()) {
            (Self::Files(files), Reading::Files(read)) => open_files(run, keeper, files, read),
            (Self::Files(files), _) if is_unused => {
                let pass = if run.pipeline.correction.hindsight { Pass::Survey } else { Pass::Causal };
                open_files(run, keeper, files, FilesRead::new(pass))
            }
            (Self::Files(_), _) => Err(refusal(keeper, "of a stream, to which files cannot be added")),
            (stream, Reading::Stream(read)) => stream.open_stream(run, keeper, read),
            (stream, _) if is_unused => stream.open_stream(run, keeper, StreamRead::default()),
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

    fn open_stream(self, run: &Run<'_>, keeper: &mut Keeper, mut read: StreamRead) -> Result<Opened> {
        let Run { pipeline, model, connector, .. } = run;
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
        changes::take_up(run, keeper, Leeway::Policies)?;
        let (start, is_bounded) = (Start::parse(pipeline.stream.start.as_deref())?, pipeline.stream.until_end);
        if read.layout.is_none() && read.start != pipeline.stream.start {
            (read.position, read.start) = (Position::default(), pipeline.stream.start.clone());
        }
        let connect = |position: &Position| -> Result<Box<dyn Stream>> {
            Ok(match topics {
                [] => Box::new(Lines::open(position, &connector.halt)),
                _ => Box::new(Topics::open(topics, position, start, is_bounded, connector)?),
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
                keeper.ledger.reading = Reading::Stream(read.clone());
                changes::begin(keeper, model).and_then(|()| keeper.commit(false))?;
                let (layout, sample) = await_layout(run, &name, stream.as_mut())?;
                stream = if sample.is_some() { stream } else { connect(&read.position)? };
                let understanding = long_stream::understand(run, &name, &layout, sample.as_ref())?;
                keeper.ledger.understanding = Some(style::of_stream(run, understanding, &layout, sample.as_ref())?);
                (read.layout.insert(layout).clone(), sample)
            }
        };
        keeper.ledger.reading = Reading::Stream(read.clone());
        long_stream::write_all_from_now(run, keeper)?;
        let header = Header::new(&name, layout.columns());
        let pivot = keeper
            .ledger
            .understanding
            .as_ref()
            .map(|known| long_stream::pivot(run, &header, known))
            .transpose()?
            .flatten();
        Ok(Opened::Stream(read, Tap { header, stream, layout, pivot, sample }, anchors))
    }
}

fn anchor_topics(run: &Run<'_>) -> Vec<String> {
    run.pipeline.anchors.paths.iter().filter(|input| kafka::is_address(input)).cloned().collect()
}

fn open_files(run: &Run<'_>, keeper: &mut Keeper, files: Vec<InputFile>, mut read: FilesRead) -> Result<Opened> {
    let Run { pipeline, connector, .. } = run;
    let is_new = read.inventory.is_empty();
    let [current, gained] = pipeline.run.in_parallel(|| read.inventory.sort(files, connector))?;
    let leeway = match () {
        () if pipeline.correction.hindsight => Leeway::Nothing,
        () if !keeper.is_recorded => Leeway::Policies,
        () if current.is_empty() && !gained.is_empty() => Leeway::Model,
        () => Leeway::Nothing,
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
    keeper.ledger.reading = Reading::Files(read.clone());
    Ok(Opened::Files(read, queue))
}

fn open_source(
    Run { pipeline, model, connector, .. }: &Run<'_>,
    keeper: &mut Keeper,
    listed: Listed,
) -> Result<(Vec<Entry>, Source)> {
    let (entries, mut files): (_, Vec<InputFile>) = listed.into_iter().unzip();
    // Files that are added are read as the first were.
    let mut connector = connector.clone();
    if let Some(earlier) = &keeper.ledger.understanding {
        connector = Connector { input: earlier.settings()?, ..connector };
        let header = std::sync::Arc::new(earlier.header());
        files.iter_mut().for_each(|file| file.context.earlier = Some(header.clone()));
    }
    let mut files = Files::of(files, &connector, Some(model))?;
    let understanding = match keeper.ledger.understanding.clone() {
        Some(earlier) => earlier,
        None => {
            let roles = roles_in(&files.columns()?, model, &files.settings, &connector.progress)?;
            style::of_files(pipeline, Understanding::new(&files.columns()?, roles, &files.settings), &files)?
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

impl Opened {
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

    pub fn into_feed(self, run: &Run<'_>, shared: &Shared, book: &Book, root: &Path) -> Result<Box<dyn Feed>> {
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
