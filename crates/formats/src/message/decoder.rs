//! Fits messages to their stream's layout, and gives them as a chunk like any file's.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanBuilder, Float64Builder, Int64Builder, RecordBatch, StringBuilder, TimestampNanosecondBuilder,
};
use arrow::datatypes::{Field, Schema, SchemaRef};

use super::fields::{FieldValue, Fields};
use super::formats::MessageParser;
use super::layout::{FieldType, Naming, StreamLayout};
use super::renames::RenameDetector;
use super::{Message, Messages};
use crate::context::IoContext;
use crate::header::Spellings;
use crate::read::{Chunk, ChunkOrigin};
use crate::rejects::{RejectReason, flaw_in};
use crate::text_values::{boolean, is_missing, number, plain_integer, stands_for_nothing};
use crate::time::Clock;
use undrift_core::error::Result;
use undrift_core::numeric::stable_hash;
use undrift_runtime::progress::Progress;

pub struct Decoder {
    formats: MessageParser,
    fitter: RowBuilder,
    schema: SchemaRef,
}

struct RowBuilder {
    layout: StreamLayout,
    naming: Naming,
    clock: Clock,
    /// The user's words for a missing value.
    missing: Vec<String>,
    places: HashMap<String, usize>,
    spellings: Spellings,
    /// The path at each place of the last row, with its claim; most rows repeat them.
    recent: Vec<(String, Option<SlotMatch>)>,
    /// For each slot, the rank and the place of the field that fills it in this row.
    chosen: Vec<Option<(u8, usize)>>,
    /// The places of this row's fields that fill none.
    spare: Vec<usize>,
    /// The slot of the episodes' names, if they are kept as numbers or times and the stream may yet bring others.
    numbered: Option<usize>,
    /// `None` once the user has been told of such another name.
    progress: Option<Progress>,
    renames: Option<RenameDetector>,
}

#[derive(Clone, Copy)]
struct SlotMatch {
    slot: usize,
    rank: u8,
    /// The field's name differs from the slot's in case or spacing.
    is_loose: bool,
}

enum ColumnBuilder {
    Flags(BooleanBuilder),
    Wholes(Int64Builder),
    Reals(Float64Builder),
    Texts(StringBuilder),
    Instants(TimestampNanosecondBuilder),
}

impl Decoder {
    pub fn new(layout: StreamLayout, connector: &IoContext) -> Result<Self> {
        let fields = layout.columns().into_iter().map(|column| Field::new(column.name, column.data_type, true));
        let formats = MessageParser::new(connector, layout.avro_id)?;
        let mut spellings = Spellings::default();
        layout.slots.iter().for_each(|slot| spellings.learn(&slot.name));
        let fitter = RowBuilder {
            naming: Naming::new(&connector.stream),
            clock: Clock::dated(&connector.input)?,
            missing: connector.input.missing_words(),
            places: layout.slots.iter().enumerate().map(|(place, slot)| (slot.name.clone(), place)).collect(),
            recent: Vec::new(),
            chosen: vec![None; layout.slots.len()],
            spare: Vec::new(),
            spellings,
            numbered: None,
            progress: Some(connector.progress.clone()),
            renames: None,
            layout,
        };
        Ok(Self { formats, fitter, schema: Arc::new(Schema::new(Vec::from_iter(fields))) })
    }

    /// For a stream that goes on, and so may outgrow its layout. `episode` is the column of that role.
    pub fn live(layout: StreamLayout, episode: Option<&String>, connector: &IoContext) -> Result<Self> {
        let mut this = Self::new(layout, connector)?;
        let (slots, input) = (&this.fitter.layout.slots, &connector.input);
        let value = input.is_long().then(|| input.value.as_deref().unwrap_or("value"));
        let renames = RenameDetector::new(slots, |slot| slot.needed || value == Some(&slot.name), &connector.progress);
        this.fitter.numbered =
            slots.iter().position(|slot| Some(&slot.name) == episode && slot.kind != FieldType::Text);
        this.fitter.renames = Some(renames);
        Ok(this)
    }

