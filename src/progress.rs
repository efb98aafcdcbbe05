//! What long work tells the user meanwhile. It all goes to standard error, and the bar shows only
//! on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

#[derive(Clone)]
pub struct Progress(ProgressBar, Notes);

#[derive(Clone, Copy, PartialEq)]
enum Notes {
    Shown,
    Dropped,
}

impl Default for Progress {
    fn default() -> Self {
        Self(ProgressBar::no_length(), Notes::Shown)
    }
}

impl Progress {
    /// For work on temporary files, of which the user should hear nothing.
    pub fn silent() -> Self {
        Self(ProgressBar::hidden(), Notes::Dropped)
    }

    /// `rows` is the total, if it is known.
    pub fn begin(&self, what: &'static str, rows: Option<u64>) {
        let template = if rows.is_some() {
            "{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left"
        } else {
            "{spinner} {msg} {elapsed}"
        };
        self.0.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.0.reset();
        self.0.set_length(rows.unwrap_or(0));
        self.0.set_message(what);
        self.0.enable_steady_tick(Duration::from_millis(200));
    }

    pub fn advance(&self, rows: usize) {
        self.0.inc(rows as u64);
    }

    pub fn note(&self, note: &str) {
        if self.1 == Notes::Shown {
            self.0.suspend(|| eprintln!("note: {}", crate::text::printable(note)));
        }
    }

    pub fn end(&self) {
        self.0.finish_and_clear();
    }
}
