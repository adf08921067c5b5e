// A card for each device: its main values, and the others in groups that can be searched.

import { badge, card, count, counted, fixed, fold, html, spaced, span, sparkline } from "./elements.js";

// Of a device with more values than this, the others are folded away.
const FIRST_VALUES = 8;
const MOST_FOUND = 50;
// A sparkline has this many seconds.
const RECENT = 120;
const LEADING = [
  "soc", "pv_power", "inverter_power", "battery_power", "grid_power", "load_power", "state", "St",
  "voltage", "current", "temperature", "soh", "produced", "imported", "exported",
];
// SunSpec names its messages by the numbers of its models.
const MODELS = [
  [1, 1, "Identity"], [101, 113, "Inverter"], [120, 120, "Ratings"], [121, 121, "Settings"],
  [122, 122, "Status"], [123, 123, "Controls"], [124, 124, "Storage"], [160, 160, "Trackers"],
  [201, 214, "Meter"], [701, 701, "Inverter"], [702, 702, "Ratings"], [713, 713, "Storage"],
  [714, 714, "DC ports"], [802, 802, "Battery"],
];
const STATES = { online: ["good", "Online"], offline: ["error", "Offline"], waiting: ["warning", "Not heard yet"] };

const keyOf = (device, { message, point }) => `${device.name}/${message}/${point}`;
const isScaleFactor = ({ point }) => point.endsWith("_SF");
export const isQuantity = ({ value, label }) => typeof value !== "string" && typeof value !== "boolean" && label == null;

// Adds a status to what is remembered of each point: its last values, and the most decimals that
// it has had, so that their number stays steady.
export function remember({ devices, uplink }, recent) {
  const entry = (key, value, decimals = 0) => {
    const known = recent.get(key) ?? { samples: [], decimals };
    return [key, { samples: [...known.samples, value].slice(-RECENT), decimals: Math.max(known.decimals, decimals) }];
  };
  return new Map([
    entry("backlog", uplink?.overdue ?? null),
    ...devices.flatMap(device => device.values.map(last =>
      entry(keyOf(device, last), isQuantity(last) && !last.stale ? last.value : null, last.decimals))),
  ]);
}

// The group of a value, and its name within that group.
function placeOf({ message, point }) {
  const model = MODELS.find(([first, last]) => first <= message && message <= last)?.[2];
  const [, kind, number, rest] = point.match(/^(module|instance)(\d+)_(.+)/) ?? [];
  if (kind === "module" && !model) return { group: `Module ${number}`, name: spaced(rest), order: Number(number) };
  if (kind === "instance" && model) return { group: `${model} ${number} (model ${message})`, name: spaced(rest), order: 0 };
  const title = model ? `${model} (model ${message})` : spaced(message[0].toUpperCase() + message.slice(1));
  return { group: title, name: spaced(point), order: 0 };
}

function reading({ value, unit, label }, decimals) {
  if (value === null) return html("small", "", "unavailable");
  if (typeof value === "boolean") return value ? "yes" : "no";
  return label ?? [html("bdi", "", typeof value === "number" ? fixed(value, decimals) : value), unit && html("small", "", ` ${unit}`)];
}

function row(device, last, name, recent) {
  const { message, point, stale, age_seconds: age, isRaised } = last;
  const { samples, decimals } = recent.get(keyOf(device, last));
  const attributes = {
    class: `value${stale ? " old" : ""}${isRaised ? " raised" : ""}`, title: "Show its history",
    "data-key": `${message}/${point}`, "data-action": "plot", "data-device": device.name, "data-message": message, "data-point": point,
  };
  return html("button", attributes,
    html("span", "name", name),
    isQuantity(last) && last.unit && sparkline(samples),
    html("span", "reading", reading(last, decimals)),
    html("small", "age", span(age), stale && " old"));
}

