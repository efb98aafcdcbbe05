//! The columns of a stream, which its first messages decide.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use super::Messages;
use super::fields::{FieldValue, Fields};
use super::formats::MessageParser;
use crate::context::IoContext;
use crate::header::{Column, Header, Spellings};
use crate::long::detection;
use crate::read::MOST_COLUMNS;
use crate::settings::StreamSettings;
use crate::settings::input::{InputSettings, TimeUnitSetting};
use crate::text_values::{loose, number};
use crate::time::{parts::parts, utc};
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_core::model::roles::TimeKind;
use undrift_core::text::{listed, unknown_name};

/// The columns that every stream gains: the fields that fit no other, and where the row is from.
pub const EXTRA: &str = "extra_fields";
pub const MESSAGE: &str = "message_id";
/// The Python package numbers a table's rows in this column.
pub const ROW: &str = "undrift_row";
/// So many messages are sampled, if they are there.
pub const SAMPLE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FieldType {
    Flag,
    Whole,
    Real,
    Text,
    Instant,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamColumn {
    pub name: String,
    pub kind: FieldType,
    /// A value that does not fit spoils the row, and is not just set aside.
    pub needed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamLayout {
    pub slots: Vec<StreamColumn>,
    /// The slot that the message's key fills, and the one that its timestamp does.
    pub key: Option<usize>,
    pub timestamp: Option<usize>,
    /// They fill it only where no field does.
    pub as_fallback: bool,
    /// With `stream.avro_schema`: its digest, and the id that the first messages gave it.
    pub avro_id: Option<(u64, u32)>,
}

/// Which column a field is, and how strong its claim is against another's of the same name.
#[derive(Clone, Default)]
pub struct Naming {
    prefix: Option<String>,
    by_path: HashMap<String, String>,
}

impl Naming {
    pub fn new(settings: &StreamSettings) -> Self {
        let prefix = settings.path.as_ref().map(|path| format!("{}.", path.trim_start_matches("$.").trim_matches('.')));
        let by_path =
            settings.fields.iter().map(|(name, path)| (path.trim_start_matches("$.").to_owned(), name.clone()));
        Self { prefix, by_path: by_path.collect() }
    }

    pub fn column<'a>(&'a self, path: &'a str) -> (&'a str, u8) {
        let inner = || Some((path.strip_prefix(self.prefix.as_ref()?)?, 2));
        self.by_path.get(path).map(|name| (name.as_str(), 3)).or_else(inner).unwrap_or((path, 1))
    }
}

/// What is known of the columns before any message has come.
#[derive(Clone)]
pub struct LayoutHints {
    device: Option<String>,
    episode: Option<String>,
    time: String,
    /// The usual names of the keys that neither the model nor the user speaks of. Such a field takes that role.
    unclaimed: Vec<&'static str>,
    /// The fields that spell the time.
    parts: Vec<String>,
    /// The times are handed on as text, since only the settings or their device's other rows can place them.
    is_spelled: bool,
    has_zone: bool,
    /// The tag's field and the value's, if they are named; and whether they may be detected.
    tag: Option<String>,
    value: Option<String>,
    may_be_long: bool,
    /// The model's, and the names of its values; `None` for `train`, which takes what it finds.
    model: Option<(TimeKind, Vec<String>)>,
}

impl LayoutHints {
    pub fn new(input: &InputSettings, model: Option<&Model>) -> Self {
        let name = |asked: &Option<String>, trained: Option<&Option<String>>, usual: &str| {
            let name = asked.clone().or_else(|| trained.map_or_else(|| Some(usual.to_owned()), Clone::clone));
            name.filter(|name| !name.is_empty())
        };
        let roles = model.map(Model::roles);
        let given = |model: &Model| {
            let roles = model.roles();
            roles.values().filter(|name| !roles.peer_columns().contains(name)).cloned().collect()
        };
        let time = input.time.clone().or(roles.map(|roles| roles.time.clone())).unwrap_or_else(|| "time".to_owned());
        let (parts, is_long) = (parts(&time, |_| false), input.is_long());
        let is_tagged = is_long
            && input.tag_template().is_ok_and(|template| template.is_some_and(|template| template.has("device")));
        let trained = roles.cloned().unwrap_or_default();
        let keys = [("device", &input.device, &trained.device), ("episode", &input.episode, &trained.episode)];
        let unclaimed = keys.into_iter().filter(|(usual, asked, own)| {
            asked.is_none() && own.is_none() && !trained.values().any(|name| loose(name) == *usual)
        });
        Self {
            unclaimed: unclaimed.map(|(usual, ..)| usual).collect(),
            device: name(&input.device, roles.map(|roles| &roles.device), "device").filter(|_| !is_tagged),
            episode: name(&input.episode, roles.map(|roles| &roles.episode), "episode"),
            is_spelled: parts.len() > 1 || input.time_unit.is_some_and(TimeUnitSetting::is_dated),
            has_zone: input.zone.is_some(),
            tag: input.tag.clone().filter(|_| is_long),
            value: input.value.clone().filter(|_| is_long),
            may_be_long: input.tag.is_none() && model.is_none(),
            model: model.map(|model| (model.time_kind(), if is_long { Vec::new() } else { given(model) })),
            parts,
            time,
        }
    }

    fn values(&self) -> &[String] {
        self.model.as_ref().map_or(&[], |(_, values)| values)
    }
}

/// How many of a column's values were of each kind.
#[derive(Default)]
struct TypeCounts {
    flags: usize,
    wholes: usize,
    reals: usize,
    instants: usize,
    texts: usize,
    /// How many were numbers, as text too, and how many of those were not whole.
    numbers: usize,
    fractions: usize,
}

impl TypeCounts {
    fn kind(&self) -> FieldType {
        let kinds = [
            (self.texts, FieldType::Text),
            (self.flags, FieldType::Flag),
            (self.instants, FieldType::Instant),
            (self.wholes + self.reals, if self.reals == 0 { FieldType::Whole } else { FieldType::Real }),
        ];
        kinds.into_iter().max_by_key(|(count, _)| *count).map_or(FieldType::Text, |(_, kind)| kind)
    }
}

/// Looks at messages until their layout is plain.
pub struct LayoutInference {
    formats: MessageParser,
    findings: LayoutFindings,
    looked_at: usize,
}

struct LayoutFindings {
    hints: LayoutHints,
    settings: StreamSettings,
    naming: Naming,
    spellings: Spellings,
    /// Of the rows that have all that a row needs, in the order of their first appearance.
    columns: Vec<(String, TypeCounts)>,
    places: HashMap<String, usize>,
    /// What was wrong with the first message that was of no use.
    complaint: Option<String>,
}

impl LayoutInference {
    pub fn new(hints: LayoutHints, connector: &IoContext) -> Result<Self> {
        let (settings, naming) = (connector.stream.clone(), Naming::new(&connector.stream));
        let mut spellings = Spellings::default();
        let named = connector.names.iter().flat_map(|name| name.split(',').chain([name.as_str()]));
        let keys = [&hints.device, &hints.episode, &hints.value].into_iter().flatten().chain(&hints.parts);
        connector.input.named_columns().chain(named).for_each(|name| spellings.learn(name));
        for name in keys.map(String::as_str).chain(hints.unclaimed.iter().copied()) {
            if spellings.of(name) == name {
                spellings.learn(name);
            }
        }
        let findings = LayoutFindings {
            hints,
            settings,
            naming,
            spellings,
            columns: Vec::new(),
            places: HashMap::new(),
            complaint: None,
        };
        Ok(Self { formats: MessageParser::new(connector, None)?, findings, looked_at: 0 })
    }

    /// `messages` begins with those of the last call.
    pub fn look_at(&mut self, messages: &Messages) -> Result<()> {
        let findings = &mut self.findings;
        for message in messages.iter().skip(self.looked_at).filter(|message| !message.is_blank()) {
            let count = |fields: &mut Fields, _| findings.count(fields, !message.key.is_empty());
            if let Err(flaw) = self.formats.read(message.payload, count)? {
                findings.complaint.get_or_insert(format!("{}.", flaw.reason()));
            }
        }
        self.looked_at = messages.len();
        Ok(())
    }

    /// The next call brings other messages.
    pub fn start_over(&mut self) {
        self.looked_at = 0;
    }

    pub fn complaint(&self) -> Option<&str> {
        self.findings.complaint.as_deref().filter(|_| !self.has_rows())
    }

    pub fn has_rows(&self) -> bool {
        !self.findings.columns.is_empty()
    }

    /// The error for a stream that has had enough messages, none of them of use.
    pub fn failure(&self, stream: &str) -> Error {
        Error::failure(match self.complaint() {
            Some(why) => format!("none of the first messages of {stream} is a row. In the very first, {why}"),
            None => format!("{stream} holds no rows from where it is read. Check its name, and stream.start."),
        })
    }

    /// With what the user should know about it. Without a sample, it holds what the model needs.
    pub fn layout(&self) -> (StreamLayout, Vec<String>) {
        let LayoutFindings { hints, settings, columns, places, .. } = &self.findings;
        let is_new = |name: &&String| !places.contains_key(*name);
        let keys =
            hints.device.iter().chain(hints.episode.iter().filter(|_| hints.model.is_some())).chain(&hints.parts);
        let (none, mut notes) = (TypeCounts::default(), Vec::new());
        let from_key = settings.device_from_key || hints.device.as_ref().is_some_and(|name| is_new(&name));
        let has_keys = places.contains_key(KEYED) || hints.model.is_some();
        let values = detection::stream_values(hints.tag.as_deref(), hints.value.as_deref(), places);
        let added = keys
            .filter(|name| has_keys || hints.parts.contains(name))
            .chain(hints.values())
            .chain(&values)
            .filter(is_new);
        let found = columns.iter().filter(|(name, _)| ![KEYED, EXTRA, MESSAGE].contains(&name.as_str()));
        let all = found.map(|(name, census)| (name, census)).chain(added.map(|name| (name, &none)));
        let mut slots: Vec<StreamColumn> = all.map(|(name, census)| self.findings.slot(name, census)).collect();
        // One field holds the numbers and the words of all tags.
        let header = Header::new("", slots.iter().map(StreamColumn::column).collect());
        let mut texts = Vec::new();
        if hints.may_be_long || hints.tag.is_some() {
            texts = detection::tag_and_values(&header, hints.tag.as_deref(), hints.value.as_deref());
        }
        slots.iter_mut().filter(|slot| texts.contains(&slot.name)).for_each(|slot| slot.kind = FieldType::Text);
        let place = |name: &String| slots.iter().position(|slot| slot.name == *name);
        let key = hints.device.as_ref().and_then(place).filter(|_| from_key);
        if key.is_some() && !settings.device_from_key {
            notes.push("The messages have no field for the device, so their keys name it.".to_owned());
        }
        let absent: Vec<&String> = hints.values().iter().filter(is_new).collect();
        if !absent.is_empty() {
            notes.push(format!("No message so far has {}; such values count as missing. If they come under another name, or in an object, set stream.fields.", listed(&absent)));
        }
        let timestamp = place(&hints.time).filter(|_| settings.time_from_message);
        (StreamLayout { slots, key, timestamp, as_fallback: false, avro_id: self.formats.avro_id() }, notes)
    }
}

/// Counts the messages that have a key, under a name that no field has.
const KEYED: &str = "\0key";

impl LayoutFindings {
    fn count(&mut self, fields: &Fields, has_key: bool) {
        let written = Vec::from_iter(fields.cells.iter().map(|(path, _)| self.naming.column(fields.at(path)).0));
        let mut named = Vec::<(Cow<'_, str>, &FieldValue)>::new();
        for (&name, (_, cell)) in
            written.iter().zip(&fields.cells).filter(|(_, (_, cell))| !matches!(cell, FieldValue::Null))
        {
            let spelled = if self.places.contains_key(name) { name } else { self.spellings.of(name) };
            // Fields that differ from one another only in spelling, as `MM` and `mm` do, keep their names.
            let is_alike = |other: &&str| *other != name && (*other == spelled || self.spellings.of(other) == spelled);
            let keeps_name = spelled == name || written.iter().any(is_alike);
            named.push((if keeps_name { name.into() } else { spelled.to_owned().into() }, cell));
        }
        if let Some(why) = self.lack(&Vec::from_iter(named.iter().map(|(name, _)| &**name)), has_key) {
            self.complaint.get_or_insert(why);
            return;
        }
        for (name, cell) in
            named.iter().map(|(name, cell)| (&**name, *cell)).chain(has_key.then_some((KEYED, &FieldValue::Null)))
        {
            if !self.places.contains_key(name) && self.columns.len() < MOST_COLUMNS / 2 {
                self.spellings.learn(name);
                self.places.insert(name.to_owned(), self.columns.len());
                self.columns.push((name.to_owned(), TypeCounts::default()));
            }
            let Some(census) = self.places.get(name).map(|&place| &mut self.columns[place].1) else { continue };
            let (count, value) = match cell {
                FieldValue::Flag(_) => (&mut census.flags, None),
                &FieldValue::Whole(value) => (&mut census.wholes, Some(value as f64)),
                &FieldValue::Real(value) => (&mut census.reals, Some(value)),
                FieldValue::Instant(_) => (&mut census.instants, None),
                FieldValue::Text(text) => (&mut census.texts, number(fields.at(text), false)),
                FieldValue::Json(_) | FieldValue::Null => (&mut census.texts, None),
            };
            *count += 1;
            census.numbers += usize::from(value.is_some());
            census.fractions += usize::from(value.is_some_and(|value| value.fract() != 0.0));
        }
    }

    /// What a row with these columns lacks, and the remedy.
    fn lack(&self, names: &[&str], has_key: bool) -> Option<String> {
        let LayoutHints { device, episode, parts, tag, model, .. } = &self.hints;
        let lacks = |name: &&String| !names.contains(&name.as_str());
        let nested = "If it lies in an object, set stream.path or stream.fields.";
        let keys = [
            (tag.as_ref(), "Name it with input.tag, or set that to '' for wide rows."),
            (
                parts.iter().find(lacks).filter(|_| !self.settings.time_from_message),
                "Name it with --time, or set stream.time_from_message.",
            ),
            (
                device.as_ref().filter(|_| !has_key && model.is_some()),
                "Name it with --device, or give --device '' for one device.",
            ),
            (
                episode.as_ref().filter(|_| model.is_some()),
                "Name it with --episode, or give --episode '' to cut episodes at gaps.",
            ),
            (
                self.hints.values().first().filter(|_| self.hints.values().iter().all(|name| lacks(&name))),
                "A row needs some of the model's columns; for long form, set input.tag.",
            ),
        ];
        let (name, remedy) = keys.into_iter().find_map(|(name, remedy)| Some((name.filter(lacks)?, remedy)))?;
        Some(format!("{} {remedy} {nested}", unknown_name("field", name, names)))
    }

    fn slot(&self, name: &String, census: &TypeCounts) -> StreamColumn {
        let (hints, found) = (&self.hints, census.kind());
        let is = |role: &Option<String>| role.as_ref() == Some(name);
        let has_role =
            |role: &Option<String>, usual: &str| is(role) || name == usual && hints.unclaimed.contains(&usual);
        let (kind, needed) = match () {
            () if is(&hints.tag)
                || hints.is_spelled && hints.parts.contains(name) && !self.settings.time_from_message =>
            {
                (FieldType::Text, true)
            }
            () if *name == hints.time => (self.time_kind(census), true),
            () if has_role(&hints.device, "device") => (FieldType::Text, true),
            // As numbers, the names 1.1 and 1.10 would be one.
            () if has_role(&hints.episode, "episode") => {
                (if census.texts + census.flags + census.fractions > 0 { FieldType::Text } else { found }, true)
            }
            () if hints.values().contains(name) => (FieldType::Real, true),
            // A sensor's first values may happen to be whole.
            () if hints.model.is_none() && found == FieldType::Whole => (FieldType::Real, false),
            () => (found, false),
        };
        StreamColumn { name: name.clone(), kind, needed }
    }

    fn time_kind(&self, census: &TypeCounts) -> FieldType {
        let trained = self.hints.model.as_ref().map(|(kind, _)| *kind);
        let is_dated = 2 * census.numbers < census.texts + census.instants;
        match trained {
            // A local time can be placed only among its device's rows.
            _ if !self.settings.time_from_message
                && is_dated
                && self.hints.has_zone
                && census.texts > census.instants =>
            {
                FieldType::Text
            }
            _ if self.settings.time_from_message || is_dated => FieldType::Instant,
            Some(TimeKind::Dated) => FieldType::Instant,
            Some(TimeKind::Real) => FieldType::Real,
            _ if census.reals + census.fractions > 0 => FieldType::Real,
            _ => FieldType::Whole,
        }
    }
}

impl StreamColumn {
    fn column(&self) -> Column {
        let data_type = match self.kind {
            FieldType::Flag => DataType::Boolean,
            FieldType::Whole => DataType::Int64,
            FieldType::Real => DataType::Float64,
            FieldType::Text => DataType::Utf8,
            FieldType::Instant => utc(TimeUnit::Nanosecond),
        };
        Column::new(&self.name, data_type)
    }
}

impl StreamLayout {
    /// Those of the slots, and then [`EXTRA`] and [`MESSAGE`].
    pub fn columns(&self) -> Vec<Column> {
        self.slots
            .iter()
            .map(StreamColumn::column)
            .chain([EXTRA, MESSAGE].map(|name| Column::new(name, DataType::Utf8)))
            .collect()
    }
}