    pub fn decode(&mut self, messages: Messages) -> Result<Chunk> {
        let (fitter, count) = (&mut self.fitter, messages.len());
        let mut builders: Vec<ColumnBuilder> =
            fitter.layout.slots.iter().map(|slot| ColumnBuilder::new(slot.kind, count)).collect();
        let [mut extras, mut ids] = [0, 12 * count].map(|bytes| StringBuilder::with_capacity(count, bytes));
        let (mut rows, mut flaws, mut malformed, mut skipped) =
            (Vec::new(), BTreeMap::new(), Vec::new(), messages.repeats);
        for (index, message) in messages.iter().enumerate() {
            if message.is_blank() {
                skipped += 1;
                continue;
            }
            let take = |fields: &mut Fields, in_batch: Option<usize>| {
                flaws.extend(fitter.fit(message, fields, &mut builders).map(|flaw| (rows.len(), flaw)));
                extras.append_option((!fitter.spare.is_empty()).then(|| fields.object(&fitter.spare)));
                name(message, in_batch, &mut ids);
                rows.push((index, in_batch.is_none()));
            };
            malformed.extend(self.formats.read(message.payload, take)?.err().map(|flaw| message.reject(flaw)));
        }
        let added = [extras, ids].map(|mut texts| Arc::new(texts.finish()) as ArrayRef);
        let batch = RecordBatch::try_new(
            self.schema.clone(),
            builders.into_iter().map(ColumnBuilder::finish).chain(added).collect(),
        )?;
        Ok(Chunk { batch, origin: ChunkOrigin::Messages { messages, rows, skipped }, flaws, malformed })
    }
}

/// `topic:partition:offset` or the line's number, and then `#row` within a batch.
fn name(message: Message<'_>, in_batch: Option<usize>, ids: &mut StringBuilder) {
    // Writing to a builder cannot fail.
    message.envelope.partition.iter().for_each(|from| _ = write!(ids, "{}:{}:", from.topic, from.number));
    let _ = write!(ids, "{}", message.envelope.offset);
    in_batch.inspect(|row| _ = write!(ids, "#{row}"));
    ids.append_value("");
}

impl RowBuilder {
    /// Adds one value to each builder, and returns what spoils the row, if anything.
    fn fit(
        &mut self,
        message: Message<'_>,
        fields: &mut Fields,
        builders: &mut [ColumnBuilder],
    ) -> Option<RejectReason> {
        self.choose(fields);
        let (rank, own) = (if self.layout.as_fallback { 0 } else { u8::MAX }, fields.cells.len());
        if let Some(slot) = self.layout.key {
            let key = str::from_utf8(message.key).ok().filter(|key| !key.is_empty() && !key.starts_with('\0'));
            // Connect's JSON converter writes a key with its quotes.
            let key = key.map(|key| key.strip_prefix('"').and_then(|key| key.strip_suffix('"')).unwrap_or(key));
            let cell = key.map_or(FieldValue::Null, |key| FieldValue::Text(fields.keep(key)));
            fields.cells.push((0..0, cell));
            self.claim(slot, rank, fields.cells.len() - 1);
        }
        if let Some(slot) = self.layout.timestamp {
            let nanoseconds = message.envelope.timestamp.and_then(|milliseconds| milliseconds.checked_mul(1_000_000));
            fields.cells.push((0..0, nanoseconds.map_or(FieldValue::Null, FieldValue::Instant)));
            self.claim(slot, rank, fields.cells.len() - 1);
        }
        if let Some(renames) = &mut self.renames {
            let own_spare = Vec::from_iter(self.spare.iter().copied().filter(|&place| place < own));
            renames.look_at(fields, &own_spare, |slot| self.chosen[slot].is_some());
        }
        self.number_episode(fields);
        let mut flaw = None;
        for ((slot, builder), chosen) in self.layout.slots.iter().zip(builders).zip(&self.chosen) {
            let cell = chosen.map_or(&FieldValue::Null, |(_, place)| &fields.cells[place].1);
            if let (ColumnBuilder::Texts(texts), &Some((_, place)), true) = (&mut *builder, chosen, slot.needed)
                && let Some(name) = fields.name(place)
            {
                texts.append_value(name);
            } else if !builder.add(cell, fields, slot.needed, (&self.clock, &self.missing)) {
                self.spare.extend(chosen.map(|(_, place)| place));
                let problem = match slot.kind {
                    FieldType::Real => "is not a number",
                    FieldType::Whole => "is not a whole number, as it was in the stream's first messages",
                    FieldType::Instant => "is no time (see input.date_order and input.time_format)",
                    _ => "cannot be read",
                };
                flaw = flaw.or_else(|| {
                    slot.needed.then(|| flaw_in(format!("`{}` {problem}", slot.name), &fields.spell(cell)))
                });
            }
        }
        self.spare.retain(|&place| place < own);
        self.spare.sort_unstable();
        flaw
    }

