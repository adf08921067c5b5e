// Where the power flows now, with the devices that say so.

import { badge, card, html, span, svg, watts } from "./elements.js";

// A figure that is older than this shows its age.
const OLD_SECONDS = 15;
// The letters of a device's name that fit under a figure.
const NAME_LETTERS = 20;

// Each with its place, and its picture in a square of 24.
const PLACES = {
  sun: [60, 62, "M12 8a4 4 0 1 0 .01 0M12 2v2M12 20v2M2 12h2M20 12h2M5 5l1.4 1.4M17.6 17.6 19 19M5 19l1.4-1.4M17.6 6.4 19 5"],
  grid: [300, 62, "M7 22 11 2h2l4 20M5 9V7h14v2M3 15v-2h18v2M9 13l7.5 7M15 13l-7.5 7"],
  battery: [60, 172, "M7 5h10v16H7zM10 2.5h4M12.5 9 10.5 13h3l-2 4"],
  house: [300, 172, "M3 12 12 3l9 9M5.5 10v11h13V10M10 21v-6h4v6"],
};

// The devices of a figure. One that no longer reports it is named too. A plain list is a choice
// that the site has yet to make.
function origin(source) {
  if (!source?.devices) return source ? "no device chosen" : "no device";
  const age = source.age_seconds > OLD_SECONDS ? `, ${span(source.age_seconds)} ago` : "";
  const [names, room] = [source.devices.join(" + "), NAME_LETTERS - age.length];
  return [
    svg("title", "", names),
    `${names.length > room ? `${names.slice(0, room - 1)}…` : names}${age}`,
  ];
}

// `inward` is the power that flows from the place to the inverter.
function place(name, inward, caption, source, soc) {
  const [x, y, picture] = PLACES[name];
  const [side, isTop] = [x < 180 ? 1 : -1, y < 117];
  const [wire, bend] = isTop ? [111, 1] : [123, -1];
  const d = `M${x + 34 * side} ${y}h${22 * side}q${12 * side} 0 ${12 * side} ${12 * bend}V${wire - 12 * bend}q0 ${12 * bend} ${12 * side} ${12 * bend}H${180 - 20 * side}`;
  return svg("g", `${name} ${inward === null && soc == null ? "unknown" : ""}`,
    svg("path", { class: "wire", d }),
    svg("path", { class: inward ? `current ${inward < 0 ? "outward" : ""}` : "idle", d }),
    svg("circle", { class: soc == null ? "ring" : "ring empty", cx: x, cy: y, r: 28 }),
    soc != null && svg("circle", {
      class: "charge", r: 28, pathLength: 100, "stroke-dasharray": `${soc} 100`,
      transform: `translate(${x} ${y}) rotate(-90)`,
    }),
    svg("path", { class: "picture", d: picture, transform: `translate(${x - 15} ${y - 15}) scale(1.25)` }),
    svg("text", { class: "amount", x, y: isTop ? -11 : 222 }, inward === null ? "–" : watts(inward)),
    svg("text", { class: "caption", x, y: isTop ? 7 : 240 }, source?.devices && inward === null ? "Not reported" : caption),
    svg("text", { class: "caption origin", x, y: isTop ? 24 : 257 }, origin(source)));
}

function charge({ soc, sources: { soc: source } }) {
  return source && badge("plain charge-state", `Charge ${soc === null ? "no longer reported" : `${soc} %`} · ${source.devices[0]}`);
}

export function power(power) {
  const { pv_power: sun, grid_power: grid, battery_power: battery, load_power: house, inverter_power: output, soc } = power;
  const sources = { ...power.open_choices, ...power.sources };
  if (Object.keys(sources).length === 0) return null;
  const way = (signed, plus, minus, still) => (signed > 0 ? plus : signed < 0 ? minus : still);
  const drawn = signed => (signed === null ? null : -signed);
  return card("power", "Power", charge(power),
    svg("svg", { class: "flow", viewBox: "-20 -30 400 294" },
      place("sun", sun, "Sun", sources.pv_power),
      place("grid", grid, way(grid, "From the grid", "To the grid", "Grid"), sources.grid_power),
      place("battery", drawn(battery), way(battery, "Charging", "Discharging", "Battery"), sources.battery_power, soc),
      place("house", drawn(house), "House", sources.load_power),
      svg("rect", { class: "hub", x: 160, y: 97, width: 40, height: 40, rx: 11 }),
      svg("path", { class: "picture", d: "M169 117q5.5-12 11 0t11 0" })),
    sources.inverter_power && html("p", "note output", "AC output ",
      output === null ? "no longer reported" : html("strong", "", `${output < 0 ? "−" : ""}${watts(output)}`),
      ` · ${sources.inverter_power.devices.join(" + ")}`));
}
