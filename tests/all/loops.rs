//! Controllers that act on corrected values, so that an estimate shapes its own evidence.

use rand::RngExt;
use undrift::{Corrector, Model};

use crate::support::*;

const EPISODES: usize = 500;

/// It swings slowly, and half way through it also jumps.
fn bias_in(episode: usize) -> f64 {
    0.6 * (episode as f64 / 40.0).sin() + if episode >= EPISODES / 2 { 0.8 } else { 0.0 }
}

/// No stretch of fifty episodes may be worse than `most`, and the last no worse than the earlier ones.
fn assert_steady(errors: &[f64], most: f64) {
    let spans: Vec<f64> = errors.chunks(50).map(|span| rms(span, &[0.0; 50])).collect();
    let earlier = spans[..9].iter().copied().fold(0.0, f64::max);
    assert!(earlier < most && spans[9] < 1.5 * earlier, "{spans:?}");
}

/// An oven whose PI controller holds what it is told at a set point. Returns the true level's error.
fn bake(random: &mut rand::rngs::ChaCha8Rng, bias: f64, mut tell: impl FnMut(&[f64]) -> f64) -> f64 {
    let set_point = 100.0 + normal(random);
    let (mut heat, mut integral, mut load, mut sum) = (set_point, 0.5 * set_point, 0.5 * set_point, 0.0);
    for row in 0..ROWS {
        let told = tell(&[heat + bias + 0.1 * normal(random), load, set_point]);
        integral += 0.1 * (set_point - told);
        load = integral + 0.5 * (set_point - told);
        heat += 0.2 * load - 0.1 * heat + 0.05 * normal(random);
        sum += f64::from(row >= ROWS / 2) * (heat - set_point);
    }
    sum / (ROWS / 2) as f64
}

#[test]
fn an_oven_that_is_regulated_on_corrected_values_holds_its_true_level_for_500_episodes() {
    let (folder, mut rows, mut random) = (Folder::new(), Vec::new(), seeded(900));
    for _ in 0..100 {
        bake(&mut random, 0.0, |row| (rows.push(row.to_vec()), row[0]).1);
    }
    let mut rows = rows.into_iter();
    folder.train(
        &Log::from_rows(&["heat", "load", "set_point"], 5, 20, 0, |_, _, _| rows.next().unwrap()),
        "--regulated heat --actions set_point",
    );
    let (mut corrector, mut time) = (Corrector::new(&Model::load(folder.path("model")).unwrap()), 0.0);
    let episode = |episode: usize| {
        let error = bake(&mut random, bias_in(episode), |row| {
            time += 1.0;
            corrector.push(time, row).unwrap().values[0]
        });
        corrector.end_episode();
        error
    };
    assert_steady(&(0..EPISODES).map(episode).collect::<Vec<_>>(), 0.2);
}

#[test]
fn a_crank_that_is_steered_by_a_networks_corrections_stays_on_course_for_500_episodes() {
    let (folder, mut random) = (crank::with_model(), seeded(901));
    let (mut corrector, mut time) = (Corrector::new(&Model::load(folder.path("model")).unwrap()), 0.0);
    let episode = |episode: usize| {
        let mut angle: f64 = random.random_range(-1.5..1.5);
        let (wanted, mut load, mut gust) = (angle + 0.3 * normal(&mut random).tanh(), 0.0, 0.0);
        for _ in 0..ROWS {
            let [read, reach, lift] = crank::turn(&mut angle, load, &mut random);
            // The action is logged with its row, so it rests on the correction as of the row before.
            let known = corrector.posterior()[0].clone();
            gust = 0.9 * gust + 0.3 * normal(&mut random);
            load = (wanted - (read + bias_in(episode) - known.offset) / known.gain.mean + gust).clamp(-1.0, 1.0);
            time += 1.0;
            corrector.push(time, &[read + bias_in(episode), reach, lift, load]).unwrap();
        }
        corrector.end_episode();
        corrector.posterior()[0].bias.mean - bias_in(episode)
    };
    assert_steady(&(0..EPISODES).map(episode).collect::<Vec<_>>(), 0.15);
}

#[test]
fn the_experiments_write_tables_and_plots() {
    let folder = Folder::new();
    let results =
        folder.undrift("evaluate --experiments papers --episodes 1 --set belief.steps=100 --json").ok().json();
    let figure = |method: &str, name: &str| {
        let row =
            results["rows"].as_array().unwrap().iter().find(|row| row["plant"] == "tanks" && row["method"] == method);
        row.unwrap()[name]["value"].as_f64().unwrap()
    };
    assert!(figure("Oracle", "worst_error") < 1e-12 && figure("Oracle", "gap") == 0.0);
    assert_eq!([figure("No correction", "recovered"), figure("Oracle", "recovered")], [0.0, 1.0]);
    assert!(figure("Prior only", "mean_error") < figure("No correction", "mean_error"));
    let read = |name: &str| std::fs::read_to_string(folder.path("papers").join(name)).unwrap();
    assert!(read("README.md").contains("| Closest match | ") && !read("README.md").contains("NaN"));
    assert!(["errors.svg", "returns.svg"].iter().all(|name| read(name).contains("Bayes-FORL")));
}
