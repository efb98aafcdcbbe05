//! Files that cover the same times are of several devices or trips, which must not be shuffled into one.

use std::collections::BTreeMap;

use arrow::array::AsArray;

use crate::columns::Columns;
use crate::header::Ambiguity;
use crate::normalise::keys;
use crate::read::InputTable;
use crate::settings::input::InputSettings;
use undrift_core::error::Result;

const FIRST_ROWS: usize = 256;

/// It goes by each file's first rows. Exports that only overlap at their ends raise no doubt.
pub fn doubt(tables: &[InputTable], columns: &Columns, settings: &InputSettings) -> Result<Option<Ambiguity>> {
    let (roles, is_counted) = (&columns.roles, columns.clock.is_numeric());
    let is_open = |role: &Option<String>, asked: &Option<String>| role.is_none() && asked.is_none();
    let may_be_devices = is_open(&roles.device, &settings.device) && (!is_counted || roles.episode.is_none());
    let may_be_episodes = is_open(&roles.episode, &settings.episode) && is_counted;
    let is_denied = [&settings.device, &settings.episode].iter().any(|asked| asked.as_deref() == Some(""));
    if tables.len() < 2 || roles.time.is_empty() || is_denied || !may_be_devices && !may_be_episodes {
        return Ok(None);
    }
    let names = Vec::from_iter(roles.device.iter().chain(&columns.clock.parts));
    let mut spans = BTreeMap::<String, Vec<(i64, i64, &str)>>::new();
    for table in tables {
        let Some(chunk) = table.skim(&names, FIRST_ROWS)?.next().transpose()? else { continue };
        let keys = keys(&chunk.batch, &table.header, columns)?;
        let rows = keys.devices.as_string::<i32>().iter().zip(&keys.stamps).filter_map(|(name, at)| name.zip(at));
        let rows = Vec::from_iter(rows);
        let Some(&(device, first)) = rows.first() else { continue };
        let own = rows.iter().filter(|row| row.0 == device);
        let (from, until) = own.fold((first, first), |(from, until), row| (from.min(row.1), until.max(row.1)));
        spans.entry(device.to_owned()).or_default().push((from, until, &table.header.name));
    }
    spans.values_mut().for_each(|own| own.sort_unstable());
    let begin_together = |pair: &&[(i64, i64, &str)]| pair[1].0 < pair[0].0.midpoint(pair[0].1);
    let Some([(.., first), (.., second)]) = spans.values().flat_map(|own| own.windows(2)).find(begin_together) else {
        return Ok(None);
    };
    let (role, ending) = (if may_be_episodes { "episode" } else { "device" }, first.rsplit('.').next().unwrap_or("*"));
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
