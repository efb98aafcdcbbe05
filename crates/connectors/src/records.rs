//! Reads the small tables that go with the logs, anchors and forecasts. They are held in memory, and read by row.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;

use crate::files::listing::{ListedFile, Listing};
use undrift_core::error::{Error, Result};
use undrift_core::text::{listed, unknown_name};
use undrift_formats::context::IoContext;
use undrift_formats::read::chunk::{Chunk, Projection};
use undrift_formats::table::columns::ONLY_DEVICE;
use undrift_formats::table::header::Header;
use undrift_formats::table::normalise::reject;
use undrift_formats::table::rejects::{Parsed, Reject, RejectReason, RowLocation, rejection, rejection_of};
use undrift_formats::values::text::{is_missing, number, plain_integer};

const CHUNK_ROWS: usize = 65_536;

/// Each file's name, and its rows that cannot be used.
pub type RejectsByFile = Vec<(String, Vec<Reject>)>;

pub struct Records {
    pub files: Vec<RecordFile>,
}

pub struct RecordFile {
    header: Header,
    /// `None` for a pipe or a stream.
    path: Option<PathBuf>,
    /// Its index in [`Records::files`].
    place: usize,
    chunks: Vec<RecordChunk>,
}

struct RecordChunk {
    chunk: Chunk,
    /// Every column that holds no lists, as text, by its name in lower case.
    texts: HashMap<String, StringArray>,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    file: &'a RecordFile,
    part: &'a RecordChunk,
    row: usize,
}

/// Turns `7.0` into `7`. `None` unless the text is a whole number followed by `.0`.
pub fn without_point(text: &str) -> Option<&str> {
    text.strip_suffix(".0").filter(|whole| plain_integer(whole).is_some())
}

/// pandas writes whole numbers as floats if their column has missing values, so `7.0` is then read as `7`.
fn as_text(column: &ArrayRef) -> Option<StringArray> {
    if column.data_type().is_nested() {
        return None;
    }
    let texts = cast(column, &DataType::Utf8).ok()?;
    let is_nan = |text: &str| column.data_type().is_floating() && text == "NaN";
    let cells = || texts.as_string::<i32>().iter().map(|cell| cell.filter(|text| !is_nan(text)));
    let was_widened = cells().any(|cell| cell.is_none()) && cells().flatten().all(|text| without_point(text).is_some());
    Some(cells().map(|cell| if was_widened { without_point(cell?) } else { cell }).collect())
}

