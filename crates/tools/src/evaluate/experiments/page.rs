//! The experiments' tables, in Markdown.

use super::metrics::{ExperimentMetrics, Experiments, Metric, ResultRow, without_repeats};
use super::plan::ResultTable;

const METRICS: [&str; 9] =
    ["Mean error", "Worst error", "Discounted error", "CVaR", "Return", "Recovered, %", "Gap", "Bound", "Coverage, %"];

fn spelled(metric: Metric, scale: f64, digits: usize) -> String {
    let value = format!("{:.digits$}", scale * metric.value);
    let value = value.strip_prefix('-').filter(|size| size.parse() == Ok(0.0)).unwrap_or(&value);
    format!("{value} ± {:.digits$}", scale * metric.standard_error)
}

fn cells(metrics: &ExperimentMetrics) -> Vec<String> {
    let errors = [metrics.mean_error, metrics.worst_error, metrics.discounted_error, metrics.cvar];
    let others = [
        spelled(metrics.total, 1.0, 1),
        spelled(metrics.recovered, 100.0, 0),
        spelled(metrics.gap, 1.0, 2),
        format!("{:.0}", metrics.bound),
        metrics.coverage.map_or_else(String::new, |coverage| spelled(coverage, 100.0, 0)),
    ];
    errors.iter().map(|&error| spelled(error, 1.0, 3)).chain(others).collect()
}

fn table(corner: &str, columns: &[&str], rows: impl Iterator<Item = (&'static str, Vec<String>)>) -> String {
    let lines: String = rows.map(|(name, cells)| format!("| {name} | {} |\n", cells.join(" | "))).collect();
    format!("| {corner} | {} |\n|---|{}\n{lines}", columns.join(" | "), "---|".repeat(columns.len()))
}

pub fn write(results: &Experiments) -> String {
    let of = |table: ResultTable, plant: &'static str| {
        results.rows.iter().filter(move |row| (row.table, row.plant) == (table, plant))
    };
    let methods = |plant: &'static str| {
        table("Method", &METRICS, of(ResultTable::Methods, plant).map(|row| (row.method, cells(&row.metrics))))
    };
    let scenarios = |cell: fn(&ExperimentMetrics) -> String| {
        let all = || of(ResultTable::Scenarios, "maze");
        let line = |variant: &'static str| {
            (variant, all().filter(|row| row.variant == variant).map(|row| cell(&row.metrics)).collect())
        };
        let lines = without_repeats(all().map(|row| row.variant)).into_iter().map(line);
        table("Scenario", &without_repeats(all().map(|row: &ResultRow| row.method)), lines)
    };
    let Experiments { seed, devices, episodes, .. } = results;
    let errors = scenarios(|metrics| spelled(metrics.mean_error, 1.0, 3));
    let recovered = scenarios(|metrics| spelled(metrics.recovered, 100.0, 0));
    let ablations = of(ResultTable::Ablations, "maze").map(|row| (row.variant, cells(&row.metrics)));
    let sections = [
        format!(
            "# Closed-loop results\n\n`undrift evaluate --experiments` wrote this page, with the seed {seed}. Each figure rests on {devices} devices of\n{episodes} episodes, and has its standard error. The manual's page on experiments defines them.\n"
        ),
        format!(
            "## The maze\n\n{}\n![Return by method](returns.svg)\n\n![Mean error through an episode](errors.svg)\n",
            methods("maze")
        ),
        format!("## The tanks\n\n{}", methods("tanks")),
        format!("## Mean error in the maze, by scenario\n\n{errors}"),
        format!("## CVaR, by scenario\n\n{}", scenarios(|metrics| spelled(metrics.cvar, 1.0, 2))),
        format!("## Return recovered, by scenario, in percent\n\n{recovered}"),
        format!("## Ablations of Bayes-FORL in the maze\n\n{}", table("Variant", &METRICS, ablations)),
    ];
    sections.join("\n")
}
