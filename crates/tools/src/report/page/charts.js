// Charts. Each series has a line or a mark of its own, so that none depends on colour.
"use strict";

const INK = "#1b2229";
const LOOKS = {
  main: { stroke: "#0b5394", width: 2 },
  values: { stroke: "#0b5394", width: 1.2 },
  band: { fill: "rgba(11, 83, 148, 0.18)" },
  second: { stroke: "#c76a00", width: 1.5, dash: [6, 4] },
  thin: { stroke: "#c76a00", width: 1.2, dash: [3, 2] },
  limit: { stroke: "#a81c1c", width: 1.2, dash: [12, 4, 2, 4] },
  ahead: { stroke: INK, width: 2, dash: [2, 4] },
  hollow: { stroke: INK, dot: "#fff" },
  solid: { stroke: INK, dot: INK },
};
// With fewer values than this, a line also has a dot at each.
const FEW_VALUES = 40;

function swatch({ stroke, width, dash, fill, dot }) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    return node;
  };
  const svg = shape("svg", { width: 32, height: 12, "aria-hidden": true });
  if (fill) svg.append(shape("rect", { width: 32, height: 12, fill }));
  else if (dot) svg.append(shape("circle", { cx: 24, cy: 6, r: 4, fill: dot, stroke }));
  else svg.append(shape("line", { x1: 0, x2: 32, y1: 6, y2: 6, stroke, "stroke-width": width, "stroke-dasharray": (dash ?? []).join(" ") }));
  return svg;
}

function plotted({ look, ys }) {
  const { stroke, width = 0, dash, dot } = LOOKS[look];
  const isDotted = ["main", "values"].includes(look) && ys.length < FEW_VALUES;
  const points = { show: Boolean(dot) || isDotted, size: dot ? 9 : 5, width: 1.2, fill: dot ?? stroke };
  return { stroke, width, dash, points, ...(dot && { paths: () => null }) };
}

// Upright lines with a label each, which steps down where it would cover the one before.
function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  let [lastX, level] = [-Infinity, 0];
  ctx.save();
  Object.assign(ctx, { strokeStyle: "#56616c", lineWidth: unit, font: `bold ${11 * unit}px sans-serif`, textAlign: "center", textBaseline: "middle" });
  ctx.setLineDash([]);
  const placed = marks.map(({ x, label }) => [plot.valToPos(x, "x", true), label]);
  placed.forEach(([x]) => ctx.strokeRect(x, bbox.top, 0, bbox.height));
  for (const [x, label] of placed) {
    [lastX, level] = [x, x - lastX < 20 * unit ? (level + 1) % 8 : 0];
    const box = [x - 9 * unit, bbox.top + (17 * level - 15) * unit, 18 * unit, 15 * unit];
    ctx.fillStyle = "#fff";
    ctx.fillRect(...box);
    ctx.strokeRect(...box);
    ctx.fillStyle = INK;
    ctx.fillText(label, x, box[1] + 8 * unit);
  }
  ctx.restore();
}

// Each series has a `label`, a `look`, `xs` and `ys`, where a null breaks its line; a band has `ys` and `highs`.
// `along` has `spell` for an x, and either `isDated` or `tick`.
function chart(title, along, allSeries, { marks = [], height = 240, range, format = short } = {}) {
  const series = allSeries.filter(({ ys }) => ys.some((y) => y != null));
  const figure = element("figure", {}, element("h3", {}, title));
  if (!series.length) return element("figure", {}, ...figure.children, aside("There are no values to draw."));
  const lines = series.flatMap((one) => (one.highs ? [{ ...one, ys: one.highs }, one] : [one]));
  const data = uPlot.join(lines.map(({ xs, ys }) => [xs, ys]));
  const bands = lines.flatMap((line, place) => (line.highs === line.ys ? [{ series: [place + 1, place + 2], fill: LOOKS.band.fill }] : []));
  const [holder, readout] = [element("div", { role: "img", "aria-label": title }), element("p", { class: "readout" })];
  const read = ({ cursor: { idx } }) => {
    const value = (line) => data[lines.indexOf(line) + 1][idx];
    const said = (line) => `${line.label} ${format(value(line))}` + (line.highs ? ` to ${format(data[lines.indexOf(line)][idx])}` : "");
    const values = idx == null ? [] : series.filter((line) => value(line) != null && line.look !== "limit" && line.label).map(said);
    readout.textContent = idx == null ? "" : [along.spell(data[0][idx]), ...values].join(" · ");
  };
  const axis = { stroke: "#39424b", font: "12px system-ui, sans-serif", grid: { stroke: "#e8ebee", width: 1 } };
  const ticks = along.isDated ? { values: DATE_TICKS, space: 90 } : { space: along.space ?? 90, ...(along.isWhole && { incrs: WHOLE_STEPS }), values: (_, xs) => xs.map(along.tick) };
  const options = {
    height,
    bands,
    padding: [18, 48, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), "Etc/UTC"),
    scales: { x: { time: Boolean(along.isDated), ...(data[0].length === 1 && { range: [data[0][0] - 1, data[0][0] + 1] }) }, y: range ? { range } : {} },
    axes: [{ ...axis, ...ticks, size: 44 }, { ...axis, size: 72, values: (_, ys) => ys.map((y) => format(y, 9)) }],
    series: [{}, ...lines.map(plotted)],
    hooks: { setCursor: [read], draw: [(plot) => drawMarks(plot, marks.filter(({ x }) => x >= plot.scales.x.min && x <= plot.scales.x.max))] },
  };
  let plot;
  new ResizeObserver((_, observer) => {
    const width = holder.clientWidth;
    if (!holder.isConnected) [observer.disconnect(), plot?.destroy()];
    else if (width && !isPrinting && width !== plot?.width) {
      // Drawing within the observer's own turn would make it fire again, which browsers report as an error.
      requestAnimationFrame(() => (plot ? plot.setSize({ width, height }) : (plot = new uPlot({ ...options, width }, data, holder))));
    }
  }).observe(holder);
  holder.style.minHeight = `${height}px`;
  const key = series.filter(({ label }) => label).map(({ label, look }) => element("span", {}, swatch(LOOKS[look]), ` ${label}`));
  figure.append(element("p", { class: "key" }, key), holder, readout);
  return figure;
}

const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();

// From which step between ticks, in seconds; the label; and the labels where a year, a month or a day begins.
const DATE_TICKS = [
  [365 * 86400, "{YYYY}", null, null, null, null, null, null, 1],
  [28 * 86400, "{MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [86400, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [60, "{HH}:{mm}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
  [0.001, "{mm}:{ss}.{fff}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
];
