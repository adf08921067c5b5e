// Draws values over time. The lines stretch to any width, and the labels are ordinary text.

import { clock, fixed, html, svg } from "./elements.js";

const HEIGHT = 100;
const TIME_LABELS = 5;

// Round values, from the highest down, that enclose all of `columns`.
export function ticksFor(columns) {
  const known = columns.flat().filter(it => it !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const rough = (most - least || Math.abs(most) || 1) / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(it => it * power >= rough * 0.999);
  const first = Math.floor(least / step);
  const last = Math.max(Math.ceil(most / step), first + 1);
  return Array.from({ length: Math.min(last - first + 1, 10) }, (_, at) => (last - at) * step);
}

export const tickText = (ticks, tick) => fixed(tick, Math.max(0, -Math.floor(Math.log10(ticks[0] - ticks[1]) + 1e-9)));

// The runs of steps that have values, each as a list of indexes. Nothing is drawn between two runs.
function runs(values) {
  const all = [];
  values.forEach((value, at) => {
    if (value === null) return;
    if (values[at - 1] == null) all.push([]);
    all.at(-1).push(at);
  });
  return all;
}

// A line has a `kind` and `values`. With `low` and `high`, the band between those is shaded. Its
// `partial` values are dotted.
export function chart({ kind, lines, ticks, label, cursor, answer, hasTimes }) {
  const steps = (answer.to - answer.from) / answer.step_seconds;
  const y = value => (HEIGHT * (ticks[0] - value) / (ticks[0] - ticks.at(-1))).toFixed(2);
  const points = (run, values) => run.map(at => `${at + 0.5} ${y(values[at])}`).join("L");
  // The short stroke at the end makes a lone value a dot.
  const stroke = (kind, values) => svg("path", { class: kind, d: runs(values).map(run => `M${points(run, values)}h.01`).join("") });
  const drawn = ({ kind, values, partial, low, high }) => svg("g", kind,
    low && svg("path", { class: "band", d: runs(values).map(run => `M${points(run, high)}L${points([...run].reverse(), low)}z`).join("") }),
    stroke("line", values),
    partial && stroke("line partial", partial));
  const time = at => html("span", "", clock(answer.from + (at * (answer.to - answer.from)) / (TIME_LABELS - 1)));
  return html("div", `chart ${kind}`,
    html("div", "ticks", ticks.map(tick => html("span", "", label(tick)))),
    svg("svg", { class: "canvas", viewBox: `0 0 ${steps} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
      ticks.map(tick => svg("path", { class: tick === 0 ? "rule zero" : "rule", d: `M0 ${y(tick)}H${steps}` })),
      lines.map(drawn),
      cursor !== null && svg("path", { class: "rule zero", d: `M${cursor + 0.5} 0V${HEIGHT}` })),
    hasTimes && html("div", "times", Array.from({ length: TIME_LABELS }, (_, at) => time(at))));
}
