use rand::RngExt;
use rand_distr::StandardNormal;

use super::cloud::{OffsetCloud, PriorComponent};
use super::fit::StepFit;
use super::places::{PlaceLikelihood, Places};
use super::plant::DriftedPlant;
use crate::calibration::Drift;
use crate::forecast::conformal::MvNormal;
use crate::numeric::{Matrix, Vector, seeded, softmax};
use crate::observation::dynamics::region::{GridAxis, Region, RegionGrid};
use crate::observation::dynamics::splines::{SplineAxis, SplineTerm, StepModel};
use crate::observation::dynamics::{ActionTiming, Actuator, Circle, Dynamics};
use crate::tuning::Tuning;

const NOISE: f64 = 0.002;

/// A swing: `Δangle = 0.1 speed` and `Δspeed = 0.2 push − 0.3 sin(2 angle)`.
fn swing() -> Dynamics {
    let knots = Vec::from_iter((0..=800).map(|at| f64::from(at) / 100.0 - 4.0));
    let pull = knots.iter().map(|angle| -0.3 * (2.0 * angle).sin()).collect();
    let straight = |column: usize| SplineAxis { column, knots: vec![0.0, 1.0] };
    let term = |channel: usize, axis: usize, values: Vec<f64>| SplineTerm { channel, axes: vec![axis], values };
    Dynamics {
        steps: StepModel {
            axes: vec![SplineAxis { column: 0, knots }, straight(1), straight(2)],
            terms: vec![term(0, 1, vec![0.0, 0.1]), term(1, 0, pull), term(1, 2, vec![0.0, 0.2])],
        },
        whitener: Matrix::identity(2, 2) / NOISE,
        usual_misfit: 2.0,
        actuators: vec![Actuator { place: 2, zero: 0.0 }],
        timing: ActionTiming::Next,
        region: None,
        circles: Vec::new(),
        fit_errors: Vec::new(),
        unaided: Vec::new(),
    }
}

#[test]
fn the_jacobian_is_the_slope_of_the_error() {
    let dynamics = swing();
    let point = Vector::from_vec(vec![0.2, -0.1, -0.05, -0.1, -0.3, 0.1]);
    let step = [0.613, -0.4, 0.7, 0.58, -0.5];
    let mut jacobian = Matrix::zeros(2, 6);
    let error = DriftedPlant::new(&dynamics, &point).error(&step, &mut jacobian);
    for parameter in 0..6 {
        let mut moved = point.clone();
        moved[parameter] += 1e-7;
        let other = DriftedPlant::new(&dynamics, &moved).error(&step, &mut Matrix::zeros(0, 0));
        for channel in 0..2 {
            assert!(((error[channel] - other[channel]) / 1e-7 - jacobian[(channel, parameter)]).abs() < 1e-3);
        }
    }
}

#[test]
fn an_angle_that_wraps_between_two_readings_makes_no_error() {
    let turn = std::f64::consts::PI;
    let dynamics = Dynamics { circles: vec![Circle { place: 0, low: -0.5 * turn, turn }], ..swing() };
    let drift = Drift { bias: 0.4, log_gain: -0.1 };
    let point = Vector::from_vec(vec![drift.bias, 0.0, drift.log_gain, 0.0, 0.0, 0.0]);
    let step = [drift.observed(1.5), 2.0, 0.0, drift.observed(1.7 - turn), 2.0 - 0.3 * 3.0f64.sin()];
    assert!(DriftedPlant::new(&dynamics, &point).misfit(&step) < 1e-6);
}

#[test]
fn the_fit_finds_the_drift_and_the_actuator_and_fails_only_the_steps_that_were_knocked() {
    let dynamics = swing();
    let drifts = [Drift { bias: 0.4, log_gain: 0.1 }, Drift { bias: -0.7, log_gain: -0.08 }];
    for strength in [1.0f64, 0.6] {
        let mut random = seeded(1, 0);
        let mut normal = || random.sample::<f64, _>(StandardNormal);
        let mut fit = StepFit::new(&dynamics, &[Drift::NONE; 2], &[true; 2], false);
        let read = |state: [f64; 2]| [drifts[0].observed(state[0]), drifts[1].observed(state[1])];
        let mut state = [0.3, 1.0];
        let mut failures = Vec::new();
        for row in 0..300 {
            let [angle, speed] = state;
            let push = normal() - 0.5 * speed;
            let knock = if row % 50 == 40 { 0.5 } else { 0.0 };
            let next = [
                angle + 0.1 * speed + NOISE * normal(),
                speed + 0.2 * strength * push - 0.3 * (2.0 * angle).sin() + NOISE * normal() + knock,
            ];
            let holds = fit.take(&dynamics, &[&read(state)[..], &[push], &read(next)].concat(), true);
            failures.extend((!holds && row > 10).then_some(row));
            state = next;
        }
        assert_eq!(failures, [40, 90, 140, 190, 240, 290]);
        assert_eq!(fit.suggests_changed_actuator(), strength < 1.0);
        let equations = fit.equations(&dynamics);
        let found = equations.precision.try_inverse().unwrap() * equations.pull;
        let truth = Vector::from_vec(vec![0.4, -0.7, 0.1, -0.08, strength.ln(), 0.0]);
        assert!((&found - truth).amax() < 0.02, "{found}");
    }
}

