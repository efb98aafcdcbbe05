//! The likelihood from the plant's dynamics, with a frozen controller that acts on the corrected values.

use std::sync::LazyLock;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use undrift::{AlarmKind, Corrector, Model};

use crate::support::*;

const NAMES: [&str; 3] = ["position", "speed", "load"];
const CLOSED: &str = "[correction]\nclosed_loop = true\n";
const CORRECTING: &str = "[correction]\nclosed_loop = true\nmode = 'correct'\n";
const EPISODES: usize = 40;

/// A cart on a rail with a buffer at each end. Its position enters the dynamics only there.
#[derive(Clone, Copy)]
struct Rail {
    strength: f64,
    end: f64,
}

const USUAL: Rail = Rail { strength: 1.0, end: 2.0 };

impl Rail {
    /// Shuttles between two stations near the ends, and counts the arrivals. `show` is given the true position and
    /// speed with the load that led to them, and returns what the controller sees.
    fn shuttle(self, random: &mut ChaCha8Rng, mut show: impl FnMut([f64; 3]) -> [f64; 2]) -> f64 {
        let (mut position, mut speed, mut load) = (random.random_range(-1.8..0.9), 0.0, 0.0);
        let (mut station, mut arrivals) = (1.85, 0.0);
        for _ in 0..ROWS {
            let seen = show([position, speed, load]);
            load = (3.0 * (station - seen[0]) - 7.0 * seen[1] + 0.3 * normal(random)).clamp(-1.0, 1.0);
            speed = 0.8 * speed + 0.05 * self.strength * load + 0.002 * normal(random);
            if (-2.0..self.end).contains(&(position + speed)) {
                position += speed;
            } else {
                speed *= -0.2;
            }
            if (position - station).abs() < 0.15 && speed.abs() < 0.15 {
                (station, arrivals) = (-station, arrivals + 1.0);
            }
        }
        arrivals
    }

    /// Runs the episodes on readings with each one's offset, corrected unless there is no corrector.
    fn work(self, mut corrector: Option<&mut Corrector>, offset: impl Fn(usize) -> f64) -> Work {
        let mut work = Work::default();
        for episode in 0..EPISODES {
            work.arrivals += self.shuttle(&mut seeded(episode as u64), |[position, speed, load]| {
                let row = [position + offset(episode), speed, load];
                let time = (episode * 10 * ROWS + work.rows.len() % ROWS) as f64;
                let seen = corrector.as_mut().map_or(&row[..], |corrector| corrector.push(time, &row).unwrap().values);
                work.changed += usize::from(seen != row);
                work.corrected.push(seen[0]);
                work.rows.push(row.to_vec());
                [seen[0], seen[1]]
            });
            if let Some(corrector) = &mut corrector {
                corrector.end_episode();
                let bias = corrector.posterior()[0].bias;
                work.covered += usize::from((bias.low..=bias.high).contains(&offset(episode)));
            }
        }
        work
    }
}

#[derive(Default)]
struct Work {
    arrivals: f64,
    /// The rows at which the controller was shown other values than were read.
    changed: usize,
    covered: usize,
    rows: Vec<Vec<f64>>,
    corrected: Vec<f64>,
}

impl Work {
    fn log(&self) -> Log {
        let mut rows = self.rows.iter().cloned();
        Log::from_rows(&NAMES, 1, EPISODES, 0, |_, _, _| rows.next().unwrap())
    }
}

/// The model, and what `train` said of it.
static TRAINED: LazyLock<(Vec<u8>, serde_json::Value)> = LazyLock::new(|| {
    let (folder, mut rows, mut random) = (Folder::new(), Vec::new(), seeded(77));
    for _ in 0..120 {
        USUAL.shuttle(&mut random, |row| {
            rows.push(row.to_vec());
            [row[0], row[1]]
        });
    }
    let mut rows = rows.into_iter();
    let report = folder.train(&Log::from_rows(&NAMES, 4, 30, 0, |_, _, _| rows.next().unwrap()), "");
    (std::fs::read(folder.path("model")).unwrap(), report)
});

fn corrector(settings: &str) -> Corrector {
    Corrector::with_settings(&Model::from_bytes(&TRAINED.0).unwrap(), settings).unwrap().for_device("unit-000", "")
}

