//! `undrift run` on a real broker: its speed, its latency and its memory.
//!
//! `cargo bench --bench streams [-- speed latency backlog devices]`. It starts a broker of its own,
//! and needs Java and about 20 GB in the temporary folder.

mod latency;
mod speed;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use support::{ACTIONS, Result, mebibytes, undrift, watch};

const BROKER: &str = "127.0.0.1:19292";
const METRICS: &str = "127.0.0.1:19296";
/// 16 channels and 4 actions, and a fifth of the devices drifted.
const FLEET: &str = "--pumps 2 --drifted 0.2";

struct Broker(tempfile::TempDir);

impl Broker {
    /// A real one has its own disk, so that undrift's checkpoints do not hold it up. Memory stands in for that.
    fn start(in_memory: bool) -> Result<Self> {
        let memory = Some(Path::new("/dev/shm")).filter(|folder| in_memory && folder.is_dir());
        let broker = Self(memory.map_or_else(tempfile::tempdir, tempfile::tempdir_in)?);
        broker.script(&format!("start --port {}", &BROKER[10..])).map(|()| broker)
    }

    fn script(&self, arguments: &str) -> Result<()> {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker"));
        // The script tunes Java for a quick start, and this for steady work.
        command.env("_JAVA_OPTIONS", "-XX:TieredStopAtLevel=4 -Xms512m -XX:+AlwaysPreTouch");
        let status =
            command.args(arguments.split(' ')).arg("--dir").arg(self.0.path()).stdout(Stdio::null()).status()?;
        status.success().then_some(()).ok_or_else(|| format!("scripts/broker {arguments}: {status}").into())
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.script("stop");
    }
}

fn rows_done() -> Option<u64> {
    let (mut socket, mut answer) = (std::net::TcpStream::connect(METRICS).ok()?, String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| socket.read_to_string(&mut answer)).ok()?;
    answer.lines().find_map(|line| line.strip_prefix("undrift_rows_done_total ")?.parse().ok())
}

/// All the rows are in the topic before the run starts.
fn backlog(folder: &Path) -> Result<()> {
    const ROWS: u64 = 50_000_000;
    undrift(folder, "simulate --out small --devices 1 --episodes 1 --rows 1000")?;
    undrift(folder, "train --pipeline small/pipeline.toml")?;
    undrift(
        folder,
        &format!(
            "simulate --to kafka://{BROKER}/backlog --devices 200 --episodes 250 --rows 1000 --drifted 0.2 --set kafka.compression.type=lz4"
        ),
    )?;
    let (mut peaks, mut asked, mut tenth) = ([0; 10], Instant::now(), 0);
    let line = format!(
        "run --input kafka://{BROKER}/backlog --model small/fleet.model --out backlog --until-end --listen {METRICS}"
    );
    let seconds = watch(folder, &line, |child| {
        if asked.elapsed() > Duration::from_millis(250) {
            (asked, tenth) = (Instant::now(), rows_done().map_or(tenth, |rows| (10 * rows / ROWS).min(9) as usize));
        }
        peaks[tenth] = peaks[tenth].max(mebibytes(child, "VmRSS").unwrap_or(0));
    })?;
    println!("a backlog of 50 million rows of 8 channels, in {seconds:.0} s; peak MiB in each tenth: {peaks:?}");
    println!("last tenth against the second: {:.2}", peaks[9] as f64 / peaks[1] as f64);
    Ok(std::fs::remove_dir_all(folder.join("backlog"))?)
}

fn devices(folder: &Path) -> Result<()> {
    undrift(folder, &format!("simulate --out many --devices 1 --episodes 1 --rows 20 {FLEET}"))?;
    undrift(folder, "train --pipeline many/pipeline.toml")?;
    undrift(
        folder,
        &format!("simulate --to kafka://{BROKER}/devices --devices 100000 --episodes 4 --rows 20 {FLEET}"),
    )?;
    let line = format!("run --input kafka://{BROKER}/devices --model many/fleet.model --out devices --until-end");
    for what in ["100,000 devices of 16 channels, 8 million rows", "a restart from their checkpoint"] {
        let (seconds, peak) = undrift(folder, &line)?;
        println!("{what}: {seconds:.0} s, peak {} MiB", peak.unwrap_or(0));
    }
    let size = |entry: std::io::Result<std::fs::DirEntry>| Ok(entry?.metadata()?.len());
    let bytes = std::fs::read_dir(folder.join("devices/checkpoints"))?.map(size).sum::<Result<u64>>()?;
    println!("their checkpoints take {} MiB", bytes >> 20);
    Ok(std::fs::remove_dir_all(folder.join("devices"))?)
}

fn main() -> Result<()> {
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with("--")));
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    undrift(folder, &format!("simulate --out fleet --devices 1 --episodes 1 --rows 1000 {FLEET}"))?;
    undrift(folder, &format!("train fleet/reference.parquet --model model --actions {ACTIONS} --trusted ambient_c"))?;
    let parts = [speed::measure, latency::measure, backlog, devices];
    for (name, part) in ["speed", "latency", "backlog", "devices"].into_iter().zip(parts) {
        if asked.is_empty() || asked.iter().any(|one| one == name) {
            let _broker = Broker::start(name == "latency")?;
            part(folder)?;
        }
    }
    Ok(())
}
