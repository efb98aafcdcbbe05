//! Text files, delimited or JSON. Each is [decoded](decode), split into a [grid] of cells, and typed
//! by a [census] of all of them.

mod ahead;
mod decode;
mod delimited;
mod dialect;
mod grid;
mod inference;
mod json;
mod last_line;
mod shape;
mod split;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};

use super::unpack::FileContents;
use super::{Chunk, ChunkOrigin, Chunks, Projection};
use crate::context::IoContext;
use crate::header::{Ambiguity, Column, Header};
use crate::settings::input::InputSettings;
use crate::{units, zone};
use ahead::Prefetcher;
use dialect::{Dialect, SAMPLE_BYTES};
use grid::CellGrid;
use inference::TypeInference;
use split::Separator;
use undrift_core::error::Result;
use undrift_core::text::listed;

pub struct TextFile {
    contents: FileContents,
    name: String,
    syntax: Syntax,
    /// For each of the header's columns, its place in the grid.
    places: Vec<usize>,
    pub description: String,
}

enum Syntax {
    Delimited(Dialect),
    Json((json::JsonForm, usize), json::Mapping, Vec<String>),
}

enum TextRows {
    Delimited(delimited::DelimitedRows),
    Json(json::JsonRows),
}

impl TextRows {
    fn next(&mut self, most_rows: usize) -> Result<Option<CellGrid>> {
        match self {
            Self::Delimited(rows) => rows.next(most_rows),
            Self::Json(rows) => rows.next(most_rows),
        }
    }
}

impl TextFile {
    /// With the header, and the number of rows. `sheet` names the one that the text is a copy of.
    pub fn open(
        contents: FileContents,
        name: &str,
        sheet: Option<&str>,
        connector: &IoContext,
    ) -> Result<(Self, Header, u64)> {
        let (settings, mut header) = (&connector.input, Header::new(name, Vec::new()));
        let label = if sheet.is_some() { Some("utf-8") } else { settings.encoding.as_deref() };
        let (contents, encoding) = decode::to_utf8(contents, name, label)?;
        let sample = contents.head(SAMPLE_BYTES)?;
        let (syntax, description) = match json::detect(if sheet.is_some() { &[] } else { &sample }, name)? {
            Some(form) => {
                if form.0 == json::JsonForm::List && sample[..form.1].contains(&b'{') {
                    header.notes.push(format!("{name}: only its list is read, and not the fields round it."));
                }
                let kind = if form.0 == json::JsonForm::Lines { "JSON Lines" } else { "JSON" };
                (
                    Syntax::Json(
                        form,
                        json::Mapping::new(&sample[form.1..], name, connector, &mut header.doubts),
                        Vec::new(),
                    ),
                    format!("{kind} in {}", encoding.name()),
                )
            }
            None => {
                let mut dialect;
                (dialect, header.doubts) = Dialect::detect(&sample, name, sheet.is_some(), settings)?;
                let preamble = dialect.preamble.iter().map(|line| String::from_utf8_lossy(line));
                header.line_about_zone =
                    preamble.filter(|line| zone::is_stated_in(line)).min().map(|line| line.chars().take(60).collect());
                dialect.is_cut = last_line::is_cut(&contents, dialect.start.0, dialect.separator)?;
                let kind = sheet.map_or_else(
                    || format!("{} text, split at {}", encoding.name(), dialect.separator),
                    |sheet| format!("xlsx, sheet `{sheet}`"),
                );
                let place = dialect
                    .header_line
                    .map_or_else(|| "no header".to_owned(), |line| format!("the header on line {line}"));
                if dialect.header_line.is_none() && settings.names.is_empty() {
                    header.notes.push(format!(
                        "{name} has no header, so its columns are column_1, column_2 and so on; input.names names them."
                    ));
                }
                (Syntax::Delimited(dialect), format!("{kind}, with {place}"))
            }
        };
        let mut text = Self { contents, name: name.to_owned(), syntax, places: Vec::new(), description };
        let rows = text.describe(&mut header, settings)?;
        Ok((text, header, rows))
    }

