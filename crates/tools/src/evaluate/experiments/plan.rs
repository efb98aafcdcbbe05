//! Which method is tried on which scenario, and in which table the result goes.

use super::baselines::DriftSource;
use super::contenders::{Contender, Training};
use super::drifts::{Gains, PriorKind, Process, Scenario};
use super::papers::Options;
use undrift_core::estimate::particles::settings::PointEstimate;

pub const NONE: Contender = Contender::Fixed(DriftSource::Nothing);
pub const ORACLE: Contender = Contender::Fixed(DriftSource::Truth);
const BAYES_FORL: Contender = Contender::BayesForl(Training::BayesForl, Options::USUAL);

/// Each method's name, and whether it is tried on every scenario or only on the usual one.
const METHODS: [(&str, Contender, bool); 13] = [
    ("No correction", NONE, true),
    ("Oracle", ORACLE, false),
    ("Prior only", Contender::Fixed(DriftSource::Prior), true),
    ("Closest match", Contender::ClosestMatch, true),
    ("Online regression", Contender::Regression, false),
    ("Recurrent network", Contender::Recurrent, false),
    ("AFORL", Contender::Aforl, true),
    ("Bayes-FORL", BAYES_FORL, true),
    ("undrift's aforl, given the prior", Contender::Undrift(Training::Aforl, true), false),
    ("undrift's bayes_forl, given the prior", Contender::Undrift(Training::BayesForl, true), false),
    ("undrift, linear", Contender::Undrift(Training::Linear, false), false),
    ("undrift", Contender::Undrift(Training::Default, false), true),
    ("undrift, given the prior", Contender::Undrift(Training::Default, true), true),
];

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ResultTable {
    Methods,
    Scenarios,
    Ablations,
}

#[derive(Clone, Copy)]
pub struct PlanEntry {
    pub table: ResultTable,
    pub method: &'static str,
    /// What differs from the usual scenario, or from the usual Bayes-FORL.
    pub variant: &'static str,
    pub contender: Contender,
    pub scenario: Scenario,
}

pub fn methods() -> Vec<PlanEntry> {
    let (table, scenario) = (ResultTable::Methods, Scenario::USUAL);
    METHODS.map(|(method, contender, _)| PlanEntry { table, method, variant: "", contender, scenario }).to_vec()
}

pub fn scenarios() -> Vec<PlanEntry> {
    let usual = Scenario::USUAL;
    let scenarios = [
        ("VAR", usual),
        ("Factor", Scenario { process: Process::Factor, ..usual }),
        ("Shocks", Scenario { process: Process::Shocks, ..usual }),
        ("Independent", Scenario { process: Process::Independent, ..usual }),
        ("Regimes", Scenario { process: Process::Regimes, ..usual }),
        ("Uniform gains", Scenario { gains: Gains::Uniform, ..usual }),
        ("Subset of gains", Scenario { gains: Gains::Subset, ..usual }),
        ("Oracle prior", Scenario { prior: PriorKind::Oracle, ..usual }),
        ("Uninformative prior", Scenario { prior: PriorKind::Uninformative, ..usual }),
    ];
    let table = ResultTable::Scenarios;
    let entries = |(variant, scenario)| {
        let tried = METHODS.into_iter().filter(|&(.., on_every_scenario)| on_every_scenario);
        tried.map(move |(method, contender, _)| PlanEntry { table, method, variant, contender, scenario })
    };
    scenarios.into_iter().flat_map(entries).collect()
}

pub fn ablations() -> Vec<PlanEntry> {
    let usual = Scenario::USUAL;
    let shocks = Scenario { process: Process::Shocks, ..Scenario::USUAL };
    let factor = Scenario { process: Process::Factor, ..usual };
    let with = |options: Options| Contender::BayesForl(Training::BayesForl, options);
    let trained = |training: Training| Contender::BayesForl(training, Options::USUAL);
    let unsafe_one = Options { safety: 0.0, ..Options::USUAL };
    let variants = [
        ("As usual", BAYES_FORL, usual),
        ("Window of 5", trained(Training::Window(5)), usual),
        ("Window of 55", trained(Training::Window(55)), usual),
        ("Raw features", trained(Training::RawFeatures), usual),
        ("32 particles", with(Options { particles: 32, ..Options::USUAL }), usual),
        ("1,024 particles", with(Options { particles: 1024, ..Options::USUAL }), usual),
        ("No tempering", with(Options { tempered: false, ..Options::USUAL }), usual),
        ("No tempering, no moves", with(Options { tempered: false, moves: 0, ..Options::USUAL }), usual),
        ("MAP output", with(Options { output: PointEstimate::Map, ..Options::USUAL }), usual),
        ("Shocks, as usual", BAYES_FORL, shocks),
        ("Shocks, no prior mixing", with(unsafe_one), shocks),
        ("The same, truncated at 90%", with(Options { truncation: Some(0.9), ..unsafe_one }), shocks),
        ("The same, truncated at 50%", with(Options { truncation: Some(0.5), ..unsafe_one }), shocks),
        ("Factor, joint prior", BAYES_FORL, factor),
        ("Factor, prior for each channel", BAYES_FORL, Scenario { prior: PriorKind::PerChannel, ..factor }),
    ];
    let table = ResultTable::Ablations;
    let method = "Bayes-FORL";
    variants.map(|(variant, contender, scenario)| PlanEntry { table, method, variant, contender, scenario }).to_vec()
}
