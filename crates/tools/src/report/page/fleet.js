// The run's facts as devices and sensors, and the words for them.
"use strict";

const STATES = [
  { name: "healthy", label: "Healthy", marks: "··" },
  { name: "unjudged", label: "Not judged", marks: "??" },
  { name: "off", label: "Seems biased, no alarm", marks: "−+" },
  { name: "due", label: "Creeping to its tolerance", marks: "▽△" },
  { name: "suspect", label: "Suspect, not corrected", marks: "◆◆" },
  { name: "drift", label: "Drift alarm", marks: "▼▲" },
  { name: "stuck", label: "Stuck", marks: "■■" },
];
const [HEALTHY, UNJUDGED, OFF, DUE, SUSPECT, DRIFT, STUCK] = STATES.keys();

const WHYS = [
  ["The evidence is too weak", "A bias past the tolerance can be neither shown nor ruled out. A check by hand, given as an anchor, settles it."],
  ["No episode has ended yet", "The first verdict comes when one does."],
  ["Training could not judge the channel", "Its values are passed through."],
  ["The machine is unlike the reference", "No drift explains what it does. Inspect the machine; if this is normal for it, train on logs that include it."],
  ["The sensor gave few or no values", "They are missing at the end of the logs. Check its connection and the logger."],
];

const channels = facts.basis.channels;
const confidence = percent(facts.basis.interval);

const devices = facts.devices.map(([name, episodes, rows, late, lastEnd, changedSince, fields], place) => {
  const device = { name: name === "" ? "(the device)" : name, id: name, place, episodes, rows, late, lastEnd, changedSince };
  device.sensors = fields.map(([state, bias, low, high, gain, missing = 0, unjudged = 0, corrected = 0, why = 0, since = null, due = null], column) => {
    const channel = channels[column];
    // The largest error within two sigmas of the usual value, in tolerances.
    const size = bias == null ? null : (Math.abs(bias) + 2 * channel.sigma * Math.abs(gain - 1)) / channel.tolerance;
    const times = state === UNJUDGED ? { since: null, healthyAt: since } : { since, due };
    return { device, channel, number: place * channels.length + column, state, bias, low, high, size, gain, missing, unjudged, corrected, why, ...times };
  });
  return device;
});
const sensors = devices.flatMap((device) => device.sensors);

const byUrgency = (a, b) => b.state - a.state || (a.due ?? 0) - (b.due ?? 0) || b.size - a.size;

function spellTime(at, unit = "minute") {
  if (at == null) return NOTHING;
  if (facts.axis === "episode") return `episode ${at}`;
  const date = new Date(1000 * at);
  if (facts.axis === "number" || Number.isNaN(date.getTime())) return String(+at.toPrecision(15));
  return date.toISOString().replace("T", " ").slice(0, { day: -14, minute: -8, second: -5 }[unit]);
}

const timeline = { isDated: facts.axis === "date", isWhole: facts.axis === "episode", spell: (at) => spellTime(at, "second"), tick: (at) => short(at, 15) };

function mark(sensor, attributes = {}) {
  const { name, marks } = STATES[sensor.state];
  return element(attributes.href ? "a" : "span", { class: `mark ${name}`, ...attributes }, marks[sensor.bias < 0 ? 0 : 1]);
}

function finding({ state, bias, size, why }) {
  const side = bias < 0 ? "low" : "high";
  // An alarm clears only once the bias has stayed well within the tolerance.
  if (state === DRIFT && size < 1) return "Was past tolerance";
  return ["Healthy", WHYS[why][0], `Seems ${side}, no alarm`, `Creeping ${side}`, `Suspect: may read ${side}`, `Reads too ${side}`, "Stuck on one value"][state];
}

function whenDue(sensor) {
  if (sensor.state > DUE) return "now";
  if (sensor.state < DUE) return NOTHING;
  return sensor.due == null ? "soon" : spellTime(sensor.due, sensor.due - sensor.device.lastEnd > 3 * 86400 ? "day" : "minute");
}

const address = (sensor) => `#sensor-${sensor.number}`;
const deviceColumn = nameColumn("Device", (sensor) => sensor.device.name);
const channelColumn = nameColumn("Sensor", (sensor) => sensor.channel.name, (sensor) => element("a", { href: address(sensor) }, sensor.channel.name));

// Every word of the filter must be in the device's name or in the channel's.
const filter = {
  words: [],
  listeners: [],
  set(text) {
    this.words = text.toLowerCase().split(/\s+/).filter(Boolean);
    this.listeners.forEach((listener) => listener());
  },
  watch(listener) {
    this.listeners.push(listener);
    listener();
  },
  keeps({ device, channel }) {
    return this.words.every((word) => device.name.toLowerCase().includes(word) || channel.name.toLowerCase().includes(word));
  },
};