    fn rows(&self, wanted: Option<usize>) -> Result<TextRows> {
        Ok(match &self.syntax {
            Syntax::Delimited(dialect) => TextRows::Delimited(delimited::DelimitedRows::open(
                &self.contents,
                &self.name,
                dialect,
                wanted.unwrap_or(dialect.fields.len()),
            )?),
            Syntax::Json(form, naming, names) => {
                TextRows::Json(json::JsonRows::open(&self.contents, &self.name, *form, naming, names)?)
            }
        })
    }

    fn describe(&mut self, header: &mut Header, settings: &InputSettings) -> Result<u64> {
        let (mut rows, own) = (Prefetcher::new(self.rows(None)?, usize::MAX)?, settings.missing_words());
        let (mut censuses, mut count, mut short) = (Vec::<TypeInference>::new(), 0, 0);
        while let Some(grid) = rows.next().transpose()? {
            censuses.resize(grid.width, TypeInference::default());
            censuses.iter_mut().enumerate().for_each(|(place, census)| census.add(&grid, place, &own));
            (count, short) = (count + grid.lines.len() as u64, short + grid.short_rows);
        }
        if short > 0 {
            header.notes.push(format!(
                "{}: {short} rows have fewer fields than the header; their last values count as missing.",
                self.name
            ));
        }
        let (names, units, separator) = match (&mut self.syntax, rows.rows) {
            (Syntax::Json(.., names), Some(TextRows::Json(rows))) => {
                *names = rows.names;
                (&names[..], &[][..], None)
            }
            (Syntax::Delimited(Dialect { names, units, fields, separator, is_sheet, .. }), _) => {
                (&names[fields.clone()], &units[fields.clone()], (!*is_sheet).then_some(*separator))
            }
            _ => return Ok(0),
        };
        censuses.resize(names.len(), TypeInference::default());
        self.places =
            (0..names.len()).filter(|&place| !names[place].is_empty() || !censuses[place].is_empty()).collect();
        let shown: HashSet<bool> = censuses.iter().filter_map(TypeInference::decimal_comma).collect();
        let (mut taken, mut grouped) = (HashSet::from_iter(names.iter().cloned()), Vec::new());
        for &place in &self.places {
            let (census, name) = (&censuses[place], own_name(names, place, &mut taken, header));
            // A sheet's or JSON's own numbers have points, whatever those in its text have.
            let own = census.decimal_comma().filter(|&comma| comma || separator.is_some() || !census.has_either()[1]);
            let marks = (settings.decimal.map(|mark| mark == ',').or(own), census.has_either());
            let doubt = |question: String| Ambiguity {
                column: Some(name.clone()),
                ..Ambiguity::new("input.decimal=.", question)
            };
            let decimal_comma = decimal_comma(marks, &shown, separator).unwrap_or_else(|| {
                let (line, cell) = census.doubtful.clone().unwrap_or_default();
                header.doubts.push(doubt(format!(
                    "{}:{line}: in column `{name}`, `{cell}` may have a decimal comma or a thousands mark. Set input.decimal to \",\" for the first, or to \".\" for the second.",
                    self.name
                )));
                false
            });
            if marks == (None, [true, false]) && shown.is_empty() && separator.is_some() {
                header.assumed_points.push(doubt(format!(
                    "{}: the points in column `{name}` may group thousands, since another file has decimal commas. If so, set input.decimal to \",\"; if not, run the files apart.",
                    self.name
                )));
            }
            grouped.extend(
                (marks.0.is_none() && marks.1[usize::from(!decimal_comma)] && !shown.is_empty()).then(|| name.clone()),
            );
            let (data_type, mostly) = census.types(decimal_comma);
            header.units.extend(units.get(place).map(|unit| (name.clone(), unit.clone())));
            let in_cells = census.units();
            let unit_in_cells = units::common(in_cells.iter().copied()).map(str::to_owned);
            if !in_cells.is_empty() && unit_in_cells.is_none() {
                let question = format!(
                    "{}: column `{name}` holds numbers in several units: {}. Export them in one unit, or set input.columns.{name}.ignore=true.",
                    self.name,
                    listed(&in_cells)
                );
                header.doubts.push(Ambiguity { column: Some(name.clone()), ..Ambiguity::new("", question) });
            }
            let has_trailing_zeros = census.has_trailing_zeros;
            header.columns.push(Column {
                name,
                data_type,
                mostly,
                decimal_comma,
                unit_in_cells,
                has_trailing_zeros,
                utc_offset: None,
            });
        }
        if !grouped.is_empty() {
            header.notes.push(format!(
                "{}: by the other columns' decimal mark, the one in {} groups thousands.",
                self.name,
                listed(&grouped)
            ));
        }
        if header.columns.iter().any(|column| column.decimal_comma) {
            self.description += " and decimal commas";
        }
        Ok(count)
    }

