//! Copies one sheet of a workbook to CSV. Its header and types are then detected as those of any text file are, and a
//! rejected row has a line to show.

use std::fs::File;
use std::io::{BufReader, Write};

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx};
use chrono::{NaiveDate, NaiveTime, TimeDelta};

use super::limits::check_width;
use super::local::no_room;
use super::text::TextFile;
use super::unpack::{FileContents, UnpackLimit, damaged};
use crate::context::IoContext;
use crate::table::header::{Ambiguity, Header};
use undrift_core::error::{Error, Result};
use undrift_core::text::{listed, unknown_name};

/// A sheet with fewer numbers is taken for notes, if another sheet has more.
const FEWEST_NUMBERS: usize = 20;
const MOST_ROWS: u32 = 1 << 20;

type Workbook = Xlsx<BufReader<File>>;

/// Opens the sheet that holds data, and fills in the file's `header`.
pub fn open(contents: &FileContents, limit: UnpackLimit, io: &IoContext, header: &mut Header) -> Result<TextFile> {
    let name = &header.name.clone();
    let settings = &io.input;
    check_archive(contents, name, limit)?;
    let mut book = Workbook::new(BufReader::new(contents.open()?)).map_err(|cause| damaged(name, cause))?;
    let sheets = book.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
    let shown = sheets.filter(|sheet| sheet.visible == SheetVisible::Visible || settings.sheet.is_some());
    let mut names = Vec::from_iter(shown.map(|sheet| sheet.name.clone()));
    match &settings.sheet {
        Some(asked) if names.contains(asked) => names = vec![asked.clone()],
        Some(asked) => {
            return Err(Error::failure(format!("{name}: {} Check input.sheet.", unknown_name("sheet", asked, &names))));
        }
        None if names.len() > 1 => {
            let counts = Vec::from_iter(names.iter().map(|sheet| numbers_in(&mut book, sheet)));
            let mut is_fullest = counts.iter().map(|count| Some(count) == counts.iter().max());
            names.retain(|_| is_fullest.next() == Some(true));
        }
        None => {}
    }
    let Some((sheet, others)) = names.split_first() else { return Err(damaged(name, "it shows no sheet")) };
    let decimal = settings.decimal.unwrap_or('.');
    let contents = FileContents::written(|text| copy(&mut book, name, sheet, decimal, limit, text))?;
    let text = TextFile::open(contents, Some(sheet), false, io, header)?;
    if !others.is_empty() {
        let question =
            format!("{name} has data in the sheets {sheet} and {}. Name one with input.sheet.", listed(others));
        header.ambiguities.push(Ambiguity::new(format!("input.sheet={sheet}"), question));
    }
    Ok(text)
}

/// The sizes that an archive states may be false, so it is unpacked once and the bytes are counted.
fn check_archive(contents: &FileContents, name: &str, limit: UnpackLimit) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(contents.open()?)).map_err(|cause| damaged(name, cause))?;
    if archive.index_for_name("xl/workbook.xml").is_none() {
        return Err(Error::failure(format!(
            "{name} is a zip archive, and no xlsx workbook. Unpack it; or if it is a spreadsheet, save it as xlsx or CSV."
        )));
    }
    let mut bytes = 0;
    for index in 0..archive.len() {
        bytes +=
            limit.copy(name, archive.by_index(index).map_err(|cause| damaged(name, cause))?, &mut std::io::sink())?;
        limit.check(name, bytes)?;
    }
    Ok(())
}

/// Counts the numbers in a sheet, up to `FEWEST_NUMBERS`.
fn numbers_in(book: &mut Workbook, sheet: &str) -> usize {
    let Ok(mut cells) = book.worksheet_cells_reader(sheet) else { return 0 };
    let is_number = |value: &DataRef<'_>| match value {
        DataRef::Int(_) | DataRef::Float(_) | DataRef::DateTime(_) => true,
        other => csv_field(other, '.').trim_matches('"').parse::<f64>().is_ok(),
    };
    let cells = std::iter::from_fn(|| cells.next_cell().ok().flatten());
    cells.filter(|cell| is_number(cell.get_value())).take(FEWEST_NUMBERS).count()
}

fn copy(
    book: &mut Workbook,
    name: &str,
    sheet: &str,
    decimal: char,
    limit: UnpackLimit,
    text: &mut dyn Write,
) -> Result<()> {
    let mut cells = book.worksheet_cells_reader(sheet).map_err(|cause| damaged(name, cause))?;
    let mut last = (0, 0);
    let mut bytes = 0;
    while let Some(cell) = cells.next_cell().map_err(|cause| damaged(name, cause))? {
        let (row, column) = cell.get_position();
        let value = csv_field(cell.get_value(), decimal);
        if value.is_empty() {
            continue;
        }
        if (row, column) < last || (row, column) == last && bytes > 0 || row >= MOST_ROWS {
            return Err(damaged(name, format_args!("the cells of {} are out of order", listed(&[sheet]))));
        }
        check_width(name, column as usize + 1)?;
        let skipped = if row == last.0 { column - last.1 } else { column };
        let piece = "\n".repeat((row - last.0) as usize) + &",".repeat(skipped as usize) + &value;
        last = (row, column);
        bytes += piece.len() as u64;
        limit.check(name, bytes)?;
        text.write_all(piece.as_bytes()).map_err(no_room)?;
    }
    text.write_all(b"\n").map_err(no_room)
}

fn csv_field(value: &DataRef<'_>, decimal: char) -> String {
    let quoted =
        |text: &str| if text.is_empty() { String::new() } else { format!("\"{}\"", text.replace('"', "\"\"")) };
    match value {
        DataRef::Empty => String::new(),
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) if decimal == ',' => quoted(&number.to_string().replace('.', ",")),
        DataRef::Float(number) => number.to_string(),
        DataRef::Bool(flag) => flag.to_string(),
        DataRef::Error(error) => error.to_string(),
        DataRef::SharedString(text) => quoted(text),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => quoted(text),
        DataRef::DateTime(time) => time_text(time),
    }
}

fn time_text(time: &ExcelDateTime) -> String {
    const DAY: i64 = 86_400_000;
    let ms = (time.as_f64() * DAY as f64).round() as i64;
    if time.is_duration() || ms < DAY {
        let clock = format!("{:02}:{:02}:{:02}.{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000);
        return clock.trim_end_matches(".000").to_owned();
    }
    // The workbook's own calendar gives the day, and rounding may carry into the next.
    let (year, month, day, hour, ..) = time.to_ymd_hms_milli();
    let since_midnight = TimeDelta::milliseconds(if hour >= 23 && ms % DAY == 0 { DAY } else { ms % DAY });
    let date = NaiveDate::from_ymd_opt(year.into(), month.into(), day.into());
    date.map_or_else(|| "#VALUE!".to_owned(), |date| (date.and_time(NaiveTime::MIN) + since_midnight).to_string())
}
