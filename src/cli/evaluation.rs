//! What `evaluate` found, in words.

use super::print::{MOST_LISTED, count, table};
use undrift_tools::evaluate::report::Evaluation;
use undrift_tools::evaluate::scores::TrialMetrics;

const HEADER: [&str; 8] = ["channel", "drift", "error removed", "harm", "coverage", "false alarms", "caught", "delay"];

fn row(channel: &str, family: &str, metrics: &TrialMetrics) -> [String; 8] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let percent =
        |share: Option<f64>, digits: usize| or_dash(share.map(|share| format!("{:.digits$}%", 100.0 * share)));
    let delay = metrics.delay_episodes.zip(metrics.delay_rows);
    [
        channel.to_owned(),
        family.replace('_', " "),
        percent(metrics.error_removed, 0),
        or_dash(metrics.harm.map(|harm| format!("{harm:.3}"))),
        percent(metrics.coverage, 0),
        percent(metrics.false_alarms, 1),
        or_dash(
            metrics.caught.map(|share| format!("{:.0} of {}", share * metrics.incidents as f64, metrics.incidents)),
        ),
        or_dash(delay.map(|(episodes, rows)| format!("{episodes:.1} episodes ({})", count(rows as u64, "row")))),
    ]
}

/// A table of each event over all channels, with the channel that was harmed most.
fn events(report: &Evaluation) -> String {
    let rows = report.events.iter().enumerate().map(|(place, all)| {
        let harms = report.channels.iter().filter_map(|channel| Some((&channel.name, channel.events[place].harm?)));
        let worst = harms.filter(|(_, harm)| *harm > 0.0).max_by(|a, b| a.1.total_cmp(&b.1));
        [
            Some(<&str>::from(all.event).to_owned()),
            all.harm.map(|harm| format!("{harm:.3}")),
            all.false_alarms.map(|share| format!("{:.1}%", 100.0 * share)),
            worst.map(|(name, harm)| format!("{name} ({harm:.3})")),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    });
    format!(
        "\nEvents in which every sensor is right, in a third of each device's rows:\n\n{}",
        table(["event", "harm", "false alarms", "most harmed"], rows)
    )
}

pub fn in_words(report: &Evaluation) -> String {
    let rows = count(report.rows_used as u64, "row");
    let devices = count(report.devices_used as u64, "device");
    let used = format!("{rows} of {devices}, in {}", count(report.episodes_used as u64, "episode"));
    let mut text = match report.rows == report.rows_used as u64 {
        true => format!("Put drift on {used}"),
        false => {
            let rows = count(report.rows, "row");
            let devices = count(report.devices as u64, "device");
            format!("Read {rows} of {devices}, and put drift on a sample: {used}")
        }
    };
    text += &if report.copies > 1 { format!(", {} times over.\n\n", report.copies) } else { ".\n\n".to_owned() };
    let own = report.channels.iter().take(MOST_LISTED).map(|channel| (channel.name.as_str(), &channel.families));
    let rows = own.chain([("all channels", &report.families)]).flat_map(|(name, families)| {
        let named = std::iter::once(name).chain(std::iter::repeat("")).zip(families);
        named.map(|(name, each)| row(name, each.family.into(), &each.metrics))
    });
    text += &table(HEADER, rows);
    if report.channels.len() > MOST_LISTED {
        text += &format!("  The first {MOST_LISTED} channels are shown; --json lists all.\n");
    }
    text += &events(report);
    text += &format!(
        "\nHarm is the error put on healthy values, in sigmas. Coverage should be near {:.0}%. False alarms are a share of the healthy episodes. The delay is the median, from passing the tolerance to the alarm.\n\n",
        100.0 * report.interval
    );
    report.warnings.iter().for_each(|warning| text += &format!("Warning: {warning}\n"));
    text + &format!("\nVerdict: {}\n", report.verdict)
}
