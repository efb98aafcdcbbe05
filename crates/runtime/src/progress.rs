//! The log and the progress bar of one job. Both go to standard error, and the bar shows only on a terminal.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::halt::locked;
use undrift_core::text::printable;

/// The phase whose bar counts rows even if their total is not known.
pub const CORRECTING: &str = "Correcting";

#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
    log: Option<LogFormat>,
    /// If set, log lines are kept here and not printed.
    collected: Option<Arc<Mutex<Vec<String>>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LogFormat {
    /// Sentences
    Text,
    /// A JSON object on each line, with an event for each checkpoint too
    Json,
}

impl Default for Progress {
    fn default() -> Self {
        Self { bar: ProgressBar::hidden(), log: None, collected: None }
    }
}

impl Progress {
    pub fn new(log: LogFormat) -> Self {
        let bar = if log == LogFormat::Text { ProgressBar::no_length() } else { ProgressBar::hidden() };
        Self { bar, log: Some(log), collected: None }
    }

    /// Keeps the messages, as JSON, for a host that has its own log.
    pub fn collecting() -> Self {
        Self { collected: Some(Arc::default()), ..Self::new(LogFormat::Json) }
    }

    pub fn take_collected(&self) -> Vec<String> {
        self.collected.as_ref().map(|lines| std::mem::take(&mut *locked(lines))).unwrap_or_default()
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
        self.write(Some("note"), json!({"level": "info", "event": event, "message": message}));
    }

    pub fn warn(&self, event: &str, message: &str) {
        self.write(Some("warning"), json!({"level": "warning", "event": event, "message": message}));
    }

    pub fn error(&self, message: &str) {
        self.write(Some("error"), json!({"level": "error", "event": "failed", "message": message}));
    }

    /// Prints the text without a label, and only in the text log.
    pub fn say(&self, text: &str) {
        if self.log == Some(LogFormat::Text) {
            let _ = writeln!(std::io::stderr(), "{}", printable(text));
        }
    }

    /// Writes an event only to the JSON log. `fields` is an object.
    pub fn record(&self, event: &str, fields: Value) {
        let mut line = json!({"level": "info", "event": event});
        for (key, value) in fields.as_object().into_iter().flatten() {
            line[key] = value.clone();
        }
        self.write(None, line);
    }

    fn write(&self, label: Option<&str>, mut event: Value) {
        let line = match (self.log, label) {
            (Some(LogFormat::Text), Some(label)) => {
                format!("{label}: {}\n", printable(event["message"].as_str().unwrap_or_default()))
            }
            (Some(LogFormat::Json), _) => {
                event["time"] = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true).into();
                format!("{event}\n")
            }
            _ => return,
        };
        match &self.collected {
            Some(lines) if label.is_some() => locked(lines).push(line),
            Some(_) => {}
            // A log reader that has gone away must not stop the work.
            None => self.bar.suspend(|| _ = std::io::stderr().write_all(line.as_bytes())),
        }
    }

    pub fn end(&self) {
        self.bar.finish_and_clear();
    }
}
