// The top of the page: the bar that is always in view, and the problems.

import { clock, counted, fold, html, prose, span, timeOf } from "./elements.js";

export const PROBLEMS_FOLD = "problems";

// What the page says when it has no current status.
const TROUBLES = {
  late: {
    verdict: "Not up to date",
    severity: "warning",
    what: "The page is waiting for the gateway, so nothing below is up to date.",
    next: "Wait a moment.",
  },
  silent: {
    verdict: "Not up to date",
    severity: "error",
    what: "The gateway does not answer, so nothing below is up to date.",
    next: "Check your own connection. On the board, `systemctl status ampgate` says whether it runs.",
  },
  locked: {
    verdict: "Sign in again",
    severity: "error",
    what: "The gateway runs, but its password has changed, so nothing below is up to date.",
    next: "Reload this page, and give the new password.",
  },
  refused: {
    verdict: "Not up to date",
    severity: "error",
    what: "The gateway runs, but no longer shows its status under this name.",
    next: "Use its IP address, or add this name to `hosts` in [http].",
  },
};

// While the page is only late, the last problems stay, so that the list does not flicker.
export const problemsOf = ({ status, trouble }) =>
  (trouble === null || (trouble === "late" && status?.problems.length) ? status.problems : [TROUBLES[trouble]]);

export function bar(state) {
  const { status, trouble, answeredMs } = state;
  const all = problemsOf(state);
  const { severity, verdict } = TROUBLES[trouble]
    ?? { severity: all[0]?.severity ?? "good", verdict: all.length ? counted(all.length, "problem") : "All is well" };
  const note = status && (trouble ? `As of ${span((Date.now() - answeredMs) / 1000)} ago`
    : `Up for ${span(status.uptime_seconds)} · ${clock(timeOf(status))}`);
  return html("header", "bar",
    html("img", { src: "icon.svg", alt: "ampgate" }),
    html("div", "", html("h1", "", status?.gateway ?? "ampgate"), html("p", "note", note)),
    html("button", { class: `badge ${severity}`, "data-action": "problems", "aria-live": "polite" }, verdict));
}

// The summary has one height whatever it says, so a problem that comes or goes moves nothing.
export function problems(state) {
  const all = problemsOf(state);
  const isOpen = state.folds.has(PROBLEMS_FOLD);
  const words = all.length === 0 ? wellness(state.status)
    : isOpen ? `${counted(all.length, "problem")}, the worst first`
    : prose(all.map(it => it.what).join(" "));
  // The first status makes the fold anew, so that it can start open.
  return html("div", { class: `problems ${all[0]?.severity ?? "good"}`, "data-key": state.status ? "problems" : "waiting" },
    fold(PROBLEMS_FOLD, state.folds, html("span", "", words), () => html("div", { class: "all", tabindex: 0 }, all.map(problem))));
}

function wellness({ devices, uplink }) {
  const heard = devices.length === 0 ? "No device is configured."
    : `${devices.length === 1 ? "The device is" : `All ${devices.length} devices are`} online, with no alarm.`;
  return `${heard}${uplink?.connected ? " The broker is connected." : ""}`;
}

const problem = ({ severity, what, next }) =>
  html("div", `problem ${severity}`, html("strong", "", prose(what)), html("p", "", prose(next)));
