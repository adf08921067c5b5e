// What leaves the gateway, and what it has been told to do.

import {
  badge, card, clock, count, counted, date, day, figures, gauge, html, planSize, size, spaced, span, sparkline, table, timeOf,
} from "./elements.js";

const JOB_TONES = { running: "plain", succeeded: "good", failed: "error" };
const CERTIFICATE_TONES = { valid: "plain", expiring: "warning", expired: "error", unreadable: "error" };

const measure = (name, picture, words) => html("div", { class: "measure", "data-key": name }, html("span", "", name), picture, words);
const entry = (title, state, ...notes) =>
  html("div", "entry", html("header", "", html("h3", "", title), state), notes.map(it => it && html("p", "note", it)));

function connection(uplink) {
  if (uplink.stalled_seconds !== null) return badge("error", "Stalled");
  if (uplink.connected) return badge("good", `Connected${uplink.lanes ? `, ${counted(uplink.lanes, "lane")}` : ""}`);
  if (uplink.last_error) return badge("error", uplink.outage === "refused" ? "Refused" : "Not connected");
  return badge("warning", uplink.budget.holds_connection ? "Closed for the budget" : "Connecting");
}

export function uplink({ uplink, spool }, recent) {
  const stored = measure("Spool", gauge(spool.used_bytes, spool.max_bytes), `${size(spool.used_bytes)} of ${size(spool.max_bytes)}`);
  if (!uplink) return card("uplink", "Uplink", badge("plain", "None"), html("p", "note", "The configuration has no [uplink]."), stored);
  const { budget, overdue, retry_seconds: retry, drain_seconds: drain } = uplink;
  const outlook = !uplink.connected ? ["Next try", retry === null ? "now" : `in ${span(Math.ceil(retry))}`]
    : ["Drains in", budget.holds_backlog ? "held" : drain === null ? "–" : span(drain)];
  const limit = budget.limit_bytes;
  return card("uplink", "Uplink", connection(uplink),
    html("p", "note", uplink.url),
    figures([
      ["Backlog", count(overdue)],
      ["Oldest", overdue ? span(uplink.oldest_seconds) : "–"],
      outlook,
      ["Next batch", count(uplink.backlog - overdue)],
      ["Delivered", count(uplink.delivered)],
      ["Lost", count(uplink.lost)],
      ["This month", planSize(budget.used_bytes)],
      ["Forecast", budget.forecast_bytes === null ? "–" : planSize(budget.forecast_bytes)],
      ["Renews in", span(budget.renews_seconds)],
    ]),
    measure("Backlog", sparkline(recent.get("backlog").samples), counted(overdue, "message")),
    limit !== null && measure("Budget", gauge(budget.used_bytes, limit), `${planSize(budget.used_bytes)} of ${planSize(limit)}`),
    stored);
}

function holds({ holds }) {
  const hold = ({ device, point, id, value, label, unit, seconds_left: left }) =>
    entry(`${device}/${point}`, value === null ? badge("warning", "Safe value due") : html("strong", "", label ?? `${value} ${unit}`),
      [value !== null && `${span(left)} left · `, "command ", html("bdi", "", id)]);
  return holds.length > 0 && card("holds", "Held set-points", null, holds.map(hold));
}

function schedules(status) {
  const { schedules = [] } = status;
  const when = (time, beside) => `${day(time) === day(beside) ? "" : `${day(time)}, `}${clock(time)}`;
  const slot = (title, { start, end, values }) => {
    const settings = Object.entries(values).map(([point, value]) => `${spaced(point)} ${value}`);
    return [html("b", "", `${title} ${when(start, timeOf(status))} to ${when(end, start)}: `), html("bdi", "", settings.join(", "))];
  };
  const schedule = ({ device, version, slots_left: left, running, next, obstacle }) =>
    entry(device, running && (obstacle ? badge("warning", "Not in force") : badge("good", "Running")),
      running && slot("Now", running), obstacle && html("bdi", "", obstacle), next ? slot("Next", next) : "No further slot.",
      `Version ${version} · ${counted(left, "slot")} left`);
  return schedules.length > 0 && card("schedules", "Schedules", null, schedules.map(schedule));
}

export const planned = status => [holds(status.commands), schedules(status)];

