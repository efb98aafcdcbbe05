// One sensor's evidence.
"use strict";

// A break is longer than so many usual steps between episodes, and than this share of the whole.
const BREAK_STEPS = 10;
const BREAK_SHARE = 0.1;

async function unpack(sensor) {
  const block = facts.blocks.find(({ sensors }) => sensors.includes(sensor.number));
  if (!block) return null;
  const bytes = Uint8Array.from(atob(block.packed), (letter) => letter.charCodeAt(0));
  const all = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw"))).json();
  return all[block.sensors.indexOf(sensor.number)];
}

function fromSteps(steps) {
  let total = 0;
  return steps.map((step) => (total += step));
}

function inWords(sensor) {
  const { state, bias, low, high, gain, channel, since, device } = sensor;
  const tolerance = `the tolerance is ±${short(channel.tolerance)}`;
  const estimate = bias == null ? "" : `At its usual value of ${short(channel.mean, 4)}, its bias is ${signed(bias)} (${confidence} interval: ${short(low)} to ${short(high)}); ${tolerance}. Its gain is ${short(gain, 4)}.`;
  const sentences = [
    `${finding(sensor)}${since == null ? "" : `, since ${spellTime(since)}`}.`,
    state === DUE && `It is forecast to pass its tolerance ${sensor.due == null ? "soon" : `by about ${whenDue(sensor)}`}.`,
    state === DRIFT && sensor.size < 1 && "It now seems within it, but not yet clearly enough for the alarm to clear.",
    state === DRIFT && "Check it, and recalibrate or replace it.",
    state === SUSPECT && "It may be the sensor or the machine. Check both, and answer with the anchor “confirmed” or “not_drift”.",
    state === STUCK && "Check the sensor, its wiring and the logger.",
    sensor.healthyAt != null && `It was last found healthy at ${spellTime(sensor.healthyAt)}.`,
    state === UNJUDGED && explanation(sensor),
  ];
  const handling = sensor.corrected ? "Its values are being corrected." : channel.corrects ? "Its values are being left as they are." : "The channel is only monitored, and never corrected.";
  return [
    element("p", { class: "lead" }, mark(sensor), " ", sentences.filter(Boolean).join(" ")),
    paragraph(`${estimate} ${handling}`),
    state !== UNJUDGED && channel.caveat && notice(`In training: ${channel.caveat}.`),
    device.changedSince != null && notice(`Since ${spellTime(device.changedSince)} the machine is unlike the reference, so its values pass through.`),
  ];
}

// A line across a long break in the logs would claim to know what happened in it, so each gets an empty point.
function withBreaks(detail) {
  const times = fromSteps(detail.episodes);
  const steps = detail.episodes.slice(1).sort((a, b) => a - b);
  const long = Math.max(BREAK_STEPS * steps[steps.length >> 1], BREAK_SHARE * (times.at(-1) - times[0]));
  const spread = (values, filler = () => null) => values.flatMap((value, at) => (at > 0 && detail.episodes[at] > long ? [filler(at), value] : [value]));
  const bands = Object.fromEntries(["bias", "gain", "forecast"].map((name) => [name, detail[name].map((values) => spread(values))]));
  return { ...detail, ...bands, verdicts: spread(detail.verdicts), xs: spread(times, (at) => (times[at - 1] + times[at]) / 2) };
}

function calibrationCharts(sensor, detail, marks) {
  const { xs } = detail;
  const isAhead = sensor.due != null && xs.length > 0 && sensor.due > xs.at(-1);
  const reach = [...xs, ...marks.map(({ x }) => x), ...(isAhead ? [sensor.due] : [])];
  const ends = [...new Set([Math.min(...reach), Math.max(...reach)])];
  const level = (label, value) => ({ label, look: "limit", xs: ends, ys: ends.map(() => value) });
  const estimate = (label, [ys, lows, highs]) => [
    { label: `${confidence} interval`, look: "band", xs, ys: lows, highs },
    { label, look: "main", xs, ys },
  ];
  const checks = detail.events.filter((event) => event.bias != null);
  const { tolerance } = sensor.channel;
  const bias = [
    ...estimate("bias", detail.bias),
    { label: "forecast before the episode", look: "second", xs, ys: detail.forecast[0] },
    level("tolerance", tolerance),
    level(null, -tolerance),
    { label: "expected course", look: "ahead", xs: isAhead ? [xs.at(-1), sensor.due] : [], ys: isAhead ? [detail.bias[0].at(-1), sensor.bias < 0 ? -tolerance : tolerance] : [] },
    { label: "not judged", look: "hollow", xs, ys: detail.bias[0].map((y, place) => (["healthy", "drifted", "suspect"].includes(detail.verdicts[place]) ? null : y)) },
    { label: "anchor", look: "solid", xs: checks.map(({ at }) => at), ys: checks.map((check) => check.bias) },
  ];
  return [
    chart("Bias, at the end of each episode", timeline, bias, { marks, height: 280 }),
    detail.episodeStride > 1 && aside(`Of each ${detail.episodeStride} episodes, the one with the largest bias is drawn.`),
    chart("Gain", timeline, [...estimate("gain", detail.gain), level("exact", 1)], { height: 190, format: (gain) => short(gain, 4) }),
  ];
}

