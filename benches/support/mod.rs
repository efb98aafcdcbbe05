//! Runs the real binary, and watches its memory.

use std::error::Error;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The simulator's, with two pumps.
pub const ACTIONS: &str = "p1_speed_command,p1_valve_command,p2_speed_command,p2_valve_command";

pub fn start(folder: &Path, arguments: &str) -> Result<Child> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_undrift"));
    Ok(command.current_dir(folder).args(arguments.split_whitespace()).stdout(Stdio::null()).spawn()?)
}

/// A line of the process's status in MiB, where the system tells it: `VmRSS` or `VmHWM`.
pub fn mebibytes(child: &Child, line: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
    let kilobytes = |text: &str| text.strip_prefix(line)?.trim_matches([':', '\t', ' ', 'k', 'B']).parse::<u64>().ok();
    status.lines().find_map(kilobytes).map(|size| size >> 10)
}

/// Calls `look` until the process has ended, and returns the seconds taken.
pub fn watch(folder: &Path, arguments: &str, mut look: impl FnMut(&Child)) -> Result<f64> {
    let (began, mut child) = (Instant::now(), start(folder, arguments)?);
    loop {
        look(&child);
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(began.elapsed().as_secs_f64()),
            Some(status) => return Err(format!("undrift {arguments}: {status}").into()),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Returns the seconds taken, and the peak memory in MiB.
pub fn undrift(folder: &Path, arguments: &str) -> Result<(f64, Option<u64>)> {
    let mut peak = None;
    Ok((watch(folder, arguments, |child| peak = peak.max(mebibytes(child, "VmHWM")))?, peak))
}
