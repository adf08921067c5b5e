// The history of the power flows, or of one point: a day or an hour at a time.

import { chart, ticksFor, tickText } from "./chart.js";
import { isQuantity } from "./devices.js";
import { card, clock, day, exactClock, fixed, html, spaced, watts } from "./elements.js";

const TIMEOUT_MS = 60000;
// How often a period that is still going on is read again.
const REFRESH_SECONDS = { day: 60, hour: 10 };
// Each figure's class and name, and what its energy is called while it is positive and negative.
const FLOWS = {
  pv_power: ["sun", "Sun", "Produced"],
  inverter_power: ["sun", "AC output", "AC output"],
  load_power: ["house", "House", "Used"],
  grid_power: ["grid", "Grid", "From the grid", "To the grid"],
  battery_power: ["battery", "Battery", "Charged", "Discharged"],
};

// The day or the hour that holds `time`, in the browser's time zone.
function periodOf(time, length) {
  const start = new Date(1000 * time);
  if (length === "hour") {
    const from = Math.floor(time) - 60 * start.getMinutes() - start.getSeconds();
    return { from, to: from + 3600 };
  }
  const midnight = days => new Date(start.getFullYear(), start.getMonth(), start.getDate() + days) / 1000;
  return { from: midnight(0), to: midnight(1) };
}

const origin = ({ sources }) => sources.map(group => group.join(" + ")).join(", or in its gaps ");
const energy = kwh => (kwh < 1 ? `${Math.round(1000 * kwh)} Wh` : `${kwh.toFixed(kwh < 100 ? 1 : 0)} kWh`);

export class HistoryView {
  length = "day";
  // A time in the period that is shown. It is null to follow the present.
  time = null;
  // The step that the pointer is on.
  cursor = null;
  // The last query with its time, and its answer or its error.
  loaded = {};
  isLoading = false;

  // `subject` is a device's value, or null for the power flows.
  constructor(subject, get, draw) {
    Object.assign(this, { subject, get, draw });
  }

  get period() {
    return periodOf(this.time ?? this.now, this.length);
  }

  get query() {
    const { device, message, point } = this.subject ?? {};
    return new URLSearchParams({ ...this.period, ...(this.subject && { device, message, point }) }).toString();
  }

  // Takes the gateway's time, and reads the period if that is due.
  follow(now) {
    this.now = now;
    const { query, at, error } = this.loaded;
    const isDue = (error || at < this.period.to) && Math.abs(now - at) >= REFRESH_SECONDS[error ? "hour" : this.length];
    if (query !== this.query || isDue) this.load();
  }

  // There is one request at a time, so quick steps do not pile up on the gateway.
  async load() {
    if (this.isLoading) return;
    this.isLoading = true;
    const loaded = { query: this.query, at: this.now };
    try {
      const response = await this.get(`history.json?${loaded.query}`, TIMEOUT_MS);
      if (response.ok) loaded.answer = await response.json();
      else loaded.error = await response.text();
    } catch {
      loaded.error = "The gateway did not answer.";
    }
    // The first minutes of a new gateway would be a speck on a whole day.
    if (this.loaded.query === undefined && loaded.answer && (loaded.answer.kept_since ?? this.now) > this.now - 3600) this.length = "hour";
    Object.assign(this, { loaded, isLoading: false, keptSince: loaded.answer?.kept_since ?? this.keptSince });
    this.follow(this.now);
    this.draw();
  }

  show(time, length) {
    const isPresent = periodOf(time, length).to > this.now;
    Object.assign(this, { time: isPresent ? null : time, length, cursor: null });
    this.follow(this.now);
    this.draw();
  }

  step(by) {
    this.show(by < 0 ? this.period.from - 1 : this.period.to, this.length);
  }

  // From a day, it goes to the hour that was last pointed at.
  zoom(length) {
    const { from, to } = this.period;
    const isPointedAt = from <= this.pointedAt && this.pointedAt < to;
    this.show(isPointedAt ? this.pointedAt : this.time ?? this.now, length);
  }

  // `fraction` is how far along the time axis the pointer is, or null if it is elsewhere.
  point(fraction) {
    const { answer } = this.loaded;
    const cursor = answer && fraction !== null ? Math.floor((fraction * (answer.to - answer.from)) / answer.step_seconds) : null;
    if (cursor === this.cursor) return;
    this.cursor = cursor;
    if (cursor !== null) this.pointedAt = answer.from + cursor * answer.step_seconds;
    this.draw();
  }

  // For the power flows, `power` is the status's. A site that has never had any gets no card.
  card(power) {
    const { subject } = this;
    if (subject) {
      const file = `${subject.device}-${subject.point}-${day(this.period.from).replace(/\W+/g, "-")}.csv`;
      return card("history", `${subject.device}: ${spaced(subject.point)}`, html("button", { "data-action": "close" }, "Close"),
        this.controls(), this.content(answer => this.plot(answer)),
        html("a", { class: "download", href: `history.csv?${this.query}`, download: file }, `Download this ${this.length} as CSV`));
    }
    this.hasFlows ||= Object.keys({ ...power.sources, ...this.loaded.answer?.figures }).length > 0 || this.hasEarlierDays();
    return this.hasFlows && card("history", "History", this.controls(), this.content(answer => this.flows(answer)));
  }

  // Devices that sleep at night tell nothing after a restart, but yesterday may still have flows.
  hasEarlierDays() {
    return this.keptSince != null && this.keptSince < this.period.from;
  }

