//! Works out how a CSV file is written, from its first lines.

use std::fs::File;
use std::io::Read;

use ::csv::{ByteRecord, ReaderBuilder};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{Error, Result};
use crate::io::listing::InputFile;
use crate::io::settings::InputSettings;
use crate::io::text_values::number;

const SAMPLE_BYTES: u64 = 2 << 20;
const SAMPLE_RECORDS: usize = 2000;
/// In order of preference: a comma also turns up inside numbers.
const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];

#[derive(Clone)]
pub struct Dialect {
    pub separator: u8,
    pub decimal_comma: bool,
    pub names: Vec<String>,
    /// The records up to and including the header.
    pub preamble: usize,
    encoding: Option<&'static Encoding>,
}

pub fn records<R: Read>(text: R, separator: u8) -> ::csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// The number of fields, less the empty ones at the end.
pub fn filled(record: &ByteRecord) -> usize {
    (0..record.len()).rfind(|&field| !record[field].trim_ascii().is_empty()).map_or(0, |last| last + 1)
}

impl Dialect {
    /// The file's bytes as UTF-8, without a byte-order mark.
    pub fn text(&self, file: &InputFile) -> Result<impl Read + Send + use<>> {
        let opened = File::open(&file.path).map_err(|cause| Error::reading(&file.path, cause))?;
        Ok(DecodeReaderBytesBuilder::new()
            .encoding(self.encoding)
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(opened))
    }

    pub fn detect(file: &InputFile, settings: &InputSettings) -> Result<Self> {
        let unknown = |label: &String| {
            Error::usage(format!(
                "input.encoding `{label}` is not known. Give a name such as windows-1252 or utf-16le."
            ))
        };
        let encoding = settings
            .encoding
            .as_ref()
            .map(|label| Encoding::for_label(label.as_bytes()).ok_or_else(|| unknown(label)))
            .transpose()?;
        let mut dialect = Self { separator: b',', decimal_comma: false, names: Vec::new(), preamble: 0, encoding };
        let mut sample = Vec::new();
        dialect
            .text(file)?
            .take(SAMPLE_BYTES)
            .read_to_end(&mut sample)
            .map_err(|cause| Error::reading(&file.path, cause))?;
        let split = |separator: u8| -> Vec<ByteRecord> {
            records(sample.as_slice(), separator)
                .into_byte_records()
                .map_while(|record| record.ok())
                .take(SAMPLE_RECORDS)
                .collect()
        };
        let separators = settings.separator.map_or(SEPARATORS.to_vec(), |separator| vec![separator as u8]);
        let tables =
            separators.into_iter().rev().filter_map(|separator| Some((separator, Shape::of(split(separator))?)));
        let Some((separator, shape)) = tables.max_by_key(|(_, shape)| shape.regular) else {
            return Err(Error::failure(format!(
                "{} holds no table with a header line. undrift reads Parquet, Arrow IPC and CSV; for an unusual separator, set input.separator.",
                file.name
            )));
        };
        let header = &shape.records[shape.header];
        super::check_width(file, shape.width)?;
        for (index, name) in header.iter().take(shape.width).enumerate() {
            let name = str::from_utf8(name).ok().filter(|name| !name.contains('\0')).ok_or_else(|| {
                Error::failure(format!(
                    "{}: the header is not UTF-8 text. Set input.encoding, to windows-1252 or utf-16le for example.",
                    file.name
                ))
            })?;
            let name = name.trim().trim_matches('"');
            dialect.names.push(if name.is_empty() { format!("column_{}", index + 1) } else { name.to_owned() });
        }
        (dialect.separator, dialect.preamble) = (separator, shape.header + 1);
        dialect.decimal_comma = match settings.decimal {
            Some(mark) => mark == ',',
            None => has_decimal_commas(&shape.records[dialect.preamble..], separator, file)?,
        };
        Ok(dialect)
    }
}

/// What one separator makes of the sample.
struct Shape {
    records: Vec<ByteRecord>,
    header: usize,
    width: usize,
    /// How many records are as wide as the header.
    regular: usize,
}

impl Shape {
    /// The header is the first record that is mostly filled and about as wide as is usual. Titles
    /// and comments above it are not, even when a spreadsheet has padded them.
    fn of(records: Vec<ByteRecord>) -> Option<Self> {
        let mut widths: Vec<usize> = records.iter().map(filled).filter(|&width| width > 0).collect();
        widths.sort_unstable();
        let usual = *widths.get(widths.len() / 2).filter(|&&usual| usual > 1)?;
        let named = |record: &ByteRecord| record.iter().filter(|field| !field.trim_ascii().is_empty()).count();
        let header = records.iter().position(|record| filled(record) >= usual && 2 * named(record) > filled(record))?;
        let width = filled(&records[header]);
        let regular =
            records[header..].iter().filter(|record| record.len() >= width && filled(record) <= width).count();
        Some(Self { records, header, width, regular })
    }
}

fn has_decimal_commas(rows: &[ByteRecord], separator: u8, file: &InputFile) -> Result<bool> {
    let cells = || rows.iter().flatten().filter_map(|cell| str::from_utf8(cell).ok()).map(str::trim);
    let with = |mark: char| cells().filter(move |cell| cell.contains(mark) && number(cell, mark == ',').is_some());
    let groups_thousands = |cell: &str, mark: char| {
        cell.trim_start_matches('-')
            .split_once(mark)
            .is_some_and(|(whole, rest)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0'))
    };
    let decimals = |mark: char| with(mark).filter(|cell| !groups_thousands(cell, mark)).count();
    match (decimals(','), decimals('.'), with(',').next()) {
        (0, 0, Some(_)) if separator == b';' => Ok(true),
        (0, 0, Some(cell)) => Err(Error::failure(format!(
            "{}: `{cell}` may have a decimal comma or a thousands mark. Set input.decimal to \",\" for the first; for the second, save the file without thousands marks.",
            file.name
        ))),
        (commas, points, _) => Ok(commas > points),
    }
}