    /// A table's column cannot change its type. So an episode whose name does not fit it gets a negative number,
    /// which is a digest of the name, and the name goes to the spare fields.
    fn number_episode(&mut self, fields: &mut Fields) {
        let Some(slot) = self.numbered else { return };
        let Some((rank, place)) = self.chosen[slot] else { return };
        let kind = self.layout.slots[slot].kind;
        if let (FieldType::Whole, FieldValue::Whole(_)) | (FieldType::Instant, FieldValue::Instant(_)) =
            (kind, &fields.cells[place].1)
        {
            return;
        }
        let Some(name) = fields.name(place) else { return };
        let fits = match kind {
            FieldType::Whole => plain_integer(&name).is_some(),
            FieldType::Real => name.parse::<f64>().is_ok_and(|value| value.to_string() == name),
            FieldType::Instant => self.clock.parse(&name, false).is_some(),
            FieldType::Flag | FieldType::Text => true,
        };
        if fits || is_missing(name.trim()) {
            return;
        }
        // 52 bits, so that a reader of JSON keeps it exactly.
        let number = -1 - (stable_hash(name.as_bytes(), 0) >> 12) as i64;
        if let Some(progress) = self.progress.take() {
            progress.warn("field", &format!(
                "The episode `{}` does not fit the type of the stream's first episodes, which the tables keep. Such an episode is given a negative number, here {number}, and its name is in extra_fields.",
                name.chars().take(60).collect::<String>()
            ));
        }
        fields.cells.push((
            0..0,
            if kind == FieldType::Instant { FieldValue::Instant(number) } else { FieldValue::Whole(number) },
        ));
        self.chosen[slot] = Some((rank, fields.cells.len() - 1));
        self.spare.push(place);
    }

    fn choose(&mut self, fields: &Fields) {
        self.chosen.fill(None);
        self.spare.clear();
        self.recent.resize(self.recent.len().max(fields.cells.len()), Default::default());
        for ((path, _), (known, claim)) in fields.cells.iter().zip(&mut self.recent) {
            let path = fields.at(path);
            if known != path {
                let (name, rank) = self.naming.column(path);
                let spelled = self.spellings.of(name);
                path.clone_into(known);
                *claim = self.places.get(spelled).map(|&slot| SlotMatch { slot, rank, is_loose: spelled != name });
            }
        }
        for (place, (_, cell)) in fields.cells.iter().enumerate() {
            // Fields that differ from one another only in spelling, as `MM` and `mm` do, keep their names.
            let is_shared = |slot: usize| {
                let claims = self.recent[..fields.cells.len()].iter().filter_map(|(_, claim)| *claim);
                claims.filter(|claim| claim.slot == slot).count() > 1
            };
            match self.recent[place].1 {
                _ if matches!(cell, FieldValue::Null) => {}
                Some(SlotMatch { slot, rank, is_loose }) if !is_loose || !is_shared(slot) => {
                    self.claim(slot, rank, place)
                }
                _ => self.spare.push(place),
            }
        }
    }

    #[inline]
    fn claim(&mut self, slot: usize, rank: u8, place: usize) {
        match self.chosen[slot] {
            Some((stronger, _)) if stronger > rank => self.spare.push(place),
            _ => self.spare.extend(self.chosen[slot].replace((rank, place)).map(|(_, weaker)| weaker)),
        }
    }
}

/// The float, if it is exactly that whole number.
fn exactly(number: i64) -> Option<f64> {
    Some(number as f64).filter(|_| number.unsigned_abs() <= 1 << 53)
}

/// Nanoseconds in the unit that makes this a time since 1970 within some thousand years. A number
/// that may be a date, as 20260301 is, has none.
fn epoch_unit(count: f64) -> Option<i64> {
    let unit = [(1e11, 1_000_000_000), (1e14, 1_000_000), (1e17, 1_000)].iter().find(|(limit, _)| count.abs() < *limit);
    (!(19e6..21e6).contains(&count)).then_some(unit.map_or(1, |unit| unit.1))
}