// The rows are drawn evenly, since the breaks between episodes would otherwise take most of the width.
function valuesChart(detail) {
  const times = fromSteps(detail.rows);
  const xs = [...times.keys()];
  const spell = (unit) => (x) => (times[x] == null ? "" : facts.axis === "episode" ? `row ${whole(times[x])}` : spellTime(times[x], unit));
  const tick = (x) => (facts.axis === "date" ? spell("minute")(x).split(" ").reverse().join("\n") : spell()(x));
  const readings = detail.events.filter((event) => event.reference != null && event.at >= times[0] && event.at <= times.at(-1));
  const raw = detail.corrected.map((value, row) => (value == null || detail.errors[row] == null ? null : value + detail.errors[row]));
  const isChanged = detail.errors.some(Boolean);
  const series = [
    { label: "raw", look: "thin", xs, ys: isChanged ? raw : [] },
    { label: isChanged ? "corrected" : "raw, and unchanged", look: "values", xs, ys: detail.corrected },
    { label: "true reading", look: "solid", xs: readings.map(({ at }) => times.findIndex((time) => time >= at)), ys: readings.map(({ reference }) => reference) },
  ];
  return [
    chart("Raw beside corrected values", { spell: spell("second"), tick, isWhole: true, space: 110 }, series, { height: 260, format: (value, digits = 6) => short(value, digits) }),
    aside(detail.rowStride > 1 ? `One row in ${whole(detail.rowStride)} is drawn. ` : "", "Breaks in time are closed up, and times are UTC. ", onScreen("Drag across a chart to zoom, and double-click to go back.")),
  ];
}

function evidence(sensor, detail) {
  const events = detail.events.map((event, place) => ({ ...event, label: String(place + 1) }));
  const columns = [
    numberColumn("Mark", (event) => +event.label),
    { title: "When", style: "whole", value: (event) => event.at, cell: (event) => spellTime(event.at) },
    { title: "Event", style: "whole", value: ({ what, kind }) => (what === "anchor" ? `anchor: ${words(kind)}` : `${words(kind)} alarm ${what}`) },
    { title: "Message", value: (event) => event.text },
  ];
  return [
    detail.episodes.length && sensor.channel.estimated ? calibrationCharts(sensor, withBreaks(detail), events.map(({ at, label }) => ({ x: at, label }))) : null,
    valuesChart(detail),
    element("h3", {}, "Alarms and anchors"),
    new Table(columns, { printsAll: true }).show(events.reverse()).node,
    detail.earlierEvents > 0 && aside(`${count(detail.earlierEvents, "earlier event")} are left out.`),
  ];
}

async function sensorView(sensor) {
  const { device, channel } = sensor;
  const detail = await unpack(sensor);
  const sibling = (other) => element("a", { href: address(other), "aria-current": other === sensor ? "page" : null }, mark(other), other.channel.name);
  const command = element("code", {}, "undrift report DIR --devices NAME");
  return element(
    "div",
    {},
    element("nav", {}, element("a", { href: "#", id: "back" }, "← Back to the fleet")),
    element("h1", { tabindex: -1, style: "outline: none" }, `${device.name}: ${channel.name}`),
    inWords(sensor),
    element("p", { class: "key siblings" }, device.sensors.map(sibling)),
    detail ? evidence(sensor, detail) : notice("This file had room only for the charts of more urgent sensors. For this device's, run ", command, "."),
  );
}
