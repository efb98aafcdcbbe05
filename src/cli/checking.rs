//! What `check` found, in words.

use indicatif::HumanCount;
use serde_json::Value;

use super::print::{count, findings, flag, missing_values, rejections, table};
use undrift_core::text::{listed, short};
use undrift_tools::check::CheckReport;
use undrift_tools::check::input::InputFacts;
use undrift_tools::check::profile::ChannelFacts;

pub fn in_words(check: &CheckReport, shows_settings: bool) -> String {
    let mut text = String::new();
    if shows_settings {
        let settings = toml::to_string(&check.settings).unwrap_or_default();
        text += &format!("Settings that are not at their default:\n\n{settings}\n");
    }
    text += &check.input.as_ref().map_or(String::new(), input);
    text += if check.to_set.is_empty() { "\nNothing remains to be set.\n" } else { "\nTo be set:\n" };
    for one in &check.to_set {
        text += &format!("  {}\n", one.question);
        text += &one.setting.as_ref().map_or(String::new(), |setting| format!("    for example {}\n", flag(setting)));
    }
    text + &check.written.as_ref().map_or(String::new(), |path| format!("Wrote {path}.\n"))
}

fn input(facts: &InputFacts) -> String {
    let files = count(facts.files as u64, "file");
    let mut text = format!("Format: {}, in {} form; {files}.\n", facts.formats.join("; "), facts.form);
    text += &format!("Rows: {}, and {} rejected.\n", HumanCount(facts.rows), HumanCount(facts.rows_rejected));
    text += &rejections(&facts.rejections);
    let names =
        if facts.device_names.is_empty() { String::new() } else { format!(" ({})", listed(&facts.device_names)) };
    let episodes = facts.episodes.map_or("cut at gaps".to_owned(), |episodes| HumanCount(episodes as u64).to_string());
    text += &format!("Devices: {}{names}. Episodes: {episodes}.\n", HumanCount(facts.devices as u64));
    let spelled = |time: &Value| time.as_str().map_or_else(|| time.to_string(), str::to_owned);
    if !facts.first_time.is_null() {
        text += &format!("Time: from {} to {}.\n", spelled(&facts.first_time), spelled(&facts.last_time));
    }
    if let Some((step, longest)) = facts.step.zip(facts.longest_step) {
        let unit = if facts.counts_seconds { " s" } else { "" };
        let longest = if facts.gaps > 0 { format!(", the longest {longest}{unit}") } else { String::new() };
        text += &format!("Rate: a row every {step}{unit}, with {}{longest}.\n", count(facts.gaps, "gap"));
    }
    for (rows, what) in [
        (facts.rows_unselected, "Left out by the selection, or as a tag without values"),
        (facts.rows_sharing_a_time, "At the time of the row before"),
        (facts.rows_repeated, "The same as the row before, which input.dedupe skips"),
        (facts.rows_not_learned_from, "Not learned from"),
    ] {
        text += &if rows > 0 { format!("{what}: {}.\n", count(rows, "row")) } else { String::new() };
    }
    let rows = facts.columns.iter().map(|column| {
        let channel = facts.channels.iter().find(|channel| channel.name == column.name);
        let figure = |of: fn(&ChannelFacts) -> Option<f64>| channel.and_then(of).map_or(String::new(), short);
        let missing = channel.map_or(String::new(), |channel| HumanCount(channel.missing).to_string());
        let [mean, min, max] = [figure(|one| one.mean), figure(|one| one.min), figure(|one| one.max)];
        [column.name.clone(), column.role.to_owned(), column.kind.to_owned(), missing, mean, min, max]
    });
    text += &format!("\n{}", table(["column", "role", "type", "missing", "mean", "min", "max"], rows));
    text += &missing_values(&facts.missing_values);
    text += &findings("Suspect", &facts.suspects);
    text + &if facts.notes.is_empty() { String::new() } else { format!("\n{}\n", facts.notes.join("\n")) }
}