/// A corridor from −1 to 1.
fn corridor() -> Region {
    let distances = (0..120).map(|cell: i32| 2 * (20 - cell).max(cell - 99).max(0) as u8).collect();
    let axes = vec![GridAxis { coordinate: 0, low: -1.5, cells: 120 }];
    let grids = vec![RegionGrid { axes, cell: 0.025, distances, starts: vec![0; 120], rarest_start: 0 }];
    Region {
        channels: vec![0],
        grids,
        start_variances: vec![0.3],
        length: 0.15,
        firmness: 0.0,
        patience: 10,
        is_walled: true,
        stray_contacts: 0.0,
    }
}

#[test]
fn the_stalls_of_a_plant_that_stays_whatever_it_is_shown_are_taken_back() {
    let (region, mut places) = (corridor(), Places::default());
    let mut stalls_in = |rows: usize, shown: f64| {
        let mut stalls = |_: &usize| {
            places.visit(&region, &[0.3]);
            places.is_stalled(&region, true, false) && places.stall(&region, &[0.3], &[shown])
        };
        ((0..rows).filter(&mut stalls).count(), places.impasses.len())
    };
    assert_eq!(stalls_in(25, 0.9), (2, 1));
    assert_eq!(stalls_in(100, 0.2), (0, 0));
}

#[test]
fn only_a_path_that_retraces_the_region_pins_an_offset() {
    // A square ring whose sides lie one from the centre.
    let from_ring = |cell: usize| {
        let [x, y] = [cell % 120, cell / 120].map(|at| (at as f64 - 59.5).abs());
        (2.0 * (x.max(y) - 40.0).abs()) as u8
    };
    let axes = Vec::from_iter((0..2).map(|coordinate| GridAxis { coordinate, low: -1.5, cells: 120 }));
    let grid = RegionGrid { axes, distances: (0..120 * 120).map(from_ring).collect(), ..corridor().grids.remove(0) };
    let (region, tuning) = (Region { channels: vec![0, 1], grids: vec![grid], ..corridor() }, Tuning::default());
    let pins = |path: fn(f64) -> [f64; 2]| {
        let mut places = Places::default();
        (-20..=20).map(|at| path(f64::from(at) / 20.0)).for_each(|[x, y]| places.visit(&region, &[x + 0.7, y]));
        let (places, obstacles, gains) = (&places, &[], &[1.0; 2]);
        let likelihood = PlaceLikelihood {
            region: &region,
            places,
            obstacles,
            gains,
            tuning: &tuning,
            support: 0.5,
            new_obstacle: 0.0,
        };
        [0, 1].map(|axis| likelihood.mean_reach(&[0.7, 0.0]) > 0.8 && likelihood.pins(&[0.7, 0.0], axis))
    };
    assert_eq!(pins(|along| [1.0, 0.6 * along]), [true, false]);
    assert_eq!(pins(|along| [1.0 + 2.0 * along.min(0.0), 1.0 - 2.0 * along.max(0.0)]), [true, true]);
    assert_eq!(pins(|along| [along, along]), [false, false]);
}

#[test]
fn the_particles_agree_with_a_sum_over_a_grid_and_a_repeated_contact_counts_once() {
    let region = corridor();
    let tuning = Tuning { offset_particles: 20_000.0, ..Tuning::default() };
    let likelihood = |places| PlaceLikelihood {
        region: &region,
        places,
        obstacles: &[],
        gains: &[1.0],
        tuning: &tuning,
        support: 0.5,
        new_obstacle: 1e-4,
    };
    let normal = MvNormal { mean: Vector::zeros(1), covariance: Matrix::repeat(1, 1, 1.0) };
    let mut random = seeded(2, 0);
    let empty = Places::default();
    let mut cloud = OffsetCloud::new(vec![PriorComponent { weight: 1.0, normal }], &likelihood(&empty), &mut random);

    // The sensor reads 0.6 too low, and the plant goes from one wall to the other.
    let mut places = Places::default();
    (0..=40).for_each(|row| places.visit(&region, &[0.05 * f64::from(row) - 1.6]));
    assert!(places.contact(&region, &[-1.6], vec![-1.0]) && places.contact(&region, &[0.4], vec![1.0]));
    assert!(!places.contact(&region, &[0.41], vec![1.0]));
    cloud.reweigh(&likelihood(&places), &mut random);

    let grid = Vec::from_iter((0..8000).map(|at| f64::from(at) / 1000.0 - 4.0));
    let mut weights = Vec::from_iter(grid.iter().map(|&at| likelihood(&places).total(&[at]) - 0.5 * at * at));
    softmax(&mut weights);
    let mean: f64 = grid.iter().zip(&weights).map(|(at, weight)| at * weight).sum();
    assert!((cloud.clear_mean()[0] - mean).abs() < 0.01, "{:?} for {mean}", cloud.clear_mean());
    assert!((cloud.heaviest_mode(&[0.0], 0.15)[0] + 0.6).abs() < 0.05);
}