fn instant_of(count: f64) -> Option<i64> {
    let unit = epoch_unit(count)?;
    // Today's seconds in a float are good to a microsecond, and the digits beyond it are noise.
    let fraction = (count.fract() * unit as f64 / 1e3).round() as i64 * 1000;
    (count.abs() < 9e18).then(|| (count as i64).checked_mul(unit)?.checked_add(fraction)).flatten()
}

impl ColumnBuilder {
    fn new(kind: FieldType, rows: usize) -> Self {
        match kind {
            FieldType::Flag => Self::Flags(BooleanBuilder::with_capacity(rows)),
            FieldType::Whole => Self::Wholes(Int64Builder::with_capacity(rows)),
            FieldType::Real => Self::Reals(Float64Builder::with_capacity(rows)),
            FieldType::Text => Self::Texts(StringBuilder::with_capacity(rows, 12 * rows)),
            FieldType::Instant => Self::Instants(TimestampNanosecondBuilder::with_capacity(rows).with_timezone("UTC")),
        }
    }

    /// Adds the value or else a null, and returns whether it fitted. Only with `coerce` does text
    /// become a number, since a column without a role is to come out as it went in.
    #[inline]
    fn add(&mut self, cell: &FieldValue, fields: &Fields, coerce: bool, (clock, own): (&Clock, &[String])) -> bool {
        let text = || {
            if let (FieldValue::Text(text) | FieldValue::Json(text), true) = (cell, coerce) {
                Some(fields.at(text).trim())
            } else {
                None
            }
        };
        let filled = match self {
            Self::Reals(reals) => {
                let value = match *cell {
                    FieldValue::Real(value) => Some(value),
                    FieldValue::Whole(value) => exactly(value).or(coerce.then_some(value as f64)),
                    FieldValue::Flag(flag) => coerce.then_some(flag.into()),
                    _ => text().and_then(|text| number(text, false).or_else(|| boolean(text).map(f64::from))),
                };
                reals.append_option(value);
                value.is_some()
            }
            Self::Wholes(wholes) => {
                let value = match *cell {
                    FieldValue::Whole(value) => Some(value),
                    FieldValue::Real(value) => Some(value as i64).filter(|&whole| exactly(whole) == Some(value)),
                    _ => text().and_then(plain_integer),
                };
                wholes.append_option(value);
                value.is_some()
            }
            Self::Flags(flags) => {
                let value = match *cell {
                    FieldValue::Flag(flag) => Some(flag),
                    FieldValue::Whole(value @ 0..=1) => Some(value == 1),
                    _ => None,
                };
                flags.append_option(value);
                value.is_some()
            }
            Self::Texts(texts) => {
                // A needed text is a name, and comes here only if it is none.
                let name = (!coerce && !matches!(cell, FieldValue::Null)).then(|| fields.spell(cell));
                texts.append_option(name.as_ref());
                name.is_some()
            }
            Self::Instants(instants) => {
                let whole = |count: i64| count.checked_mul(epoch_unit(count as f64)?);
                let value = match *cell {
                    FieldValue::Instant(nanoseconds) => Some(nanoseconds),
                    FieldValue::Whole(count) if coerce && clock.format.is_none() => whole(count),
                    FieldValue::Whole(count) if coerce => clock.parse(&count.to_string(), false),
                    FieldValue::Real(count) if coerce => instant_of(count),
                    _ => text().and_then(|text| {
                        let counted = || number(text, false).filter(|_| clock.format.is_none());
                        clock.parse(text, false).or_else(|| instant_of(counted()?))
                    }),
                };
                instants.append_option(value);
                value.is_some()
            }
        };
        filled || matches!(cell, FieldValue::Null) || text().is_some_and(|text| stands_for_nothing(text, own))
    }

    fn finish(self) -> ArrayRef {
        match self {
            Self::Flags(mut values) => Arc::new(values.finish()),
            Self::Wholes(mut values) => Arc::new(values.finish()),
            Self::Reals(mut values) => Arc::new(values.finish()),
            Self::Texts(mut values) => Arc::new(values.finish()),
            Self::Instants(mut values) => Arc::new(values.finish()),
        }
    }
}
