//! Text files, delimited or JSON. Each is [decoded](source) and split into a [grid] of cells.
//!
//! A file is read twice. Opening it scans every cell to [infer the types](inference), and keeps the
//! [columns that may be keys](key_cache). The second pass reads the rows.

mod delimited;
mod dialect;
mod encoding;
mod grid;
mod inference;
mod json;
mod key_cache;
mod last_line;
mod prefetch;
mod shape;
mod source;
mod split;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use super::chunk::{Chunk, ChunkOrigin, Chunks, Projection, batch_of};
use super::unpack::FileContents;
use crate::context::IoContext;
use crate::long::names::{is_tag, is_value};
use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Column, DuplicateName, Header};
use crate::time::parts::has_time_word;
use crate::time::zone;
use crate::values::text::{loose, words};
use crate::values::units;
use delimited::DelimitedRows;
use dialect::Dialect;
use grid::CellGrid;
use inference::{ByMark, TypeInference};
use json::{JsonForm, JsonLayout, JsonRows};
use key_cache::{KeyCache, KeyCacheWriter};
use prefetch::prefetch;
use source::{BLOCK_BYTES, TextBlocks, TextSource};
use split::Separator;
use undrift_core::error::Result;
use undrift_core::text::listed;

pub struct TextFile {
    pub source: Arc<TextSource>,
    syntax: Syntax,
    /// For each of the header's columns, its place in the grid.
    places: Vec<usize>,
    keys: Option<KeyCache>,
    pub rows: u64,
    pub description: String,
}

enum Syntax {
    Delimited(Dialect),
    Json(JsonLayout),
}

impl TextFile {
    /// Scans the file and fills in its `header`. `sheet` names the worksheet that the text is a copy of.
    pub fn open(
        contents: FileContents,
        sheet: Option<&str>,
        wants_digest: bool,
        io: &IoContext,
        header: &mut Header,
    ) -> Result<Self> {
        let label = if sheet.is_some() { Some("utf-8") } else { io.input.encoding.as_deref() };
        let source = TextSource::new(contents, &header.name, label, wants_digest)?;
        let unscanned = header.clone();
        let text = Self::of_source(source.clone(), sheet, io, header)?;
        if !source.revise_encoding() {
            return Ok(text);
        }
        *header = unscanned;
        Self::of_source(source, sheet, io, header)
    }

    fn of_source(source: Arc<TextSource>, sheet: Option<&str>, io: &IoContext, header: &mut Header) -> Result<Self> {
        let sample = TextBlocks::sample(&source)?;
        let layout = if sheet.is_some() { None } else { JsonLayout::detect(&sample, io, header)? };
        let syntax = if let Some(layout) = layout {
            Syntax::Json(layout)
        } else {
            let mut dialect = Dialect::detect(&sample, sheet.is_some(), &io.input, header)?;
            dialect.is_cut = last_line::is_cut(&source, &sample, dialect.start.offset, dialect.separator)?;
            let preamble = dialect.preamble.iter().map(|line| String::from_utf8_lossy(line));
            header.line_about_zone =
                preamble.filter(|line| zone::is_stated_in(line)).min().map(|line| line.chars().take(60).collect());
            Syntax::Delimited(dialect)
        };
        let mut text = Self { source, syntax, places: Vec::new(), keys: None, rows: 0, description: String::new() };
        // A file of one block is as quick to read again as a cache would be.
        let inferences = text.scan(io, sample.len() > BLOCK_BYTES, header)?;
        text.add_columns(inferences, &io.input, header);
        let encoding = text.source.encoding().name();
        text.description = match &text.syntax {
            Syntax::Json(layout) if layout.form == JsonForm::Lines => format!("JSON Lines in {encoding}"),
            Syntax::Json(_) => format!("JSON in {encoding}"),
            Syntax::Delimited(Dialect { separator, header_line, .. }) => {
                let place = header_line.map_or("no header".to_owned(), |line| format!("the header on line {line}"));
                match sheet {
                    Some(sheet) => format!("xlsx, sheet `{sheet}`, with {place}"),
                    None => format!("{encoding} text, split at {separator}, with {place}"),
                }
            }
        };
        if header.columns.iter().any(|column| column.decimal_comma) {
            text.description += " and decimal commas";
        }
        Ok(text)
    }

    fn grids(&self, most_rows: usize) -> Result<Receiver<Result<CellGrid>>> {
        match &self.syntax {
            Syntax::Delimited(dialect) => {
                let mut rows = DelimitedRows::open(&self.source, dialect)?;
                prefetch(move || rows.next(most_rows))
            }
            Syntax::Json(layout) => {
                let mut rows = JsonRows::open(&self.source, layout)?;
                prefetch(move || rows.next(most_rows))
            }
        }
    }

