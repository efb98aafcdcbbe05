// Devices by channels, with a mark for each sensor.
"use strict";

const MAP_ROWS = 20;
// About as many marks as are worth a page.
const MAP_MARKS = 1200;

function mapTable(rows, columns) {
  const heading = (name, scope) => element("th", { scope, title: name }, element("span", {}, name));
  const cell = (sensor) => {
    const bias = sensor.state >= OFF ? `, bias ${signed(sensor.bias)}` : "";
    const title = `${sensor.device.name}, ${sensor.channel.name}: ${finding(sensor)}${bias}`;
    return element("td", {}, mark(sensor, { href: address(sensor), title, "aria-label": title }));
  };
  const line = (device) => element("tr", {}, heading(device.name, "row"), columns.map((column) => cell(device.sensors[column])));
  const head = element("thead", {}, element("tr", {}, element("td", {}), columns.map((column) => heading(channels[column].name, "col"))));
  return element("table", { class: "map" }, head, element("tbody", {}, rows.map(line)));
}

function fleetMap() {
  let [order, columns] = ["urgency", []];
  const render = (rows) => {
    const parts = Array.from({ length: Math.ceil(rows.length / MAP_ROWS) }, (_, part) => rows.slice(part * MAP_ROWS, (part + 1) * MAP_ROWS));
    return element("div", { class: "maps" }, parts.map((part) => mapTable(part, columns)));
  };
  const pager = new Pager(MAP_ROWS * Math.min(3, Math.ceil(MAP_MARKS / MAP_ROWS / channels.length)), "No sensor matches the filter.", render);
  const update = () => {
    const kept = sensors.filter((sensor) => filter.keeps(sensor));
    const rows = [...new Set(kept.map((sensor) => sensor.device))];
    columns = [...new Set(kept.map((sensor) => sensor.number % channels.length))].sort((a, b) => a - b);
    pager.show(order === "name" ? rows.sort((a, b) => names.compare(a.name, b.name)) : rows);
  };
  filter.watch(update);
  const entry = (state) => {
    const signs = new Set(STATES[state].marks).size > 1 ? [1, -1] : [1];
    return element("span", {}, signs.map((bias) => [mark({ state, bias }), " "]), `${STATES[state].label}: ${whole(facts.states[state])}`);
  };
  const choose = (chosen) => [(order = chosen), update()];
  return section(
    "map",
    "Fleet map",
    element("p", { class: "key" }, [...STATES.keys()].reverse().map(entry)),
    element("div", { class: "controls" }, choice("order", "Order", [["urgency", "By urgency"], ["name", "By name"]], choose)),
    pager.node,
  );
}
