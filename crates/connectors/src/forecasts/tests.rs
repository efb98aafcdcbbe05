use arrow_array::types::Float64Type;
use arrow_array::{ArrayRef, Date32Array, Int64Array, ListArray};
use tempfile::NamedTempFile;

use super::*;
use crate::records::fixtures::{assert_rejected, csv, inputs, parquet};
use undrift_core::numeric::{Matrix, Vector};

/// The sigmas of `flow` and `heat` are 2 and 10.
fn load(file: &NamedTempFile) -> Result<Forecasts> {
    read(&inputs(file), &["flow".to_owned(), "heat".to_owned()], &[2.0, 10.0], true)
}

fn lists(rows: &[&[f64]]) -> ArrayRef {
    let rows = rows.iter().map(|row| Some(row.iter().copied().map(Some)));
    Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(rows))
}

#[test]
fn lists_become_sigmas_and_a_false_covariance_is_rejected() {
    let covariances: [&[f64]; 7] = [
        &[4.0, 10.0, 10.0, 100.0],
        &[4.0, 10.0, 10.0, 100.0],
        &[4.0, 10.0, 10.0],
        &[4.0, 10.0, -10.0, 100.0],
        &[4.0, 30.0, 30.0, 100.0],
        &[-4.0, 0.0, 0.0, 100.0],
        &[4.0, f64::NAN, f64::NAN, 100.0],
    ];
    let forecasts = load(&parquet(vec![
        ("device", Arc::new(Int64Array::from(vec![7; 7]))),
        ("episode", Arc::new(Date32Array::from(vec![20_000, 20_000, 2, 3, 4, 5, 6]))),
        ("bias", lists(&[[1.0, -20.0].as_slice(); 7])),
        ("covariance", lists(&covariances)),
    ]))
    .unwrap();
    let forecast = forecasts.get("7", &EpisodeId::Number(20_000)).unwrap();
    assert_eq!(forecast.mean.as_slice(), [0.5, -2.0, 0.0, 0.0]);
    let expected = Matrix::from_row_slice(2, 2, &[1.0, 0.5, 0.5, 1.0]).resize(4, 4, 0.0);
    assert!((&forecast.covariance - expected).amax() < 1e-12);
    assert!(forecasts.get("7", &EpisodeId::Text("2024-10-04".to_owned())).is_some());
    assert_eq!(forecasts.len(), 1);
    let reasons = [
        (2, "earlier row"),
        (3, "has 3 values"),
        (4, "symmetric"),
        (5, "semidefinite"),
        (6, "semidefinite"),
        (7, "finite"),
    ];
    assert_rejected(&forecasts.rejects, &reasons);
}

#[test]
fn the_long_form_and_lists_in_text_agree() {
    let long = "device,episode,channel,bias,bias_sd,log_gain,log_gain_sd
a,1,heat,5,20,0.25,0.5
a,1,flow,1,1,,
a,1,flow,3,1,,
a,2,flwo,1,1,,
a,2,flow,1,-1,,
";
    let listed = "device,episode,channels,bias,log_gain,covariance
a,1,\"['heat', 'flow']\",[5 1],[0.25 0],[[400 0 0 0] [0 1 0 0] [0 0 0.25 0] [0 0 0 0]]
";
    let [long, listed] = [long, listed].map(|text| load(&csv(text)).unwrap());
    for forecasts in [&long, &listed] {
        let forecast = forecasts.get("a", &EpisodeId::Number(1)).unwrap();
        assert_eq!((&forecast.channels, forecast.mean.as_slice()), (&vec![0, 1], [0.5, 0.5, 0.0, 0.25].as_slice()));
        let expected = Matrix::from_diagonal(&Vector::from_vec(vec![0.25, 4.0, 0.0, 0.25]));
        assert!((&forecast.covariance - expected).amax() < 1e-12);
        assert!(forecasts.get("a", &EpisodeId::Number(2)).is_none());
    }
    assert_rejected(&long.rejects, &[(4, "earlier row"), (5, "Did you mean `flow`"), (6, "negative")]);
}

#[test]
fn many_samples_give_their_moments_and_few_give_no_certainty() {
    let mut text = "device,episode,sample,channel,bias\na,lone,0,flow,1\n".to_owned();
    for (episode, samples) in [("many", 1000), ("two", 2)] {
        for sample in 0..samples {
            let sign = f64::from(sample % 2 * 2 - 1);
            text += &format!("a,{episode},{sample},flow,{}\n", 2.0 + 2.0 * sign);
            text += &format!("a,{episode},{sample},heat,{}\n", 5.0 * sign);
        }
    }
    let forecasts = load(&csv(&text)).unwrap();
    let [many, two] = ["many", "two"].map(|name| forecasts.get("a", &EpisodeId::Text(name.to_owned())).unwrap());
    assert!((&many.mean - Vector::from_vec(vec![1.0, 0.0, 0.0, 0.0])).amax() < 1e-12);
    let expected = Matrix::from_row_slice(2, 2, &[1.0, 0.5, 0.5, 0.25]).resize(4, 4, 0.0);
    assert!((&many.covariance - expected).amax() < 0.005);
    assert!(two.covariance.view((0, 0), (2, 2)).symmetric_eigenvalues().min() > 0.25);
    assert_rejected(&forecasts.rejects, &[(2, "one sample")]);
}

#[test]
fn a_table_without_a_spread_is_an_error() {
    let message = load(&csv("device,episode,channel,bias\na,1,flow,2\n")).err().unwrap().to_string();
    assert!(message.contains("no column `bias_sd`") && message.contains("`sample`"), "{message}");
}