function resends({ uplink }) {
  const resend = uplink?.resend;
  return resend?.requests + resend?.waiting + resend?.sent > 0 && card("resends", "Sent again", resend.limited && badge("warning", "Limit reached"),
    figures([
      ["Requests", count(resend.requests)],
      ["Refused", count(resend.refused)],
      ["Waiting", count(resend.waiting)],
      ["Sent", count(resend.sent)],
      ["No longer kept", count(resend.gone)],
      ["Bytes", planSize(resend.bytes)],
    ]));
}

function certificates(status) {
  const certificate = ({ key, state, expires }) => {
    const left = expires - timeOf(status);
    const words = state === "valid" || state === "expiring" ? `${span(Math.max(left, 0))} left` : state;
    return entry(key, badge(CERTIFICATE_TONES[state], words), expires !== null && `${left > 0 ? "Expires" : "Expired"} on ${date(expires)}`);
  };
  return status.certificates.length > 0 && card("certificates", "Certificates", null, status.certificates.map(certificate));
}

function management({ manage }) {
  const job = ({ id, kind = "unknown", state, detail, time }) =>
    entry(`Last job: ${kind}`, badge(JOB_TONES[state], state), detail && html("bdi", "", detail),
      [`Job ${id}`, time != null && ` · ${date(time)}, ${clock(time)}`]);
  return manage && card("manage", "Management", manage.refused > 0 && badge("warning", `${count(manage.refused)} refused`),
    html("p", "note", `Configuration ${manage.configuration}`),
    manage.last_job ? job(manage.last_job) : html("p", "note", "No job has come."));
}

export const delivery = status => [
  topics(status), consumers(status), resends(status), certificates(status), management(status), site(status.site), local(status.local),
];

function topics({ topics }) {
  const list = topic => (topic.realtime ? html("span", "note", "real-time")
    : html("span", "list", gauge(topic.waiting, topic.count), `${topic.waiting}/${topic.count}`));
  const row = topic => [
    [topic.name, topic.refused && badge("error", "refused")], list(topic), count(topic.received), count(topic.overdue),
  ];
  return card("topics", "Topics", null, table(["Topic", "List", "Received", "Backlog"], topics.map(row)));
}

function consumers({ consumers, dead_letters: dead }) {
  const state = it => (!it.available ? badge("error", "Unavailable")
    : it.set_aside ? badge("warning", "Retrying")
    : it.fanning_out ? badge("plain", `On ${counted(it.lanes.length, "lane")}`)
    : it.waiting ? badge("plain", "Waiting")
    : it.last_error ? badge("warning", "Failing") : badge("good", "OK"));
  const consumer = it => entry(it.name, state(it),
    `Backlog ${count(it.backlog)} · done ${count(it.done)} · dead ${count(it.dead)} · lost ${count(it.lost)}`,
    it.fanning_out && `In the lanes: ${it.lanes.join(", ")}`,
    it.last_error && html("bdi", "", it.last_error));
  return consumers.length + dead > 0
    && card("consumers", "Consumers", badge(dead ? "warning" : "plain", counted(dead, "dead letter")), consumers.map(consumer));
}

function site(site) {
  if (!site || site.members.length < 2) return null;
  const led = leader => site.groups.filter(it => it.leader === leader).map(it => it.group).join(", ");
  const row = ({ gateway, connected }) =>
    [gateway, connected ? badge("good", "Connected") : badge("warning", "Away"), led(gateway) || "–"];
  return card("site", "Site", site.has_majority ? badge("good", "Majority") : badge("error", "No majority"),
    table(["Gateway", "State", "Leads groups"], site.members.map(row)),
    led(null) && html("p", "note", `Groups with no leader: ${led(null)}`));
}

const local = local => local && card("local", "Local endpoint",
  local.listening ? badge("good", "Listening") : badge("error", "Not listening"),
  html("p", "note", local.listening),
  figures([
    ["Clients", count(local.clients)],
    ["Sessions", count(local.sessions)],
    ["Subscriptions", count(local.subscriptions)],
    ["Published", count(local.counters.published)],
    ["Dropped", count(local.counters.dropped)],
    ["Queued", size(local.queued_bytes)],
  ]));
