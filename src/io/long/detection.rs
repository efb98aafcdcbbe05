//! Whether a table is in long form, and which of its columns make it so.

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::error::Result;
use crate::io::columns::missing_column;
use crate::io::header::{Column, Doubt, Header};
use crate::io::read::{Table, Wish};
use crate::io::settings::InputSettings;
use crate::io::text_values::words;
use crate::io::time::choice::speaks_of_time;
use crate::text::listed;

const TAGS: &str =
    "tag tagname field varname variable series metric signal channel parameter point pointname sensor messstelle name";
const VALUES: &str = "value varvalue tagvalue val reading wert messwert";
const QUALITIES: &str = "quality validity statuscode qualität";
const FIRST_ROWS: usize = 256;

/// The tag's column and the value's, if both have usual names.
pub fn usual(header: &Header) -> Option<[&Column; 2]> {
    let is_text = |column: &&Column| !column.mostly.is_numeric() && !column.mostly.is_null();
    let tag = TAGS.split(' ').find_map(|name| header.find([name]).filter(is_text))?;
    Some([tag, header.find(VALUES.split(' '))?])
}

/// Afterwards `tag` is set, if only to nothing. A table that has a column for one of `values` is wide.
pub fn settle(
    header: &Header,
    settings: &mut InputSettings,
    values: &[String],
    notes: &mut Vec<String>,
) -> Option<Doubt> {
    let (is_wide, usual) = (values.iter().any(|name| header.column(name).is_some()), usual(header));
    let is_keyed =
        |tag: &Column| [&settings.device, &settings.episode].iter().any(|key| key.as_ref() == Some(&tag.name));
    let (asked, found) = (settings.tag.replace(String::new()), usual.filter(|[tag, _]| !is_wide && !is_keyed(tag)));
    let tag = match (asked.as_deref(), found) {
        (Some(tag), _) if header.column(tag).is_some() => tag,
        (Some(""), _) | (None, None) => return None,
        (_, Some([tag, _])) => &tag.name,
        (Some(_), None) if is_wide => return None,
        (Some(tag), None) => {
            return Some(Doubt::new(
                "input.tag=",
                missing_column(header, tag, "Name the tags' column with input.tag, or set it to '' for a wide table."),
            ));
        }
    };
    let is_own = asked.as_deref() == Some(tag);
    let named =
        |name: &Option<String>| name.clone().filter(|name| is_own || name.is_empty() || header.column(name).is_some());
    let value = named(&settings.value)
        .or_else(|| Some(header.find(VALUES.split(' '))?.name.clone()))
        .unwrap_or_else(|| "value".to_owned());
    let quality =
        named(&settings.quality).or_else(|| Some(header.find(QUALITIES.split(' '))?.name.clone())).unwrap_or_default();
    for (name, key) in [(&value, "value"), (&quality, "quality")] {
        if header.column(name).is_none() && (key == "value" || !name.is_empty()) {
            return Some(Doubt::new(
                format!("input.{key}="),
                missing_column(header, name, &format!("Name that column with input.{key}.")),
            ));
        }
    }
    let is_measured = |column: &&Column| {
        column.mostly.is_floating()
            && ![&value, &quality].contains(&&column.name)
            && !speaks_of_time(&words(&column.name))
    };
    let measured = Vec::from_iter(
        header
            .columns
            .iter()
            .filter(is_measured)
            .map(|column| &column.name)
            .filter(|name| !settings.named_columns().any(|known| known == *name)),
    );
    if !is_own && !measured.is_empty() {
        let question = format!(
            "{}: `{tag}` and `{value}` look like long form, but {} look like channels. Set input.tag to {tag} for the first, or to '' for the second.",
            header.name,
            listed(&measured)
        );
        return Some(Doubt::new(format!("input.tag={tag}"), question));
    }
    notes.extend((!is_own).then(|| format!("The input is in long form, with the tags in `{tag}` and the values in `{value}`; input.tag='' reads it as it is.")));
    (settings.tag, settings.value, settings.quality) = (Some(tag.to_owned()), Some(value), Some(quality));
    None
}

/// Whatever its name, a column that mostly says `Good` is the quality.
pub fn find_quality(tables: &[Table], settings: &mut InputSettings, notes: &mut Vec<String>) -> Result<()> {
    let Some(table) = tables.first().filter(|_| settings.quality.as_deref() == Some("")) else { return Ok(()) };
    let Some(chunk) = table.read(|_| Wish::AsWritten, FIRST_ROWS)?.next().transpose()? else { return Ok(()) };
    let is_good = |cell: &&str| cell.trim().eq_ignore_ascii_case("good");
    for (field, column) in chunk.batch.schema_ref().fields().iter().zip(chunk.batch.columns()) {
        let is_taken = settings.named_columns().any(|name| name == field.name());
        let Ok(texts) = cast(column, &DataType::Utf8) else { continue };
        if !is_taken && 2 * texts.as_string::<i32>().iter().flatten().filter(is_good).count() > texts.len() {
            notes.push(format!("`{}` is read as the quality; input.quality='' ignores it.", field.name()));
            settings.quality = Some(field.name().clone());
            break;
        }
    }
    Ok(())
}