/// The reference never meets a buffer, so nothing is found until an offset drives the cart into one, as the first does.
fn wandering(episode: usize) -> f64 {
    -0.7 * (episode as f64 / 3.0 + 1.0).sin()
}

#[test]
fn train_chooses_the_dynamics_and_they_win_back_the_arrivals_with_nothing_revealed() {
    let choice = &TRAINED.1["beliefs"][0];
    assert!(choice["method"] == "dynamics" && choice["blind"] == serde_json::json!(["position"]), "{choice}");
    let [exact, drifted] = [USUAL.work(None, |_| 0.0), USUAL.work(None, wandering)].map(|work| work.arrivals);
    let corrected = USUAL.work(Some(&mut corrector(CORRECTING)), wandering);
    assert!(drifted < 0.4 * exact, "{drifted} of {exact}");
    assert!(corrected.arrivals - drifted > 0.7 * (exact - drifted), "{} of {exact}", corrected.arrivals);
    assert!(corrected.covered >= 32, "{}", corrected.covered);
}

#[test]
fn a_healthy_plant_a_weak_actuator_and_a_new_obstacle_are_left_alone() {
    for settings in [CLOSED, CORRECTING] {
        assert_eq!(USUAL.work(Some(&mut corrector(settings)), |_| 0.0).changed, 0);
    }

    let mut watching = corrector(CLOSED);
    assert_eq!(Rail { strength: 0.7, ..USUAL }.work(Some(&mut watching), |_| 0.0).changed, 0);
    let kinds = Vec::from_iter(watching.take_alarms().iter().map(|alarm| alarm.kind));
    assert!(kinds.contains(&AlarmKind::ProcessChange) && !kinds.contains(&AlarmKind::Drift), "{kinds:?}");

    let blocked = Rail { end: 1.0, ..USUAL };
    assert_eq!(blocked.work(Some(&mut corrector(CLOSED)), |_| 0.0).changed, 0);
}

#[test]
fn by_default_a_cart_that_stops_short_is_not_corrected_and_its_interval_allows_for_the_offset() {
    let work = USUAL.work(Some(&mut corrector(CLOSED)), |_| 0.5);
    assert!(work.changed == 0 && work.covered >= 36, "{} and {}", work.changed, work.covered);
}

#[test]
fn spikes_in_a_blind_channel_are_no_contacts() {
    let mut corrector = corrector(CORRECTING);
    for (at, row) in USUAL.work(None, |_| 0.0).rows.iter().enumerate() {
        let row = [row[0] + if at % 30 == 10 { 2.5 } else { 0.0 }, row[1], row[2]];
        assert_eq!(corrector.push((at / ROWS * 9 * ROWS + at) as f64, &row).unwrap().values, row, "row {at}");
        if (at + 1) % ROWS == 0 {
            corrector.end_episode();
        }
    }
}

#[test]
fn a_run_with_the_setting_repeats_the_loop_across_a_restart_and_takes_an_anchor() {
    let work = USUAL.work(Some(&mut corrector(&format!("{CORRECTING}[fleet]\nlearn = false"))), wandering);
    assert!(work.changed > 1000);
    let (folder, log) = (Folder::new(), work.log());
    folder.write("model", &TRAINED.0);
    let run = "run --input logs --model model --out out --set correction.closed_loop=true --set correction.mode=correct --set fleet.learn=false";
    for (name, rows) in [("a", 0..12 * ROWS), ("b", 12 * ROWS..log.len())] {
        std::fs::create_dir_all(folder.path("logs")).unwrap();
        write_parquet(&folder.path(&format!("logs/{name}.parquet")), &log.picked(rows).batch());
        folder.undrift(run).ok();
    }
    let [run, looped] = [bits(&folder.corrected("position")), bits(&work.corrected)];
    assert!(run == looped, "from row {:?}", run.iter().zip(&looped).position(|(one, other)| one != other));
    assert!(folder.table("episodes").texts("method").iter().all(|method| method == "dynamics"));

    // A check at the start of an episode settles the offset before the cart has met a buffer.
    let anchor = format!(
        "device,channel,time,kind,gain,offset\nunit-000,position,{},measured,1,{}\n",
        log.time(0),
        wandering(0)
    );
    folder.write("anchors.csv", anchor);
    folder.run(&log, "--anchors anchors.csv --set correction.closed_loop=true");
    assert!((folder.corrected("position")[3] - log.column("position")[3] + wandering(0)).abs() < 0.05);
}