    /// The first pass over the file. Returns the type inference of each place in the grid.
    fn scan(&mut self, io: &IoContext, caches_keys: bool, header: &mut Header) -> Result<Vec<TypeInference>> {
        let missing = io.input.missing_words();
        let mut inferences = Vec::<TypeInference>::new();
        let mut keys = None;
        let mut short = 0;
        for grid in self.grids(usize::MAX)? {
            let grid = grid?;
            inferences.resize(grid.width, TypeInference::default());
            inferences.iter_mut().enumerate().for_each(|(place, inference)| inference.add(&grid, place, &missing));
            match &mut self.syntax {
                Syntax::Delimited(Dialect { names, fields, .. }) if caches_keys && self.rows == 0 => {
                    let names = &names[fields.clone()];
                    keys = KeyCacheWriter::create(key_places(names, &inferences, io));
                }
                Syntax::Delimited(_) => {}
                Syntax::Json(layout) => layout.names.clone_from(&grid.names),
            }
            keys = keys.and_then(|keys| keys.append(&grid));
            self.rows += grid.lines.len() as u64;
            short += grid.short_rows;
        }
        self.keys = keys.and_then(KeyCacheWriter::finish);
        if short > 0 {
            header.notes.push(format!(
                "{}: {short} rows have fewer fields than the header; their last values count as missing.",
                header.name
            ));
        }
        Ok(inferences)
    }

    /// Gives the header its columns, each with a name, a type, a decimal mark and a unit.
    fn add_columns(&mut self, mut inferences: Vec<TypeInference>, settings: &InputSettings, header: &mut Header) {
        let file = &self.source.name;
        // JSON and worksheets have no separator. Their native numbers have points, whatever those in their strings have.
        let (names, units, separator) = match &self.syntax {
            Syntax::Json(layout) => (&layout.names[..], &[][..], None),
            Syntax::Delimited(Dialect { names, units, fields, separator, is_sheet, .. }) => {
                (&names[fields.clone()], &units[fields.clone()], (!*is_sheet).then_some(*separator))
            }
        };
        inferences.resize(names.len(), TypeInference::default());
        self.places =
            (0..names.len()).filter(|&place| !names[place].is_empty() || !inferences[place].is_empty()).collect();
        let shown: HashSet<bool> = inferences.iter().filter_map(TypeInference::decimal_comma).collect();
        let mut taken = HashSet::from_iter(names.iter().cloned());
        let mut grouped = Vec::new();
        for &place in &self.places {
            let inference = &inferences[place];
            let name = unique_name(names, place, &mut taken, header);
            let ambiguous = inference.has_ambiguous();
            let own = inference.decimal_comma().filter(|&comma| comma || separator.is_some() || !ambiguous.comma);
            let known = settings.decimal.map(|mark| mark == ',').or(own);
            let ask = |setting, question| Ambiguity { column: Some(name.clone()), ..Ambiguity::new(setting, question) };
            let decimal_comma = known.or(infer_decimal_comma(ambiguous, &shown, separator)).unwrap_or_else(|| {
                let inference::Example { line, cell } = &inference.first_ambiguous_comma;
                header.ambiguities.push(ask("input.decimal=.", format!(
                    "{file}:{line}: in column `{name}`, `{cell}` may have a decimal comma or a thousands mark. Set input.decimal to \",\" for the first, or to \".\" for the second."
                )));
                false
            });
            if known.is_none() && ambiguous.point && !ambiguous.comma && shown.is_empty() && separator.is_some() {
                header.assumed_points.push(ask("input.decimal=.", format!(
                    "{file}: the points in column `{name}` may group thousands, since another file has decimal commas. If so, set input.decimal to \",\"; if not, run the files apart."
                )));
            }
            if known.is_none() && ambiguous.other_than(decimal_comma) && !shown.is_empty() {
                grouped.push(name.clone());
            }
            header.units.extend(units.get(place).map(|unit| (name.clone(), unit.clone())));
            let in_cells = inference.units();
            let unit_in_cells = units::common(in_cells.iter().copied()).map(str::to_owned);
            if !in_cells.is_empty() && unit_in_cells.is_none() {
                header.ambiguities.push(ask("", format!(
                    "{file}: column `{name}` holds numbers in several units: {}. Export them in one unit, or set input.columns.{name}.ignore=true.",
                    listed(&in_cells)
                )));
            }
            header.columns.push(Column { unit_in_cells, ..inference.column(&name, decimal_comma) });
        }
        if !grouped.is_empty() {
            let columns = listed(&grouped);
            header
                .notes
                .push(format!("{file}: by the other columns' decimal mark, the one in {columns} groups thousands."));
        }
    }

