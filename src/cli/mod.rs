//! The command line: argument parsing and printing only.

mod args;
mod checking;
mod demo;
mod evaluation;
mod print;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::halt::Halt;
use crate::io::write::outlets::Routes;
use crate::progress::Progress;
use crate::text::printable;
use args::{Arguments, Command, Evaluate};

/// Exits with 0 on success, 1 on failure and 2 on wrong usage.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Every panic is caught and becomes one message; a backtrace is there for whoever asks.
    if std::env::var_os("UNDRIFT_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let progress = Progress::new(arguments.log);
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| execute(&arguments, &progress)));
    progress.end();
    match result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
        Ok(text) => {
            // A reader that has gone away, such as `head`, is no failure of the work.
            let _ = text.map(|text| writeln!(std::io::stdout(), "{}", printable(text.trim_end())));
            ExitCode::SUCCESS
        }
        Err(error) => {
            progress.error(&error.to_string());
            ExitCode::from(if error.is_usage() { 2 } else { 1 })
        }
    }
}

/// Returns what is to be printed, unless standard output has rows.
fn execute(arguments: &Arguments, progress: &Progress) -> Result<Option<String>> {
    let json = arguments.json;
    Ok(Some(match &arguments.command {
        Command::Demo { out, overwrite } => show(json, &demo::demo(out.as_deref(), *overwrite, progress)?, print::demo),
        Command::Train(train) => show(json, &crate::train::train(&train.pipeline()?, progress)?, print::train),
        Command::Run(run) => {
            let pipeline = run.pipeline()?;
            let summary = crate::dataflow::run(&pipeline, &Halt::on_signals()?, progress)?;
            let hint = pipeline
                .output
                .dir
                .as_ref()
                .map(|folder| format!("\nFor the evidence: undrift report {}", folder.display()));
            let text = show(json, &summary, |summary| print::run(summary) + &hint.clone().unwrap_or_default());
            progress.record("finished", serde_json::json!({"summary": summary}));
            if Routes::new(&pipeline.output)?.stdout.is_some() {
                progress.say(text.trim_end());
                return Ok(None);
            }
            text
        }
        Command::Evaluate(evaluate) if let Evaluate { experiments: Some(folder), episodes, seed, .. } = &**evaluate => {
            let results =
                crate::evaluate::experiments(folder, *episodes as usize, *seed, &evaluate.pipeline()?, progress)?;
            show(json, &results, |results| format!("{}\nWrote {}.", results.page, results.files.join(", ")))
        }
        Command::Evaluate(evaluate) => {
            evaluate.report.as_deref().map_or(Ok(()), crate::report::check_name)?;
            let report = crate::evaluate::evaluate(&evaluate.logs, &evaluate.pipeline()?, evaluate.seed, progress)?;
            evaluate.report.iter().try_for_each(|page| crate::report::of_evaluation(&report, page))?;
            let written = evaluate.report.as_ref().map_or(String::new(), |page| format!("Wrote {}.", page.display()));
            show(json, &report, |report| evaluation::in_words(report) + &written)
        }
        Command::Check(check) => {
            let (inputs, pipeline) = check.pipeline()?;
            let found = crate::check::check(inputs, &pipeline, check.write.as_deref(), progress)?;
            show(json, &found, |found| checking::in_words(found, inputs.is_empty()))
        }
        Command::Simulate(simulate) => {
            let fleet = simulate.fleet();
            simulate.out.iter().try_for_each(|out| fleet.write(out, simulate.overwrite, progress))?;
            if let Some(to) = &simulate.to {
                fleet.publish(to, simulate.rate, &simulate.pipeline()?.connector(&Halt::default(), progress))?;
                if to == "-" {
                    return Ok(None);
                }
            }
            show(json, &fleet, |fleet| print::simulate(fleet, simulate.out.as_deref(), simulate.to.as_deref()))
        }
        Command::Report { folder, out, devices } => {
            show(json, &crate::report::of_run(folder, out.as_deref(), devices, progress)?, print::report)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "undrift", &mut script);
            let _ = std::io::stdout().write_all(&script);
            return Ok(None);
        }
        Command::Schema => show(true, &schemars::schema_for!(crate::pipeline::Pipeline), |_| String::new()),
    }))
}

fn show<Report: Serialize>(json: bool, report: &Report, in_words: impl Fn(&Report) -> String) -> String {
    if json { format!("{:#}", serde_json::json!(report)) } else { in_words(report) }
}
