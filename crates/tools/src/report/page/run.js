// The page of a run: the fleet, or one sensor of it.
"use strict";

const SECTIONS = { worklist: "Worklist", map: "Fleet map", unjudged: "Not judged", quality: "Data quality", coverage: "Coverage" };

function headline() {
  const { states } = facts;
  const [all, urgent] = [states.reduce((a, b) => a + b), states[DUE] + states[SUSPECT] + states[DRIFT] + states[STUCK]];
  const kinds = [[DRIFT, "drifted"], [STUCK, "stuck"], [SUSPECT, "suspect"], [DUE, "due soon"]].filter(([state]) => states[state]).map(([state, word]) => `${whole(states[state])} ${word}`);
  const first = urgent ? `${whole(urgent)} of ${count(all, "sensor")} ${urgent === 1 ? "needs" : "need"} attention: ${kinds.join(", ")}.` : `None of ${count(all, "sensor")} has an alarm.`;
  return element("p", { class: "lead" }, element("b", {}, first), states[UNJUDGED] > 0 && [" ", element("a", { href: "#unjudged" }, `${whole(states[UNJUDGED])} could not be judged`), "."]);
}

function notices() {
  const changed = devices.filter((device) => device.changedSince != null);
  const some = changed.slice(0, 8).map((device) => device.name).join(", ") + (changed.length > 8 ? " and others" : "");
  const texts = [
    facts.run === "empty" && "This folder holds no results yet. The run has not reached its first checkpoint, or it failed before that.",
    facts.run === "unfinished" && "The run is unfinished: it is still going, or was cut off. This is what it had committed at its last checkpoint.",
    facts.run === "stopped" && "The run is unfinished: it was stopped before the end of its input. This is what it had done by then.",
    facts.run !== "empty" && !devices.length && "The run is empty: it has written no rows, so there is nothing to judge.",
    facts.isSelection && "This report is of chosen devices only.",
    devices.length < facts.deviceCount && `This file has room for the ${whole(devices.length)} most urgent devices. Name others to undrift report with --devices.`,
    ...facts.shifts.map((shift) => `Many devices changed at once${facts.axis === "episode" ? "" : ` at ${spellTime(shift.at)}`}, so look for a common cause first. ${shift.text}`),
    changed.length > 0 && `${count(changed.length, "device")} ${changed.length === 1 ? "is" : "are"} behaving unlike the reference, so that drift cannot be told from the process: ${some}.`,
  ];
  return texts.filter(Boolean).map((text) => notice(text));
}

function fleetView() {
  const latest = devices.reduce((last, { lastEnd }) => (lastEnd == null ? last : Math.max(last ?? lastEnd, lastEnd)), null);
  const about = [
    devices.length > 0 && `${count(facts.deviceCount, "device")}, ${count(channels.length, "channel")}`,
    latest != null && `judged up to ${spellTime(latest)}`,
    facts.basis.hindsight && "with hindsight",
    facts.summary && `model ${facts.summary.model}`,
    `written ${new Date(1000 * facts.written).toISOString().slice(0, 16).replace("T", " ")}`,
    "times are UTC",
  ];
  const search = element("input", { id: "filter", type: "search", placeholder: "Filter by device or sensor", "aria-label": "Filter by device or sensor", input: (event) => filter.set(event.target.value) });
  const links = Object.entries(SECTIONS).map(([id, label]) => element("a", { href: `#${id}` }, label));
  const body = devices.length ? [element("nav", {}, links, search), worklist(), fleetMap(), unjudged(), quality(), coverage()] : facts.summary && quality();
  return element("main", {}, element("h1", {}, document.title), aside(about.filter(Boolean).join(" · ")), devices.length > 0 && headline(), notices(), body);
}

document.title = `Sensor drift: ${facts.name ?? "results"}`;
const [fleet, single] = [fleetView(), element("main", { id: "sensor", hidden: "" })];
document.body.append(fleet, single);

let fleetScroll = 0;
async function route() {
  const hash = location.hash;
  const sensor = sensors[/^#sensor-(\d+)$/.exec(hash)?.[1]];
  const view = sensor && (await sensorView(sensor));
  if (hash !== location.hash) return;
  const wasFleet = !fleet.hidden;
  if (wasFleet) fleetScroll = scrollY;
  [fleet.hidden, single.hidden] = [Boolean(view), !view];
  single.replaceChildren(view ?? "");
  if (view || !wasFleet) scrollTo(0, view ? 0 : fleetScroll);
  view?.querySelector("h1").focus({ preventScroll: true });
}
addEventListener("hashchange", route);
route();
