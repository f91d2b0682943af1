// The Runs page: #/runs lists them, and #/runs/ID shows one.
import { api } from "./api.js";
import { badge, empty, fill, h, notice, stylesheet } from "./dom.js";
import { clock, compact, counted, day, dot, duration, figures, number } from "./figures.js";
import { patch, poll } from "./live.js";
import { showRun } from "./run.js";

await Promise.all([stylesheet("figures.css"), stylesheet("runs.css")]);

// The list's address, with its filter, for the way back from a run.
let listAddress = "#/runs";

export function mount(element) {
  let leave = () => {};
  let opened = null;
  function route() {
    const [, page = "runs", id = ""] = location.hash.split("?")[0].split("/");
    if (page !== "runs" || (id && id === opened)) return;
    leave();
    element.classList.toggle("reading", Boolean(id));
    leave = id ? showRun(element, id, listAddress) : showList(element, opened);
    opened = id;
  }
  addEventListener("hashchange", route);
  route();
  return () => {
    removeEventListener("hashchange", route);
    leave();
  };
}

function showList(element, cameFrom) {
  let runs = null;
  const place = h("p", { class: "muted small wrap" });
  const fault = h("div", { class: "slot" });
  const body = h("div", { class: "sections" });
  const filter = h("input", { type: "search", "aria-label": "Filter runs", placeholder: "Filter by name or outcome", oninput: onFilter });
  filter.value = new URLSearchParams(location.hash.split("?")[1]).get("filter") ?? "";
  listAddress = location.hash || "#/runs";
  fill(element, h("header", { class: "row spread" }, h("div", { class: "wrap" }, h("h1", {}, "Runs"), place), filter), fault, body);

  function onFilter() {
    listAddress = filter.value ? `#/runs/?${new URLSearchParams({ filter: filter.value })}` : "#/runs";
    history.replaceState(null, "", listAddress);
    draw();
  }

  function draw() {
    if (!runs) return;
    const words = filter.value.toLowerCase().split(/\s+/);
    const found = runs.filter((run) => words.every((word) => `${run.name} ${run.title} ${run.marks}`.toLowerCase().includes(word)));
    const live = found.filter((run) => run.live);
    const days = Map.groupBy(found.filter((run) => !run.live), (run) => day(run.started));
    patch(
      body,
      live.length > 0 && section("Running now", live.map(liveCard)),
      [...days].map(([title, past]) => section(title, h("ul", { class: "card list" }, past.map(pastRow)))),
      !found.length && h("div", { class: "card" }, runs.length ? empty("No run matches") : noRuns()),
    );
  }

  async function look() {
    const answer = await api("/api/runs");
    runs = answer.runs;
    patch(place, "Recorded in ", h("code", {}, answer.store));
    draw();
    if (cameFrom) [...body.querySelectorAll("a")].find((link) => link.hash === `#/runs/${cameFrom}`)?.focus();
    cameFrom = null;
  }

  return poll(look, (error) => {
    patch(fault, error && notice(error.message));
    body.classList.toggle("outdated", Boolean(error));
  });
}

const section = (title, content) => h("section", { class: "stack", "data-key": title }, h("h2", {}, title), content);

const noRuns = () =>
  empty("No runs yet", "Start one with ", h("code", {}, "forge run pipeline.yaml"), ". It shows here if it shares this store folder.");

function liveCard({ id, name, marks, pipeline, rows, started, updated, counts }) {
  const seconds = updated - started;
  return h(
    "article",
    { class: "card stack live-run", "data-key": id },
    h(
      "div",
      { class: "row spread" },
      h("h3", { class: "wrap", title: pipeline }, dot("accent"), name, marked(marks)),
      h("span", { class: "muted" }, h("b", {}, number(counts.done)), ` of ${counted(rows, "row")}`),
    ),
    h("progress", { class: "meter", max: rows, value: counts.done, "aria-label": `Rows of ${name}` }),
    figures({
      Failed: h("span", { class: counts.failed ? "failures" : null }, number(counts.failed)),
      Calls: number(counts.calls),
      Reused: number(counts.reused),
      Tokens: compact(counts.tokens),
      Cost: counts.usd === null ? "–" : dollars(counts.usd),
      Elapsed: duration(seconds),
    }),
  );
}

function pastRow(run) {
  const { counts } = run;
  const rows = counts.done < run.rows ? `${number(counts.done)} of ${number(run.rows)}` : counted(run.rows, "row");
  const spent = [counts.usd !== null && dollars(counts.usd), counts.reused > 0 && `${compact(counts.reused)} reused`];
  const name = run.has_report ? h("a", { href: `#/runs/${run.id}` }, run.name) : run.name;
  return h(
    "li",
    { class: "past-run", "data-key": run.id },
    h("div", { class: "outcome" }, badge(run.title, run.tone)),
    h("div", { class: "what wrap" }, h("h3", { title: run.pipeline }, name, marked(run.marks)), h("p", { class: "muted small" }, wrapped(run.reason))),
    pair(rows, counts.failed ? h("span", { class: "failures" }, `${number(counts.failed)} failed`) : "none failed"),
    pair(counted(counts.calls, "call"), spent.filter(Boolean).join(" · ") || `${compact(counts.tokens)} tokens`),
    pair(clock(run.started), duration(run.updated - run.started)),
  );
}

// A long name may then break after an underscore, and not within a word.
const wrapped = (text) => text.split(/(?<=_)/).map((part) => [part, h("wbr")]);

const marked = (marks) => marks.map((mark) => [" ", badge(mark)]);

const pair = (first, second) => h("div", { class: "pair" }, h("span", {}, first), h("span", { class: "muted small" }, second));

const dollars = (usd) => (usd > 0 && usd < 0.01 ? "<$0.01" : `$${usd.toFixed(2)}`);
