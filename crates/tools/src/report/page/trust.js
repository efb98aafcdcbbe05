// How far the findings can be trusted: what was not judged, the data's quality, and the intervals' coverage.
"use strict";

// A share is said to fall short only beyond so many standard errors, and so much.
const SHORTFALL_ERRORS = 2;
const LEAST_SHORTFALL = 0.03;
const FEWEST_TRIES = 10;

const hundredths = (value) => (value ? `${value.toFixed(1)}%` : NOTHING);

function explanation({ why, channel }) {
  const caveat = channel.caveat ? ` In training: ${channel.caveat}.` : "";
  return WHYS[why][1] + caveat;
}

function filteredTable(columns, rows, empty) {
  const table = new Table(columns, { pageRows: 10 });
  filter.watch(() => Object.assign(table, { empty: rows.length ? "None matches the filter." : empty }).show(rows.filter((row) => filter.keeps(row))));
  return table.node;
}

function byChannel(field, weight) {
  const sums = channels.map(() => [0, 0]);
  for (const sensor of sensors) {
    const sum = sums[sensor.number % channels.length];
    [sum[0], sum[1]] = [sum[0] + sensor[field] * sensor.device[weight], sum[1] + sensor.device[weight]];
  }
  return sums.map(([part, all]) => (all ? part / all : 0));
}

function unjudged() {
  const open = sensors.filter((sensor) => sensor.state === UNJUDGED);
  const reason = ([title, remedy], why) => {
    const number = open.filter((sensor) => sensor.why === why).length;
    return number > 0 && element("li", {}, element("b", {}, `${title}: ${count(number, "sensor")}. `), remedy);
  };
  const columns = [
    deviceColumn,
    channelColumn,
    { title: "Why", value: finding },
    { title: "The bias may be", style: "number", value: (sensor) => sensor.size, cell: ({ low, high }) => (low == null ? NOTHING : `${short(low)} to ${short(high)}`) },
    numberColumn("Tolerance", (sensor) => sensor.channel.tolerance, (tolerance) => `±${short(tolerance)}`),
    { title: "Last found healthy", style: "whole", value: (sensor) => sensor.healthyAt, cell: (sensor) => spellTime(sensor.healthyAt) },
    numberColumn("Episodes not judged", (sensor) => sensor.unjudged, hundredths),
  ];
  const shares = byChannel("unjudged", "episodes");
  const rows = channels.map((channel, place) => ({ ...channel, unjudged: shares[place] })).filter((row) => row.unjudged || row.caveat || !row.corrects);
  const note = (row) => row.caveat ?? (row.corrects ? "" : "only monitored, as set");
  const overall = [nameColumn("Channel", (row) => row.name), numberColumn("Episodes not judged", (row) => row.unjudged, hundredths), ...(rows.some(note) ? [{ title: "Note", value: note }] : [])];
  return section(
    "unjudged",
    "What could not be judged",
    open.length > 0 && [paragraph("These sensors have no verdict in their latest episode, so having no alarm says little about them."), element("ul", {}, WHYS.map(reason))],
    filteredTable(columns, open, "Every sensor has a verdict in its latest episode."),
    rows.length > 0 && [element("h3", {}, "Over the whole run"), new Table(overall).show(rows.sort((a, b) => b.unjudged - a.unjudged)).node],
  );
}

