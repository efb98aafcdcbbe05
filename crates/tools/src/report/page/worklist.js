// The sensors to see to, the most urgent first.
"use strict";

// The gauge ends at so many tolerances; the style puts its tick at the first.
const GAUGE = 5;

const VIEWS = {
  attention: ["Sensors that need attention", (state) => state >= DUE],
  off: ["Also those that seem off, with no alarm", (state) => state >= OFF],
  all: ["All sensors", () => true],
};

function gauge({ size }) {
  if (size == null) return NOTHING;
  const bar = element("span", { style: `width: ${Math.min(100, (100 * size) / GAUGE)}%` });
  return [`${size.toFixed(1)}×`, element("span", { class: "gauge" }, bar)];
}

function exportWorklist(rows) {
  const time = (at) => (at == null || facts.axis !== "date" ? at : spellTime(at, "second"));
  const fields = {
    device: (sensor) => sensor.device.id,
    channel: (sensor) => sensor.channel.name,
    state: (sensor) => STATES[sensor.state].name,
    finding,
    bias: (sensor) => sensor.bias,
    bias_lo: (sensor) => sensor.low,
    bias_hi: (sensor) => sensor.high,
    tolerance: (sensor) => +sensor.channel.tolerance.toPrecision(6),
    gain: (sensor) => sensor.gain,
    since: (sensor) => time(sensor.since),
    due: (sensor) => time(sensor.due),
    corrected: (sensor) => Boolean(sensor.corrected),
  };
  downloadCsv("worklist.csv", [Object.keys(fields), ...rows.map((sensor) => Object.values(fields).map((field) => field(sensor)))]);
}

function worklist() {
  const table = new Table(
    [
      deviceColumn,
      channelColumn,
      { title: "Finding", style: "whole", value: (sensor) => -sensor.state, cell: (sensor) => [mark(sensor), ` ${finding(sensor)}`] },
      numberColumn("Bias", (sensor) => sensor.bias, signed, "How much too high it reads at its usual value, in its own units"),
      { title: `${confidence} interval`, style: "number", value: (sensor) => sensor.low, cell: ({ low, high }) => (low == null ? NOTHING : `${short(low)} to ${short(high)}`) },
      numberColumn("Tolerance", (sensor) => sensor.channel.tolerance, (tolerance) => `±${short(tolerance)}`),
      { title: "Error ÷ tolerance", style: "number", value: (sensor) => sensor.size, cell: gauge },
      { title: "Since", style: "whole", value: (sensor) => sensor.since, cell: (sensor) => spellTime(sensor.since) },
      { title: "Due", style: "whole", value: (sensor) => (sensor.state > DUE ? -Infinity : sensor.due), cell: whenDue },
      { title: "Data corrected", hint: "Whether its latest values are being corrected. The sensor itself is as it was", value: (sensor) => (sensor.corrected ? "yes" : "no") },
    ],
    { printsAll: true },
  );
  let view = "attention";
  const shown = element("p", { class: "printed" });
  const update = () => {
    table.empty = filter.words.length ? "No sensor in this list matches the filter. Choose “All sensors” to look further." : "No sensor is on this list.";
    shown.textContent = `${VIEWS[view][0]}${filter.words.length ? `, only those that match “${filter.words.join(" ")}”` : ""}.`;
    table.show(sensors.filter((sensor) => VIEWS[view][1](sensor.state) && filter.keeps(sensor)).sort(byUrgency));
  };
  filter.watch(update);
  const choose = (chosen) => [(view = chosen), update()];
  const controls = element(
    "div",
    { class: "controls" },
    choice("view", "Show", Object.entries(VIEWS).map(([value, [label]]) => [value, label]), choose),
    element("button", { id: "export", click: () => exportWorklist(table.rows) }, "Export as CSV"),
    element("button", { click: () => print() }, "Print"),
  );
  const help = aside("Bias and tolerance are in each sensor's own units. ", onScreen("Choose a sensor to see the evidence, or a heading to sort."));
  return section("worklist", "Worklist", help, controls, shown, table.node);
}
