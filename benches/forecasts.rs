//! How well the fleet's forecasts and their conformal sets do on drift whose law is known.
//!
//! `cargo bench --bench forecasts [-- SEED]`

#[allow(dead_code, unused_imports)]
#[path = "../tests/all/support/mod.rs"]
mod support;

use support::Folder;
use support::wandering::{Wandering, coverage, mean};

const DEVICES: usize = 50;
const EPISODES: usize = 100;
const ANCHORS: &str = "--anchors anchors.csv";

fn main() {
    let seed = std::env::args().skip(1).find_map(|argument| argument.parse().ok()).unwrap_or(0);
    let (folder, steady) = (Folder::with_model(), Wandering::new(DEVICES, EPISODES, seed, |_| 1.0));
    println!("{DEVICES} devices of {EPISODES} episodes, seed {seed}");
    println!(
        "anchors  forecaster  bounded  set covers  intervals cover  median size  mean size  log likelihood  first ten rows"
    );
    for (anchors, forecaster) in
        [ANCHORS, ""].into_iter().flat_map(|anchors| ["var", "factor", "ar"].map(|form| (anchors, form)))
    {
        let sets = steady.sets(&folder, &format!("{anchors} --set fleet.forecaster={forecaster}"));
        let mut sizes: Vec<f64> = sets.iter().map(|set| set.size).collect();
        sizes.sort_by(f64::total_cmp);
        println!(
            "{:7}  {forecaster:10}  {:7}  {:10.3}  {:15.3}  {:11.3}  {:9.3}  {:14.2}  {:14.4}",
            !anchors.is_empty(),
            sets.len(),
            coverage(&sets),
            mean(&sets, |set| set.intervals_hold),
            sizes[sizes.len() / 2],
            mean(&sets, |set| set.size),
            mean(&sets, |set| set.log_likelihood),
            steady.early_error(&folder)
        );
    }
    println!("size of a set made with no forecast: {:.3}", steady.size_without_forecast());

    let doubling = Wandering::new(DEVICES, EPISODES + 24, seed, |episode| if episode < EPISODES { 1.0 } else { 2.0 });
    for adaptive in [true, false] {
        let sets = doubling.sets(&folder, &format!("{ANCHORS} --set fleet.adaptive={adaptive}"));
        let over =
            |from: usize, until: usize| {
                coverage(sets.iter().filter(|set| {
                    (from..until).contains(&(set.episode.wrapping_sub(EPISODES).saturating_mul(DEVICES)))
                }))
            };
        println!(
            "after the steps double, adaptive = {adaptive}: episodes 0-200 {:.3}, 200-700 {:.3}, 700-1200 {:.3}",
            over(0, 200),
            over(200, 700),
            over(700, 1200)
        );
    }
}