// The values that an installer looks at first. Those of a module stay in its group.
function mainValues(values) {
  if (values.length <= FIRST_VALUES) return values;
  const known = values.filter(it => it.value !== null && it.order === 0);
  // Several of SunSpec's models may have one name.
  const leading = LEADING.map(point => known.find(it => it.point === point)).filter(Boolean);
  const others = known.filter(it => it.unit && !LEADING.includes(it.point));
  return [...leading, ...others].slice(0, Math.max(leading.length, FIRST_VALUES));
}

function group(device, title, values, { folds, recent }) {
  const known = values.filter(it => it.value !== null);
  const raised = values.filter(it => it.isRaised).length;
  const state = raised > 0 ? badge("error", counted(raised, "alarm"))
    : known.length === 0 ? html("small", "", "no values")
    : known.every(it => it.stale) ? badge("warning", "old") : html("small", "", known.length);
  return fold(`${device.name}/${title}`, folds, [html("span", "", title), state], () => [
    known.map(it => row(device, it, it.name, recent)),
    known.length < values.length && html("p", "note", `${values.length - known.length} unavailable`),
  ]);
}

function groups(device, values, state) {
  const byTitle = new Map();
  for (const value of [...values].sort((one, other) => one.order - other.order)) {
    if (!byTitle.has(value.group)) byTitle.set(value.group, []);
    byTitle.get(value.group).push(value);
  }
  return [...byTitle].map(([title, members]) => group(device, title, members, state));
}

function found(device, values, search, recent) {
  const words = spaced(search).toLowerCase().split(" ");
  const matches = values.filter(it => words.every(word => `${it.group} ${spaced(it.point)}`.toLowerCase().includes(word)));
  return html("div", "found",
    matches.slice(0, MOST_FOUND).map(it => row(device, it, [it.name, html("small", "", ` · ${it.group}`)], recent)),
    html("p", "note", `${count(matches.length)} found${matches.length > MOST_FOUND ? `; the first ${MOST_FOUND} are shown` : ""}`));
}

function valuesOf(device, state) {
  const rank = ({ point, unit }) => (LEADING.includes(point) ? LEADING.indexOf(point) : LEADING.length + !unit);
  const isRaised = last => device.alarms.some(it => it.message === last.message && it.point === last.point);
  const values = device.values.filter(it => !isScaleFactor(it)).map(it => ({ ...it, ...placeOf(it), isRaised: isRaised(it) }));
  const main = [...mainValues(values)].sort((one, other) => rank(one) - rank(other));
  const nameOf = last => spaced(main.some(it => it !== last && it.point === last.point) ? `${last.message} ${last.point}` : last.point);
  const search = state.searches.get(device.name) ?? "";
  return [
    html("div", "main", main.map(it => row(device, it, nameOf(it), state.recent))),
    main.length < values.length && html("div", { class: "more", "data-key": "more" },
      html("input", {
        type: "search", value: search, placeholder: `Search ${count(values.length)} values`,
        "aria-label": `Search the values of ${device.name}`, "data-device": device.name,
      }),
      search.trim() ? found(device, values, search, state.recent) : groups(device, values, state),
      device.values_omitted > 0 && html("p", "note", `${count(device.values_omitted)} more are not shown.`)),
  ];
}

function device(device, state) {
  const bus = state.status.buses.find(bus => bus.name === device.bus);
  const [tone, words] = bus.port_error ? ["error", "Port closed"]
    : device.alarms.some(it => !it.is_warning) ? ["error", "Alarm"]
    : device.alarms.length > 0 ? ["warning", "Warning"] : STATES[device.state];
  const heard = device.silent_seconds === null ? "never heard" : `heard ${span(device.silent_seconds)} ago`;
  const error = ({ kind, count: times, is_error }) => badge(is_error ? "warning" : "plain", `${spaced(kind)}: ${count(times)}`);
  return card(`device ${device.state}`, device.name, badge(tone, words),
    html("p", "note", device.description),
    valuesOf(device, state),
    html("footer", "",
      html("p", "note", `Bus ${bus.name} · ${counted(device.messages, "message")} · ${heard}`),
      bus.errors.map(error)));
}

export const devices = state => state.status.devices.map(it => device(it, state));
