use std::iter::repeat;

use super::*;

/// Forty steps of a VAR(2) in two dimensions, driven by a linear congruential generator.
fn series() -> Vec<[f64; 2]> {
    let (mut state, mut last, mut before) = (7u64, [0.0; 2], [0.0; 2]);
    let mut noise = || {
        state = (state * 1_103_515_245 + 12_345) % (1 << 31);
        state as f64 / (1u64 << 31) as f64 - 0.5
    };
    let step = |_| {
        let first = 0.6 * last[0] + 0.2 * last[1] - 0.1 * before[0] + 0.3 + noise();
        (before, last) = (last, [first, -0.3 * last[0] + 0.5 * last[1] + 0.2 * before[1] + noise()]);
        last
    };
    (0..40).map(step).collect()
}

fn moments<const SIZE: usize>(series: &[[f64; SIZE]], order: usize) -> VarMoments {
    let mut moments = VarMoments::default();
    for window in series.windows(order + 1) {
        let stacked = Vector::from_vec(window.iter().rev().flatten().copied().chain([1.0]).collect());
        moments.add(1.0, &(&stacked * stacked.transpose()));
    }
    moments
}

fn settings(forecaster: Forecaster, order: usize) -> FleetSettings {
    FleetSettings { forecaster, order, factors: 1, ..FleetSettings::default() }
}

const FORECASTERS: [Forecaster; 3] = [Forecaster::Var, Forecaster::Factor, Forecaster::Ar];

/// The figures are `coefs`, `intercept` and `sigma_u_mle` of `VAR(series).fit(order)` in statsmodels 0.15.
#[test]
fn without_shrinkage_it_agrees_with_statsmodels() {
    let first = [0.6620627036, 0.3595210825, 0.2699567965, -0.4220674030, 0.2969750121, -0.0558862007];
    let second = [
        [0.6857627864, 0.3864612040, -0.0143314814, -0.0573461036, 0.2595961209],
        [-0.5501433701, 0.0890109808, 0.0192290852, 0.4129044189, 0.0499943160],
    ];
    let steps = [
        [0.0807443126, -0.0059282563, -0.0059282563, 0.0812936667],
        [0.0821235957, -0.0031176948, -0.0031176948, 0.0660559718],
    ];
    for (order, expected) in [(1, first.as_slice()), (2, second.as_flattened())] {
        let moments = moments(&series(), order);
        let weights = regress(&moments, &Matrix::repeat(2, 2 * order + 1, 0.3), |_, _| 0.0);
        assert!((&weights - Matrix::from_row_slice(2, 2 * order + 1, expected)).amax() < 1e-9, "{weights}");
        let step = scatter(&moments, &weights) / moments.steps();
        assert!((step - Matrix::from_row_slice(2, 2, &steps[order - 1])).amax() < 1e-9);

        // With a thousand times the data, shrinkage has all but let go.
        let fitted = Var::fit(&VarMoments(10_000.0 * &moments.0), 1, &settings(Forecaster::Var, order));
        assert!((&fitted.weights - weights).amax() < 0.02, "{}", fitted.weights);
    }
}

#[test]
fn constant_collinear_and_explosive_histories_give_a_stable_forecast() {
    let of = |value: fn(f64) -> [f64; 4]| (0..60).map(|step| value(f64::from(step))).collect::<Vec<_>>();
    let histories = [
        of(|_| [0.0; 4]),
        of(|_| [2.0, 2.0, 0.1, 0.0]),
        of(|t| [t.sin(), -t.sin(), t.sin(), 0.0]),
        of(|t| [1.08f64.powf(t), t, 0.0, 0.0]),
    ];
    let forms = FORECASTERS.into_iter().flat_map(|form| [(form, 1), (form, 3)]);
    for (history, (forecaster, order)) in histories.iter().flat_map(|history| repeat(history).zip(forms.clone())) {
        let var = Var::fit(&VarMoments(1000.0 * moments(history, order).0), 2, &settings(forecaster, order));
        assert!(var.weights.iter().chain(&var.step).chain(&var.usual.covariance).all(|value| value.is_finite()));
        assert!(var.step.clone().cholesky().is_some() && var.usual.covariance.clone().cholesky().is_some());
        let lags = 4 * order;
        let dynamics = companion(&var.weights).view((0, 0), (lags, lags)).into_owned();
        let roots = dynamics.try_schur(1e-12, 100_000).map(|schur| schur.complex_eigenvalues());
        assert!(roots.iter().flatten().all(|root| root.re.hypot(root.im) < 1.0), "{forecaster:?} {order}: {roots:?}");
        assert!(var.over(5000.0, &var.step).0.columns(0, lags).amax() < 0.01);
    }
}

#[test]
fn each_form_has_the_couplings_that_it_promises() {
    let shared = series();
    let history: Vec<[f64; 4]> = (0..37)
        .map(|t| [shared[t][0], 0.2 * shared[t + 3][1] - shared[t][0], 0.1 * shared[t + 1][1], 0.1 * shared[39 - t][0]])
        .collect();
    let [var, factor, ar] =
        FORECASTERS.map(|form| Var::fit(&VarMoments(20.0 * moments(&history, 1).0), 2, &settings(form, 1)));
    let correlation = |var: &Var| var.step[(0, 1)] / (var.step[(0, 0)] * var.step[(1, 1)]).sqrt();
    assert!(correlation(&var) < -0.9 && correlation(&factor) < -0.9);
    assert_eq!((ar.step[(0, 1)], ar.weights[(0, 1)]), (0.0, 0.0));
    // With one factor, every two-by-two block off the diagonal is singular.
    assert!(factor.step.view((0, 2), (2, 2)).determinant().abs() < 1e-12);
}

#[test]
fn a_longer_gap_follows_the_closed_form() {
    let var = Var::fit(&VarMoments::default(), 1, &FleetSettings::default());
    let kept = var.weights[(0, 0)];
    let step = var.step[(0, 0)];
    let (weights, spread) = var.over(7.0, &var.step);
    assert!((weights[(0, 0)] - kept.powi(7)).abs() < 1e-12);
    assert!((spread[(0, 0)] - step * (1.0 - kept.powi(14)) / (1.0 - kept * kept)).abs() < 1e-12);
}
