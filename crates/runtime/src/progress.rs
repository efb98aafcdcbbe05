//! The log and the progress bar of one job. Both go to standard error, and the bar shows only on a terminal.
//!
//! Each job has its own logger and none is global, since one Python process may run several jobs at once.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fern::{Dispatch, FormatCallback, Output};
use indicatif::{ProgressBar, ProgressStyle};
use log::{Level, LevelFilter, Log, Record};
use serde_json::{Value, json};

use crate::halt::locked;
use undrift_core::text::printable;

/// The phase whose bar counts rows even if their total is not known.
pub const CORRECTING: &str = "Correcting";
/// A record's target is the name of its event. This one has no label, and is only in the text log.
const PLAIN: &str = "plain";

#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
    log: Arc<dyn Log>,
    collected: Arc<Mutex<Vec<String>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LogFormat {
    /// Sentences
    Text,
    /// A JSON object on each line, with an event for each checkpoint too
    Json,
}

fn as_text(line: FormatCallback<'_>, message: &Arguments<'_>, record: &Record<'_>) {
    let label = match record.level() {
        _ if record.target() == PLAIN => "",
        Level::Error => "error: ",
        Level::Warn => "warning: ",
        _ => "note: ",
    };
    line.finish(format_args!("{label}{}\n", printable(&message.to_string())));
}

fn as_json(line: FormatCallback<'_>, message: &Arguments<'_>, record: &Record<'_>) {
    let (level, fields) = match record.level() {
        Level::Error => ("error", json!({"message": message})),
        Level::Warn => ("warning", json!({"message": message})),
        Level::Info => ("info", json!({"message": message})),
        _ => ("info", serde_json::from_str(&message.to_string()).unwrap_or_default()),
    };
    let mut event = json!({"level": level, "event": record.target()});
    fields.as_object().into_iter().flatten().for_each(|(key, value)| event[key] = value.clone());
    event["time"] = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true).into();
    line.finish(format_args!("{event}\n"));
}

fn dispatch(format: LogFormat) -> Dispatch {
    match format {
        LogFormat::Text => Dispatch::new().format(as_text).level(LevelFilter::Info),
        LogFormat::Json => Dispatch::new().format(as_json).level_for(PLAIN, LevelFilter::Off),
    }
}

impl Default for Progress {
    fn default() -> Self {
        Self { bar: ProgressBar::hidden(), log: Dispatch::new().into_log().1.into(), collected: Arc::default() }
    }
}

impl Progress {
    pub fn new(format: LogFormat) -> Self {
        let bar = if format == LogFormat::Text { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let shown = bar.clone();
        // A log reader that has gone away must not stop the work.
        let print = Output::call(move |line| {
            shown.suspend(|| _ = std::io::stderr().write_all(line.args().to_string().as_bytes()))
        });
        Self { bar, log: dispatch(format).chain(print).into_log().1.into(), ..Self::default() }
    }

    /// Keeps the messages, as JSON, for a host that has its own log.
    pub fn collecting() -> Self {
        let silent = Self::default();
        let lines = silent.collected.clone();
        let keep = Output::call(move |line| locked(&lines).push(line.args().to_string()));
        Self { log: dispatch(LogFormat::Json).level(LevelFilter::Info).chain(keep).into_log().1.into(), ..silent }
    }

    pub fn take_collected(&self) -> Vec<String> {
        std::mem::take(&mut *locked(&self.collected))
    }

    /// Starts the bar for a phase of the work. `rows` is the total, if it is known.
    pub fn begin(&self, what: &'static str, rows: Option<u64>) {
        let template = if rows.is_some() {
            "{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left"
        } else if what == CORRECTING {
            "{spinner} {msg} {human_pos} rows, {elapsed}"
        } else {
            "{spinner} {msg} {elapsed}"
        };
        self.bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.bar.reset();
        self.bar.set_length(rows.unwrap_or(0));
        self.bar.set_message(what);
        self.bar.enable_steady_tick(Duration::from_millis(200));
    }

    pub fn advance(&self, rows: usize) {
        self.bar.inc(rows as u64);
    }

    /// Hides the bar, for when rows are printed to the same terminal.
    pub fn hide(&self) {
        self.bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }

    pub fn note(&self, note: &str) {
        self.inform("note", note);
    }

    pub fn inform(&self, event: &str, message: &str) {
        self.write(Level::Info, event, message);
    }

    pub fn warn(&self, event: &str, message: &str) {
        self.write(Level::Warn, event, message);
    }

    pub fn error(&self, message: &str) {
        self.write(Level::Error, "failed", message);
    }

    /// Prints the text without a label, and only in the text log.
    pub fn say(&self, text: &str) {
        self.write(Level::Info, PLAIN, text);
    }

    /// Writes an event only to the JSON log. `fields` is an object, and is the message of a record at the debug level.
    pub fn record(&self, event: &str, fields: Value) {
        self.write(Level::Debug, event, &fields.to_string());
    }

    fn write(&self, level: Level, event: &str, message: &str) {
        self.log.log(&Record::builder().level(level).target(event).args(format_args!("{message}")).build());
    }

    pub fn end(&self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_job_collects_only_its_own_messages() {
        let [job, other] = [Progress::collecting(), Progress::collecting()];
        job.warn("outage", "down");
        job.say("a summary");
        job.record("checkpoint", json!({"number": 1}));
        let [line] = &job.take_collected()[..] else { panic!("there must be one line") };
        assert!(line.starts_with(r#"{"level":"warning","event":"outage","message":"down","time":"2"#), "{line}");
        assert!(other.take_collected().is_empty());
    }
}