/// Column names are compared without their case and their padding.
fn plain(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn misspells(name: &str, meant: &str) -> bool {
    meant.len() > 3 && strsim::damerau_levenshtein(&plain(name), meant) == 1
}

fn named_twice(header: &Header, column: &str) -> Error {
    Error::failure(format!("{} has two columns named `{column}`. Rename one of them.", header.name))
}

impl RecordChunk {
    fn new(chunk: Chunk) -> Self {
        let columns = chunk.batch.schema_ref().fields().iter().zip(chunk.batch.columns());
        let texts = columns.filter_map(|(field, column)| Some((plain(field.name()), as_text(column)?))).collect();
        Self { chunk, texts }
    }
}

impl Records {
    pub fn read(inputs: &[String]) -> Result<Self> {
        let open = |(place, file): (usize, ListedFile)| {
            let table = file.open(&IoContext::default())?;
            if let Some(duplicate) = table.header.duplicates.first() {
                return Err(named_twice(&table.header, &duplicate.first));
            }
            if let Some(ambiguity) = table.header.ambiguities.first() {
                let cause = ambiguity.question.split(". ").next().unwrap_or("");
                return Err(Error::failure(format!(
                    "{cause}. Save it as one plain table, with decimal points and no thousands marks."
                )));
            }
            let chunks = table.read(|_| Projection::AsWritten, CHUNK_ROWS)?;
            let chunks = chunks.map(|chunk| chunk.map(RecordChunk::new)).collect::<Result<_>>()?;
            let path = table.file.spooled.is_none().then_some(table.file.path);
            Ok(RecordFile { header: table.header, path, place, chunks })
        };
        Ok(Self { files: Listing::new(inputs, None)?.files.into_iter().enumerate().map(open).collect::<Result<_>>()? })
    }

    /// Wraps a chunk of a stream's decoded messages.
    pub fn of(header: Header, chunk: Chunk) -> Self {
        Self { files: vec![RecordFile { header, path: None, place: 0, chunks: vec![RecordChunk::new(chunk)] }] }
    }

    pub fn rows(&self) -> impl Iterator<Item = Record<'_>> {
        self.files.iter().flat_map(RecordFile::rows)
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().filter_map(|file| file.path.clone()).collect()
    }

    /// Fails if the rows name several devices. It is for logs without a device column, which are of one device.
    pub fn check_one_device(&self) -> Result<()> {
        let mut names: Vec<&str> = Vec::new();
        for record in self.rows() {
            names.extend(record.text("device").filter(|name| !names.contains(name)));
            if names.len() > 1 {
                return Err(Error::failure(format!(
                    "{} names several devices ({}), but the logs have no device column. Name that column with --device, or keep one device's rows.",
                    record.file.name(),
                    listed(&names)
                )));
            }
        }
        Ok(())
    }

    /// Lists the `rejected` rows together with the malformed lines, by file and in order of position.
    pub fn rejects(&self, rejected: Vec<(Record<'_>, RejectReason)>) -> RejectsByFile {
        let mut by_file: BTreeMap<usize, Vec<Reject>> = BTreeMap::new();
        for file in &self.files {
            for line in file.chunks.iter().flat_map(|part| &part.chunk.malformed) {
                by_file.entry(file.place).or_default().push(line.clone());
            }
        }
        for (Record { file, part, row }, reason) in rejected {
            by_file.entry(file.place).or_default().push(reject(&part.chunk.batch, &part.chunk.origin, row, reason));
        }
        by_file.values_mut().for_each(|rejects| rejects.sort_by_key(|reject| reject.position));
        by_file.into_iter().map(|(place, rejects)| (self.files[place].name().to_owned(), rejects)).collect()
    }
}

impl RecordFile {
    pub fn name(&self) -> &str {
        &self.header.name
    }

    pub fn has(&self, column: &str) -> bool {
        self.header.columns.iter().any(|own| plain(&own.name) == column)
    }

    /// Fails if a column misspells a `known` name. Unknown columns are ignored, so the mistake would go unnoticed.
    pub fn check_spelling(&self, known: &[&str]) -> Result<()> {
        let mut seen = std::collections::HashSet::new();
        for name in self.header.columns.iter().map(|column| &column.name) {
            let is_meant = |other: &&&str| !self.has(other) && misspells(name, other);
            if let Some(meant) = known.iter().find(is_meant)
                && !known.contains(&plain(name).as_str())
            {
                return Err(Error::failure(format!(
                    "{}: column `{name}` looks like `{meant}`, misspelt. Rename it, to that or to something else.",
                    self.name()
                )));
            }
            if known.contains(&plain(name).as_str()) && !seen.insert(plain(name)) {
                return Err(named_twice(&self.header, &plain(name)));
            }
        }
        Ok(())
    }

    pub fn require(&self, column: &str, remedy: &str) -> Result<()> {
        if self.has(column) {
            return Ok(());
        }
        let names: Vec<&str> = self.header.columns.iter().map(|column| column.name.as_str()).collect();
        Err(Error::failure(format!("{}: {} {remedy}", self.name(), unknown_name("column", column, &names))))
    }

    pub fn rows(&self) -> impl Iterator<Item = Record<'_>> {
        self.chunks
            .iter()
            .flat_map(move |part| (0..part.chunk.batch.num_rows()).map(move |row| Record { file: self, part, row }))
    }
}

impl<'a> Record<'a> {
    pub fn place(self) -> RowLocation {
        let Reject { partition, position, .. } = self.part.chunk.origin.reject(self.row, rejection(""), Vec::new);
        RowLocation { source: self.file.name().to_owned(), partition, position }
    }

    /// Fails if a message's field did not fit its column.
    pub fn check(self) -> Parsed<()> {
        self.part.chunk.reject_reasons.get(&self.row).cloned().map_or(Ok(()), Err)
    }

    pub fn decimal_comma(self, column: &str) -> bool {
        self.file.header.find([column]).is_some_and(|column| column.decimal_comma)
    }

