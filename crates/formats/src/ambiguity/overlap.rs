//! Detects files that cover the same times. They are of several devices or trips, and must not be merged by time.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;

use crate::read::InputTable;
use crate::settings::input::InputSettings;
use crate::table::columns::Columns;
use crate::table::header::Ambiguity;
use crate::table::normalise::keys;
use undrift_core::error::Result;

const FIRST_ROWS: usize = 256;

/// The stamps that a file's first rows cover, for the first device in it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FileSpan<'a> {
    from: i64,
    until: i64,
    file: &'a str,
}

/// Judges by each file's first rows, so exports that only overlap at their ends raise no question.
pub fn detect(tables: &[InputTable], columns: &Columns, settings: &InputSettings) -> Result<Option<Ambiguity>> {
    let roles = &columns.roles;
    let is_counted = columns.clock.is_numeric();
    let is_open = |role: &Option<String>, asked: &Option<String>| role.is_none() && asked.is_none();
    let may_be_devices = is_open(&roles.device, &settings.device) && (!is_counted || roles.episode.is_none());
    let may_be_episodes = is_open(&roles.episode, &settings.episode) && is_counted;
    let is_denied = [&settings.device, &settings.episode].iter().any(|asked| asked.as_deref() == Some(""));
    if tables.len() < 2 || is_denied || !may_be_devices && !may_be_episodes {
        return Ok(None);
    }
    let names = Vec::from_iter(roles.device.iter().chain(&columns.clock.parts));
    let mut spans = BTreeMap::<String, Vec<FileSpan<'_>>>::new();
    for table in tables {
        let Some(chunk) = table.skim(&names, FIRST_ROWS)?.next().transpose()? else { continue };
        let keys = keys(&chunk.batch, &table.header, columns)?;
        let rows = keys.devices.as_string::<i32>().iter().zip(&keys.stamps).filter_map(|(name, at)| name.zip(at));
        let rows = Vec::from_iter(rows);
        let Some(&(device, first)) = rows.first() else { continue };
        let own = rows.iter().filter(|row| row.0 == device);
        let (from, until) = own.fold((first, first), |(from, until), row| (from.min(row.1), until.max(row.1)));
        spans.entry(device.to_owned()).or_default().push(FileSpan { from, until, file: &table.header.name });
    }
    spans.values_mut().for_each(|own| own.sort_unstable());
    let begin_together = |pair: &&[FileSpan<'_>]| pair[1].from < pair[0].from.midpoint(pair[0].until);
    let Some(pair) = spans.values().flat_map(|own| own.windows(2)).find(begin_together) else { return Ok(None) };
    let (first, second) = (pair[0].file, pair[1].file);
    let role = if may_be_episodes { "episode" } else { "device" };
    let ending = first.rsplit('.').next().unwrap_or("*");
    let differs = |folder: &&str| !second.split(['/', '\\']).any(|other| other == *folder);
    let partition = first.rsplit(['/', '\\']).skip(1).filter(differs).find_map(|folder| folder.split_once('='));
    if let Some((name, _)) = partition {
        let question = format!(
            "{first} and {second} cover the same times, and differ in `{name}`. Give that to --device or --episode; if they are one log, give --{role} ''."
        );
        return Ok(Some(Ambiguity::new(format!("input.{role}={name}"), question)));
    }
    let question = format!(
        "{first} and {second} cover the same times, and no column tells them apart. If each is a device or an episode, set input.path_pattern to {{device}}.{ending} or {{episode}}.{ending}; if they are one log, give --{role} ''."
    );
    Ok(Some(Ambiguity::new(format!("input.path_pattern={{{role}}}.{ending}"), question)))
}