function quality() {
  const { summary } = facts;
  const { anchors_used: used, anchors_waiting: waiting, anchors_rejected: refused, rejections } = summary.facts;
  const missingWords = Object.entries(summary.missing_values).sort((a, b) => b[1] - a[1]).map(([word, number]) => `“${word}” ${whole(number)}`);
  const lines = [
    `${count(summary.rows_in, "row")} came in: ${whole(summary.rows_out)} were written, ${whole(summary.rows_rejected)} rejected and ${whole(summary.rows_skipped)} skipped. ${whole(summary.rows_changed)} had a value corrected.`,
    summary.rows_late > 0 && `${count(summary.rows_late, "row")} came late, and so were not learned from.`,
    summary.non_finite_values > 0 && `${count(summary.non_finite_values, "value")} were NaN, infinite or not valid, and count as missing.`,
    missingWords.length > 0 && `Read as missing: ${missingWords.join(", ")}.`,
    summary.off_pace_share >= 0.005 && `${percent(summary.off_pace_share)} of the rows came at another pace than the reference's, which may weaken the evidence.`,
    used + waiting + refused > 0 && `Anchors: ${whole(used)} taken, ${whole(waiting)} waiting for rows, ${whole(refused)} rejected.`,
    ...[...(facts.flaws ? [] : summary.rejections), ...rejections].map((reason) => `Rejected: ${reason}`),
  ];
  const flaws = Object.values(facts.flaws ?? {}).sort((a, b) => b[0] - a[0]);
  const flawColumns = [numberColumn("Rows", (flaw) => flaw[0]), { title: "The first of them", value: (flaw) => flaw[1] }];
  const gaps = sensors.filter((sensor) => sensor.missing).sort((a, b) => b.missing - a.missing);
  const gapColumns = [deviceColumn, channelColumn, numberColumn("Missing", (sensor) => sensor.missing, hundredths), numberColumn("Of rows", (sensor) => sensor.device.rows)];
  return section(
    "quality",
    "Data quality",
    facts.isSelection && aside("The counts of rows are of the whole run."),
    element("ul", {}, lines.filter(Boolean).map((line) => element("li", {}, line))),
    flaws.length > 0 && [element("h3", {}, "Rejected rows"), new Table(flawColumns, { pageRows: 10 }).show(flaws).node],
    element("h3", {}, "Missing values"),
    filteredTable(gapColumns, gaps, "No sensor's value is missing."),
  );
}

function judged(held, tried, claimed) {
  const allowed = Math.max(LEAST_SHORTFALL, SHORTFALL_ERRORS * Math.sqrt((claimed * (1 - claimed)) / tried));
  const verdict = held / tried < claimed - allowed ? "That falls short, so allow for more error than is shown" : tried < FEWEST_TRIES ? "That is too few to tell" : held / tried > claimed + allowed ? "That is more than enough" : "That is in line with it";
  return `${whole(held)} of ${whole(tried)} (${percent(held / tried)}), against a claim of ${percent(claimed)}. ${verdict}.`;
}

function coverage() {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const { stretches, coverages } = facts;
  const [episodes, held] = [sum(stretches.map((one) => one.episodes)), sum(stretches.map((one) => one.held))];
  const [checks, confirmed] = [0, 1].map((end) => sum(coverages.map((one) => one.checks[end])));
  const xs = [...new Set(stretches.map((one) => one.until))];
  const shareAt = (x) => ["held", "episodes"].map((field) => sum(stretches.filter((one) => one.until === x).map((one) => one[field]))).reduce((a, b) => a / b);
  const series = [
    { label: "held", look: "main", xs, ys: xs.map(shareAt) },
    { label: "claimed", look: "limit", xs, ys: xs.map(() => facts.basis.coverage) },
  ];
  const score = (title, field, hint) => {
    const value = (row) => (row[field][0] ? row[field][1] / row[field][0] : null);
    return { title, hint, style: "number", value, cell: (row) => (row[field][0] ? `${percent(value(row))} of ${whole(row[field][0])}` : NOTHING) };
  };
  const columns = [
    nameColumn("Channel", (row) => row.name),
    score(`Estimates in the forecast's ${confidence} interval`, "forecast"),
    score("Estimates in the conformal interval", "conformal"),
    ...(checks ? [score(`Checks in the ${confidence} interval`, "checks")] : []),
  ];
  const noChecks = facts.basis.hindsight
    ? "hindsight has seen the anchors, so they are no test."
    : "unknown. Only a check by hand can tell: give its result to the run as a “measured” anchor.";
  return section(
    "coverage",
    "Have the intervals been covering?",
    aside(`A ${confidence} interval should hold the true bias that often. This shows how far to trust those above.`),
    paragraph(element("b", {}, "Against the truth: "), checks ? `the interval from before a check held the bias that it found in ${judged(confirmed, checks, facts.basis.interval)}` : noChecks),
    paragraph(
      element("b", {}, "Against the forecasts: "),
      episodes ? `an episode's estimate lay in the set that was forecast for it in ${judged(held, episodes, facts.basis.coverage)}` : "too few episodes have been seen for the forecasts to have bounds.",
    ),
    xs.length > 1 && chart("Episodes within their forecast set", timeline, series, { height: 200, range: [0, 1.02], format: (share) => percent(share) }),
    new Table(columns).show(channels.map(({ name }, place) => ({ name, ...coverages[place] }))).node,
  );
}
