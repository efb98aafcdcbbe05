//! The experiments' plots, as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;

use super::metrics::{Experiments, ResultRow};
use super::plan::ResultTable;
use undrift_core::error::{Error, Result};

const FONT: (&str, u32) = ("sans-serif", 16);
/// The methods whose errors are drawn, in colours that differ in lightness too.
const DRAWN: [(&str, RGBColor); 6] = [
    ("No correction", RGBColor(170, 170, 170)),
    ("Prior only", RGBColor(230, 159, 0)),
    ("Closest match", RGBColor(204, 121, 167)),
    ("AFORL", RGBColor(0, 158, 115)),
    ("Bayes-FORL", RGBColor(86, 180, 233)),
    ("undrift", RGBColor(0, 0, 0)),
];
/// A curve has a point for one row in this many.
const STRIDE: usize = 4;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = std::result::Result<(), Box<dyn std::error::Error>>;

fn svg(draw: impl FnOnce(&Area<'_>) -> Drawn) -> Result<String> {
    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, (760, 400)).into_drawing_area();
    let drawn = area.fill(&WHITE).map_err(Into::into).and_then(|()| draw(&area)).and_then(|()| Ok(area.present()?));
    drop(area);
    drawn.map(|()| text).map_err(|cause| Error::failure(format!("a plot could not be drawn: {cause}")))
}

fn in_the_maze(results: &Experiments) -> Vec<&ResultRow> {
    results.rows.iter().filter(|row| row.table == ResultTable::Methods && row.plant == "maze").collect()
}

pub fn errors(results: &Experiments) -> Result<String> {
    let rows = in_the_maze(results);
    let curve = |&(name, colour): &(&'static str, RGBColor)| {
        Some((name, colour, &rows.iter().find(|row| row.method == name)?.metrics.curve))
    };
    let curves: Vec<_> = DRAWN.iter().filter_map(curve).collect();
    let length = rows[0].metrics.curve.len();
    let top = curves.iter().flat_map(|curve| curve.2).copied().fold(0.0, f64::max);
    svg(|area| {
        let mut builder = ChartBuilder::on(area);
        builder.margin(15).x_label_area_size(45).y_label_area_size(55);
        let mut chart = builder.build_cartesian_2d(0..length * 13 / 10, 0.0..1.05 * top)?;
        let label = |row: &usize| if *row <= length { row.to_string() } else { String::new() };
        chart
            .configure_mesh()
            .disable_mesh()
            .x_label_formatter(&label)
            .x_desc("Row of the episode")
            .y_desc("Mean error, in sigmas")
            .label_style(FONT)
            .draw()?;
        for (name, colour, curve) in curves {
            let points = curve.iter().copied().enumerate().step_by(STRIDE);
            let series = chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(3)));
        }
        Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).label_font(FONT).draw()?)
    })
}

pub fn returns(results: &Experiments) -> Result<String> {
    let rows: Vec<&ResultRow> = in_the_maze(results).into_iter().rev().collect();
    let top = rows.iter().map(|row| row.metrics.total.value + row.metrics.total.standard_error).fold(1.0, f64::max);
    svg(|area| {
        let mut builder = ChartBuilder::on(area);
        let places = (0..rows.len() - 1).into_segmented();
        builder.margin(15).x_label_area_size(45).y_label_area_size(180);
        let mut chart = builder.build_cartesian_2d(0.0..1.05 * top, places)?;
        let name = |place: &SegmentValue<usize>| match place {
            SegmentValue::CenterOf(at) => rows.get(*at).map_or("", |row| row.method).to_owned(),
            _ => String::new(),
        };
        let about = "Goals reached in an episode, with the standard error";
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(rows.len())
            .y_label_formatter(&name)
            .x_desc(about)
            .label_style(FONT)
            .draw()?;
        let bar = |(at, row): (usize, &&ResultRow)| {
            let (value, error) = (row.metrics.total.value, row.metrics.total.standard_error);
            ErrorBar::new_horizontal(SegmentValue::CenterOf(at), value - error, value, value + error, BLACK.filled(), 8)
        };
        Ok(chart.draw_series(rows.iter().enumerate().map(bar)).map(drop)?)
    })
}