    /// There is a wish for each of the text's own columns.
    pub fn read(&self, columns: &[Column], wishes: &[Projection], most_rows: usize) -> Result<Chunks> {
        let all = self.places.iter().zip(columns).zip(wishes).filter(|(_, wish)| **wish != Projection::Nothing);
        let wanted = Vec::from_iter(all.map(|((&place, column), &wish)| (place, column.clone(), wish)));
        let last = wanted.last().map(|(place, ..)| place + 1).filter(|_| wishes.contains(&Projection::Skim));
        let grids = Prefetcher::new(self.rows(last)?, most_rows)?;
        let chunk = move |grid: CellGrid| {
            let column = |(place, column, wish): &(usize, Column, Projection)| {
                let numbers =
                    if *wish == Projection::Numbers { grid.numbers(*place, column.decimal_comma) } else { None };
                let cells = numbers.map_or_else(|| grid.texts(*place), Ok)?;
                Ok((Field::new(&column.name, cells.data_type().clone(), true), cells))
            };
            let (fields, cells): (Vec<Field>, _) = wanted.iter().map(column).collect::<Result<_>>()?;
            let options = RecordBatchOptions::new().with_row_count(Some(grid.lines.len()));
            let batch = RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), cells, &options)?;
            Ok(Chunk {
                batch,
                origin: ChunkOrigin::Lines { lines: grid.lines, text: grid.text },
                flaws: Default::default(),
                malformed: grid.malformed,
            })
        };
        Ok(Box::new(grids.map(move |grid| chunk(grid?))))
    }
}

/// Gives a name to a column that has none, or has an earlier one's.
fn own_name(names: &[String], place: usize, taken: &mut HashSet<String>, header: &mut Header) -> String {
    let name = &names[place];
    if !name.is_empty() && !names[..place].contains(name) {
        return name.clone();
    }
    let (stem, first) = if name.is_empty() { ("column", place + 1) } else { (name.as_str(), 2) };
    let free =
        (first..).map(|number| format!("{stem}_{number}")).find(|free| taken.insert(free.clone())).unwrap_or_default();
    header.twins.extend((!name.is_empty()).then(|| (name.clone(), free.clone())));
    free
}

/// `own` is what is set or what the column shows, and `shown` what the others do. Without a
/// `separator`, the format's own numbers have points. `None` where nothing tells.
fn decimal_comma(
    (own, either): (Option<bool>, [bool; 2]),
    shown: &HashSet<bool>,
    separator: Option<Separator>,
) -> Option<bool> {
    let agreed =
        shown.iter().next().copied().filter(|&comma| shown.len() == 1 && (separator.is_some() || comma && !either[0]));
    own.or(agreed).or(match either {
        [_, false] => Some(false),
        [false, true] if separator == Some(Separator::Byte(b';')) && shown.is_empty() => Some(true),
        _ => None,
    })
}
