// One run's pages. The server makes their HTML, from the templates of the report, and the report's script works it.
import { api, request } from "./api.js";
import { badge, fill, h, notice } from "./dom.js";
import { clock, day } from "./figures.js";
import { startViewer } from "./viewer.js";

const STYLES = ["viewer.css", "viewer-plots.css", "viewer-rows.css"];

const parsed = (html) => [...Document.parseHTMLUnsafe(html).body.children];
const pathOf = (id) => `/api/runs/${encodeURIComponent(id)}`;
const when = (run) => `${day(run.started)}, ${clock(run.started)}`;

/** Gives its clean-up. `back` is the address of the list. */
export function showRun(element, id, back) {
  const abort = new AbortController();
  const { signal } = abort;
  const header = h("header", { class: "row tools" }, h("a", { class: "button", href: back }, "← All runs"));
  const fault = h("div", { class: "slot" });
  const stage = h("div");
  // The viewer's styles and the console's use some of the same names.
  const root = stage.attachShadow({ mode: "open" });
  const waiting = h("p", { class: "empty", role: "status" }, "Reading the run…");
  fill(element, header, fault, waiting, stage);
  header.firstChild.focus({ focusVisible: false });

  async function load() {
    const styled = STYLES.map(
      (name) => new Promise((done) => root.append(h("link", { rel: "stylesheet", href: `/static/${name}`, onload: done, onerror: done }))),
    );
    const [frame, { runs }] = await Promise.all([api(pathOf(id), { signal }), api("/api/runs", { signal }), ...styled]);
    const run = runs.find((each) => each.id === id);
    const download = h("button", { onclick: () => save(id, fileName(run, frame.name), download, fault) }, "Download");
    const title = h("div", { class: "row title wrap" }, h("b", { title: run?.pipeline }, run?.name ?? frame.name));
    if (run) title.append(...run.marks.map((mark) => badge(mark)), h("span", { class: "muted small" }, when(run)));
    header.append(title, download);
    root.append(...parsed(frame.html));
    const others = runs.filter((each) => each.has_report && each !== run);
    const options = others.map((each) => h("option", { value: each.id }, [each.name, ...each.marks, when(each), each.title].join(" · ")));
    root.querySelector("[name=against]")?.append(...options);
    // With no baseline, the likeliest comparison is with the job's run before this one.
    const before = others.find((each) => each.pipeline === run?.pipeline && each.started < run.started);
    const tab = root.querySelector("[data-tab=changes]");
    if (before && tab && !frame.has_baseline) tab.href += `&against=${before.id}`;
    startViewer(root, sourceOf(id, root), signal);
  }

  load()
    .catch((error) => fill(fault, notice(error.message)))
    .finally(() => waiting.remove());
  return () => abort.abort();
}

function sourceOf(id, root) {
  let abort;
  return {
    async list(view, query, list) {
      abort?.abort();
      abort = new AbortController();
      const filters = new URLSearchParams([...query].filter(([name]) => name !== "view" && name !== "open"));
      const comparison = root.querySelector("#comparison");
      if (comparison.dataset.against !== `${query.get("against")}`) comparison.replaceChildren();
      const answer = await api(`${pathOf(id)}/${view}?${filters}`, { signal: abort.signal });
      list.replaceChildren(...parsed(answer.html));
      comparison.replaceChildren(...parsed(answer.comparison ?? ""));
      comparison.dataset.against = query.get("against");
      return [answer.total, answer.page_size];
    },
    async story({ dataset }, query) {
      const against = query.get("against") ?? "";
      const asked = new URLSearchParams(dataset.part ? { changes: 1, against } : {});
      return parsed((await api(`${pathOf("old" in dataset ? against : id)}/rows/${dataset.story}?${asked}`)).html);
    },
  };
}

/** Such as triage-2027-01-31-1405.html. A pipeline.yaml goes by its folder. */
function fileName(run, name) {
  const [file, folder] = (run?.pipeline ?? name).split(/[\\/]/).reverse();
  const stem = file.replace(/\.[^.]*$/, "");
  const time = new Date(run ? run.started * 1000 : Date.now());
  const stamp = time.toLocaleString("sv").slice(0, 16).replace(" ", "-").replace(":", "");
  return `${stem === "pipeline" && folder ? folder : stem}-${stamp}.html`;
}

async function save(id, name, button, fault) {
  if (button.ariaBusy === "true") return;
  fill(fault);
  fill(button, "Making the report…").ariaBusy = true;
  try {
    // Not text/html: opened in a tab, it would share the console's origin.
    const page = new Blob([await (await request(`${pathOf(id)}/report`)).blob()], { type: "application/octet-stream" });
    const href = URL.createObjectURL(page);
    h("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    fill(fault, notice(error.message));
  }
  fill(button, "Download").ariaBusy = false;
}