    /// `None` if the cell is empty or the column absent.
    pub fn text(self, column: &str) -> Option<&'a str> {
        let texts = self.part.texts.get(column).filter(|texts| texts.is_valid(self.row))?;
        Some(texts.value(self.row)).filter(|text| !text.trim().is_empty())
    }

    /// As [`Record::text`], but words such as `NA` are empty too.
    pub fn value(self, column: &str) -> Option<&'a str> {
        self.text(column).map(str::trim).filter(|text| !is_missing(text))
    }

    pub fn device(self, has_devices: bool) -> Option<&'a str> {
        if has_devices { self.text("device") } else { Some(ONLY_DEVICE) }
    }

    pub fn number(self, column: &str) -> Parsed<Option<f64>> {
        match self.numbers(column)?.as_deref() {
            None => Ok(None),
            Some(&[number]) => Ok(Some(number)),
            Some(_) => Err(rejection(format!("`{column}` is a list, and not one number"))),
        }
    }

    /// Reads a list, a list of lists, text such as `[1, 2]`, or one number. A null in a list becomes NaN.
    pub fn numbers(self, column: &str) -> Parsed<Option<Vec<f64>>> {
        if let Some(items) = self.items(column) {
            let values = undrift_formats::table::cells::floats(&items)
                .map_err(|_| rejection(format!("`{column}` is not a list of numbers")))?;
            return Ok(Some(values.to_vec()));
        }
        let Some(text) = self.value(column) else { return Ok(None) };
        let values = match text.starts_with('[') {
            true => {
                let words = text.split(|mark: char| "[],".contains(mark) || mark.is_whitespace());
                words.filter(|word| !word.is_empty()).map(|word| number(word, false)).collect()
            }
            false => number(text, self.decimal_comma(column)).map(|value| vec![value]),
        };
        values.map(Some).ok_or_else(|| rejection_of(format!("`{column}` is not a number"), text))
    }

    /// Reads a list, or text such as `["a", "b"]`.
    pub fn names(self, column: &str) -> Option<Vec<String>> {
        if let Some(items) = self.items(column) {
            return Some(as_text(&items)?.iter().map(|name| name.unwrap_or("").to_owned()).collect());
        }
        let names = self.text(column)?.trim_matches(['[', ']']).split(',');
        Some(names.map(|name| name.trim().trim_matches(['"', '\'']).to_owned()).collect())
    }

    /// The innermost items of a cell that is a list.
    fn items(self, column: &str) -> Option<ArrayRef> {
        let batch = &self.part.chunk.batch;
        let place = batch.schema_ref().fields().iter().position(|field| plain(field.name()) == column);
        let lists = place.map(|place| batch.column(place)).filter(|lists| lists.is_valid(self.row))?;
        let mut items = list_at(lists, self.row)?;
        while let Some(rows) = (0..items.len()).map(|row| list_at(&items, row)).collect::<Option<Vec<_>>>() {
            items = arrow_select::concat::concat(&rows.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()?;
        }
        Some(items)
    }
}

fn list_at(lists: &ArrayRef, row: usize) -> Option<ArrayRef> {
    match lists.data_type() {
        DataType::List(_) => Some(lists.as_list::<i32>().value(row)),
        DataType::LargeList(_) => Some(lists.as_list::<i64>().value(row)),
        DataType::FixedSizeList(..) => Some(lists.as_fixed_size_list().value(row)),
        _ => None,
    }
}

/// Files for the readers' tests.
#[cfg(test)]
pub mod fixtures {
    use arrow_array::{ArrayRef, RecordBatch};
    use tempfile::NamedTempFile;

    use super::RejectsByFile;

    pub fn csv(text: &str) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        file
    }

    pub fn parquet(columns: Vec<(&str, ArrayRef)>) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut writer = parquet::arrow::ArrowWriter::try_new(file.reopen().unwrap(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.close().unwrap();
        file
    }

    pub fn inputs(file: &NamedTempFile) -> [String; 1] {
        [file.path().display().to_string()]
    }

    /// The rejects are at these positions, and their reasons hold these words.
    #[track_caller]
    pub fn assert_rejected(rejects: &RejectsByFile, expected: &[(u64, &str)]) {
        let found: Vec<(u64, String)> =
            rejects.iter().flat_map(|file| &file.1).map(|reject| (reject.position, reject.reason.describe())).collect();
        let agree = found.iter().zip(expected).all(|(found, meant)| found.0 == meant.0 && found.1.contains(meant.1));
        assert!(agree && found.len() == expected.len(), "{found:#?}");
    }
}