  controls() {
    const { from, to } = this.period;
    const title = `${day(from)}${this.length === "hour" ? `, ${clock(from)}` : ""}`;
    const step = (by, name, sign, isPossible) =>
      html("button", { "data-action": "step", "data-by": by, "aria-label": `${name} ${this.length}`, disabled: isPossible ? null : "disabled" }, sign);
    const zoom = (length, name) => html("button", { "data-action": "zoom", "data-to": length, "aria-pressed": length === this.length }, name);
    return html("nav", "",
      html("span", "", step(-1, "Previous", "‹", this.hasEarlierDays()), html("strong", "period", title), step(1, "Next", "›", to <= this.now)),
      html("span", "", zoom("day", "Day"), zoom("hour", "Hour")));
  }

  content(drawn) {
    const { query, answer, error } = this.loaded;
    const isCurrent = query === this.query;
    const empty = words => html("p", "note empty", words);
    return html("div", { class: "content", "aria-busy": !isCurrent },
      answer ? drawn(answer) ?? empty(`No ${this.subject ? "values" : "power flows"} are kept of this ${this.length}.`) : empty(error ?? "Loading…"),
      answer?.time_trusted === false && html("p", "note", "The gateway's clock was not set, so these times may be wrong."));
  }

  // The time that the pointer is on, with what `values` say of it.
  readout(answer, hint, values) {
    const time = (answer.step_seconds < 60 ? exactClock : clock)(answer.from + this.cursor * answer.step_seconds);
    return html("p", "note readout", this.cursor === null ? hint : `${time} · ${values.join(" · ") || "no readings"}`);
  }

  flows(answer) {
    const { figures, figures: { soc } } = answer;
    // The AC output stands in for the sun only where no device tells that.
    const names = Object.keys(FLOWS).filter(name => figures[name] && !(name === "inverter_power" && figures.pv_power));
    if (names.length === 0 && !soc) return null;
    const shared = { answer, cursor: this.cursor };
    const line = name => {
      const [[kind], { mean }, lacking] = [FLOWS[name], figures[name], new Set(figures[name].partial)];
      const [values, partial] = [false, true].map(isPartial => mean.map((it, at) => (lacking.has(at) === isPartial ? it : null)));
      return { kind, values, partial, ...(kind === "sun" && { high: values, low: values.map(() => 0) }) };
    };
    const ticks = ticksFor([[0], ...names.map(name => figures[name].mean)]);
    const label = tick => (ticks[0] - ticks.at(-1) < 2000 ? `${tickText(ticks, tick)} W` : `${+(tick / 1000).toFixed(1)} kW`);
    const said = name => {
      const value = figures[name].mean[this.cursor];
      return value != null && `${FLOWS[name][1]} ${value < 0 ? "−" : ""}${watts(value)}${figures[name].partial.includes(this.cursor) ? " (a device is missing)" : ""}`;
    };
    const charge = soc?.mean[this.cursor] != null && `Charge ${Math.round(soc.mean[this.cursor])} %`;
    const total = (name, title, kwh) => title && html("div", "",
      html("dt", "", html("i", FLOWS[name][0]), title), html("dd", "", energy(kwh)), html("dd", "note", origin(figures[name])));
    const hints = [
      "Import and charging are above 0. Totals leave out gaps.",
      names.some(name => figures[name].partial.length > 0) && "A dotted line lacks one of its devices.",
      soc && `Charge: ${origin(soc)}.`,
    ];
    return [
      names.length > 0 && chart({ ...shared, kind: "flows", lines: names.map(line), ticks, label, hasTimes: !soc }),
      soc && chart({
        ...shared, kind: "soc", ticks: [100, 0], label: tick => `${tick} %`, hasTimes: true,
        lines: [{ kind: "battery", values: soc.mean, high: soc.mean, low: soc.mean.map(() => 0) }],
      }),
      this.readout(answer, hints.filter(Boolean).join(" "),
        [...names.map(said), charge].filter(Boolean)),
      html("dl", "totals", names.map(name =>
        [total(name, FLOWS[name][2], figures[name].positive_kwh), total(name, FLOWS[name][3], figures[name].negative_kwh)])),
    ];
  }

  plot(answer) {
    const { min, mean, max, unit, labels } = answer;
    if (typeof this.subject.value === "string") return html("p", "note empty", "A text has no plot, but its CSV has each value.");
    if (mean.every(it => it === null)) return null;
    // A state has no mean, and its highest value shows an alarm however brief that was.
    const values = isQuantity(this.subject) ? mean : max;
    const words = value => labels[value] ?? `${fixed(value, this.subject.decimals ?? 0)} ${unit}`.trim();
    const known = column => column.filter(it => it !== null);
    const range = (low, high) => `lowest ${words(low)}, highest ${words(high)}`;
    const [ticks, at] = [ticksFor([min, max]), this.cursor];
    const label = tick => (isQuantity(this.subject) ? `${tickText(ticks, tick)} ${unit}`
      : Number.isInteger(tick) ? String(labels[tick] ?? tick).slice(0, 12) : "");
    return [
      chart({
        answer, ticks, cursor: at, kind: "point", hasTimes: true, label,
        lines: [{ kind: "grid", values, low: min, high: max }],
      }),
      this.readout(answer, `This ${this.length}: ${range(Math.min(...known(min)), Math.max(...known(max)))}`,
        values[at] == null ? [] : [words(values[at]), range(min[at], max[at])]),
    ];
  }
}