    /// `projections` has an entry for each of the file's own columns. A skim is served from the cache if it can be.
    pub fn read(
        &self,
        columns: &[Column],
        projections: &[Projection],
        most_rows: usize,
        is_skim: bool,
    ) -> Result<Chunks> {
        let all = self.places.iter().copied().zip(columns.iter().cloned()).zip(projections.iter().copied());
        let wanted = Vec::from_iter(all.filter(|(_, projection)| *projection != Projection::Nothing));
        if is_skim
            && let Some(keys) = &self.keys
            && let Some(chunks) = keys.read(wanted.iter().map(|((place, _), _)| *place), most_rows)?
        {
            return Ok(chunks);
        }
        let chunk = move |grid: CellGrid| {
            let cells = |((place, column), projection): &((usize, Column), Projection)| {
                let numbers =
                    if *projection == Projection::Numbers { grid.numbers(*place, column.decimal_comma) } else { None };
                numbers.map_or_else(|| grid.texts(*place), Ok)
            };
            let names = wanted.iter().map(|((_, column), _)| &column.name);
            let batch = batch_of(names, wanted.iter().map(cells).collect::<Result<_>>()?, grid.lines.len())?;
            let origin = ChunkOrigin::Lines { lines: grid.lines, text: grid.text };
            Ok(Chunk { malformed: grid.malformed, ..Chunk::new(batch, origin) })
        };
        Ok(Box::new(self.grids(most_rows)?.into_iter().map(move |grid| chunk(grid?))))
    }
}

/// Whether the columns suggest long form. All of them are then cached, since the survey of tags reads them all.
fn may_be_long(names: &[String], settings: &InputSettings) -> bool {
    let has_named_tag =
        settings.is_long() && names.iter().any(|name| Some(loose(name)) == settings.tag.as_deref().map(loose));
    has_named_tag || names.iter().any(|name| is_tag(name)) && names.iter().any(|name| is_value(name))
}

/// The columns to cache, judged by their names and first rows. Measurements are left out, since they are most of a wide
/// file. They may be whole numbers too, so only the first few columns without fractions are taken for labels.
fn key_places(names: &[String], first_rows: &[TypeInference], io: &IoContext) -> Vec<usize> {
    const MOST_LABELS: usize = 8;
    let is_long = may_be_long(names, &io.input);
    let mut labels = 0;
    let is_key = |&place: &usize| {
        let is_this = |other: &str| loose(other) == loose(&names[place]);
        let is_label = !first_rows[place].has_fractions() && !io.names.iter().any(|channel| is_this(channel));
        labels += usize::from(is_label);
        let is_named = has_time_word(&words(&names[place]))
            || io.input.named_columns().chain(["t", "ts", "device", "episode"]).any(is_this)
            || units::SUFFIXES.iter().any(|suffix| loose(&names[place]).ends_with(suffix));
        is_long || place == 0 || is_named || is_label && labels <= MOST_LABELS
    };
    (0..first_rows.len()).filter(is_key).collect()
}

/// Gives a name to a column that has none, or that has an earlier column's.
fn unique_name(names: &[String], place: usize, taken: &mut HashSet<String>, header: &mut Header) -> String {
    let name = &names[place];
    if !name.is_empty() && !names[..place].contains(name) {
        return name.clone();
    }
    let (stem, first) = if name.is_empty() { ("column", place + 1) } else { (name.as_str(), 2) };
    let free =
        (first..).map(|number| format!("{stem}_{number}")).find(|free| taken.insert(free.clone())).unwrap_or_default();
    if !name.is_empty() {
        header.duplicates.push(DuplicateName { first: name.clone(), later: free.clone() });
    }
    free
}

/// For a column whose own numbers do not show their decimal mark. `shown` has what the other columns show.
fn infer_decimal_comma(ambiguous: ByMark<bool>, shown: &HashSet<bool>, separator: Option<Separator>) -> Option<bool> {
    match Vec::from_iter(shown)[..] {
        [&comma] if separator.is_some() || comma && !ambiguous.point => Some(comma),
        _ if !ambiguous.comma => Some(false),
        [] if !ambiguous.point && separator == Some(Separator::Byte(b';')) => Some(true),
        _ => None,
    }
}
