//! The command line: argument parsing and printing only.

mod args;
mod demo;
mod evaluation;
mod print;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::text::printable;
use args::{Arguments, Command};

/// Exits with 0 on success, 1 on failure and 2 on wrong usage.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Every panic is caught and becomes one message; a backtrace is there for whoever asks.
    if std::env::var_os("UNDRIFT_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let progress = Progress::default();
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| execute(&arguments, &progress)));
    progress.end();
    match result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
        Ok(text) => {
            // A reader that has gone away, such as `head`, is no failure of the work.
            let _ = writeln!(std::io::stdout(), "{}", printable(text.trim_end()));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", printable(&error.to_string()));
            ExitCode::from(if error.is_usage() { 2 } else { 1 })
        }
    }
}

fn execute(arguments: &Arguments, progress: &Progress) -> Result<String> {
    let json = arguments.json;
    Ok(match &arguments.command {
        Command::Demo { out, overwrite } => show(json, &demo::demo(out.as_deref(), *overwrite, progress)?, print::demo),
        Command::Train(train) => show(json, &crate::train::train(&train.pipeline()?, progress)?, print::train),
        Command::Run(run) => show(json, &crate::dataflow::run(&run.pipeline()?, progress)?, print::run),
        Command::Evaluate(evaluate) => {
            let report = crate::evaluate::evaluate(&evaluate.logs, &evaluate.pipeline()?, evaluate.seed, progress)?;
            show(json, &report, evaluation::in_words)
        }
        Command::Simulate(simulate) => {
            let fleet = simulate.fleet();
            fleet.write(&simulate.out, simulate.overwrite, progress)?;
            show(json, &fleet, |fleet| print::simulate(fleet, &simulate.out))
        }
        Command::Schema => show(true, &schemars::schema_for!(crate::pipeline::Pipeline), |_| String::new()),
    })
}

fn show<Report: Serialize>(json: bool, report: &Report, in_words: impl Fn(&Report) -> String) -> String {
    if json { format!("{:#}", serde_json::json!(report)) } else { in_words(report) }
}
