// Making elements, and figures for people. A string only ever becomes a text node.

const maker = namespace => (name, attributes, ...children) => {
  const element = document.createElementNS(namespace, name);
  if (typeof attributes === "string") attributes = { class: attributes };
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== "" && value != null) element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter(child => child != null && child !== false));
  return element;
};

// Each takes a tag, a class or attributes, and children, of which null and false are left out.
export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

// Changes only what differs, so that a selection, an animation or an open fold outlives an update.
// An element with a `data-key` stays the same element when its neighbours come and go.
export function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isOurs = name => name !== "open" && name !== "style";
  for (const { name } of [...old.attributes]) {
    if (isOurs(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (isOurs(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const identity = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const children = [...fresh.childNodes].map(child => {
    const match = spare.get(identity(child))?.shift();
    if (match) patch(match, child);
    return match ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  children.forEach((child, at) => {
    if (old.childNodes[at] !== child) old.insertBefore(child, old.childNodes[at] ?? null);
  });
}

export const count = number => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function span(seconds) {
  const units = [[86400, "days"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function size(bytes) {
  const units = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]];
  const [size, unit] = units.find(([size]) => bytes >= size) ?? [1, "B"];
  return `${+(bytes / size).toFixed(1)} ${unit}`;
}

// In the decimal units in which data plans are sold.
export function planSize(bytes) {
  const [size, unit] = [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"]].find(([size]) => bytes >= size) ?? [1, "B"];
  return `${+(bytes / size).toFixed(2)} ${unit}`;
}

// What rounds to zero has no sign.
export const fixed = (number, decimals) => number.toFixed(Math.min(decimals, 20)).replace(/^-(?=[0.]+$)/, "");

// Times are in seconds since 1970, and are shown in the browser's time zone.
const inWords = options => seconds => new Date(1000 * seconds).toLocaleString("en-GB", options);
export const clock = inWords({ timeStyle: "short" });
export const exactClock = inWords({ timeStyle: "medium" });
export const day = inWords({ weekday: "short", day: "numeric", month: "short" });
export const date = inWords({ dateStyle: "medium" });
export const timeOf = status => Date.parse(status.time) / 1000;
export const spaced = name => name.replaceAll("_", " ");

export function watts(signed) {
  const power = Math.round(Math.abs(signed));
  return power < 1000 ? `${power} W` : `${(power / 1000).toFixed(power < 1e4 ? 2 : 1)} kW`;
}

// Words from the gateway, in which `this` is something to type.
export const prose = text => text.split("`").map((part, at) => (at % 2 ? html("code", "", part) : part));

export const badge = (tone, text) => html("span", `badge ${tone}`, text);
export const gauge = (value, max) => html("progress", { value, max });

export const card = (kind, title, state, ...body) =>
  html("section", { class: `card ${kind}`, "data-key": title }, html("header", "", html("h2", "", title), state), body);

// `folds` has the keys of those that are open. The body of a closed one is not even made.
export const fold = (key, folds, summary, body) =>
  html("details", { "data-key": key, open: folds.has(key) ? "open" : null },
    html("summary", "", summary), folds.has(key) && body());

export const table = (titles, rows) =>
  html("div", "scroll", html("table", "",
    html("tr", "", titles.map(title => html("th", "", title))),
    rows.map(cells => html("tr", "", cells.map(cell => html("td", "", cell))))));

export const figures = pairs =>
  html("dl", "figures", pairs.map(([name, value]) => html("div", "", html("dt", "", name), html("dd", "", value))));

// A line through `samples`, broken where one is null.
export function sparkline(samples = []) {
  const known = samples.filter(sample => sample !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const step = (sample, at) => {
    if (sample === null) return "";
    const x = (100 * at) / (samples.length - 1);
    const y = most === least ? 10 : 18 - (16 * (sample - least)) / (most - least);
    return `${samples[at - 1] == null ? "M" : "L"}${x.toFixed(1)} ${y.toFixed(1)}`;
  };
  const shape = { class: "plot", viewBox: "0 0 100 20", preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", shape, known.length > 1 && svg("path", { d: samples.map(step).join("") }));
}
