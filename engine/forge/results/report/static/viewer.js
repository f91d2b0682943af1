// Works a run's tabs, filters and lists, in a report and in the console. All that is chosen is in the address.
// A source has `list(view, query, element)`, which shows one page of rows and gives how many match and how many
// go on a page, and `story(place, query)`, which gives the elements of a row's story.

const NOT_FILTERS = ["view", "page", "open", "against"];
const CHIP_WORDS = { passes: "right", fails: "not right" };

const chosen = () => new URLSearchParams(location.hash.split("?")[1]);

function addressWith(changes) {
  const query = chosen();
  for (const [name, value] of Object.entries({ page: "", open: "", ...changes })) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  return `${location.hash.split("?")[0] || "#"}?${query}`;
}

/** Starts the viewer that is in `root`, until `signal` aborts. */
export function startViewer(root, source, signal) {
  const find = (selector) => root.querySelector(selector);
  const form = find("#filters");
  let turn = 0;

  function view() {
    const tabs = [...root.querySelectorAll("[data-tab]")].map((tab) => tab.dataset.tab);
    return tabs.includes(chosen().get("view")) ? chosen().get("view") : "overview";
  }

  function show() {
    const shown = view();
    for (const part of root.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.split(" ").includes(shown);
    for (const tab of root.querySelectorAll("[data-tab]")) tab.ariaCurrent = tab.dataset.tab === shown ? "page" : null;
    if (shown === "overview") return;
    for (const control of form.elements) {
      control.value = chosen().get(control.name) ?? "";
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    showList();
  }

  async function showList() {
    const own = ++turn;
    const query = chosen();
    const list = find(`#${view()}`);
    const number = query.get("search")?.trim().match(/^#(\d+)$/);
    if (number) {
      query.delete("search");
      query.set("row", number[1]);
    }
    find("#filters .range").hidden = !query.get("score")?.endsWith(": number");
    showChips();
    list.ariaBusy = true;
    const [total, pageSize] = await source.list(view(), query, list).catch((error) => [error]);
    if (own !== turn) return;
    list.ariaBusy = false;
    if (total instanceof Error) list.replaceChildren();
    showCount(total, pageSize, Number(query.get("page")) || 1);
    const line = [...list.children].find((each) => each.dataset.id === query.get("open"));
    if (line) {
      line.open = true;
      line.scrollIntoView({ block: "nearest" });
    }
  }

  /** For the filters that no control shows, such as a square of the confusion matrix. */
  function showChips() {
    const isShown = (control, value) => control && !control.closest("[hidden]") && control.value === value;
    const chips = [...chosen()]
      .filter(([name, value]) => !NOT_FILTERS.includes(name) && !isShown(form.elements[name], value))
      .map(([name, value]) => {
        const textContent = `${CHIP_WORDS[name] ?? name} · ${value} ✕`;
        return Object.assign(document.createElement("a"), { href: addressWith({ [name]: "" }), textContent, title: "Remove this filter" });
      });
    find("#chips").replaceChildren(...chips);
  }

  function showCount(total, pageSize, page) {
    const noun = view() === "matrix" ? "input" : "row";
    const pages = Math.ceil(total / pageSize);
    const counted = `${total.toLocaleString("en")} ${noun}${total === 1 ? "" : "s"}`;
    find("#count").textContent = total instanceof Error ? total.message : total ? counted : `No ${noun} matches.`;
    find("#pager").hidden = !(pages > 1 || (total > 0 && page > 1));
    find("#pager span").textContent = `Page ${page.toLocaleString("en")} of ${pages.toLocaleString("en")}`;
    for (const [rel, other] of [["prev", Math.min(page - 1, pages)], ["next", page + 1]]) {
      const link = find(`#pager [rel=${rel}]`);
      if (other >= 1 && other <= pages) link.href = addressWith({ page: other });
      else link.removeAttribute("href");
    }
  }

  function onInput({ target: { name, value } }) {
    const range = name === "score" ? { least: "", most: "" } : {};
    for (const each of Object.keys(range)) form.elements[each].value = "";
    history.replaceState(null, "", addressWith({ [name]: value, ...range }));
    showList();
  }

  function onToggle({ target: line }) {
    if (!line.matches(".line")) return;
    const query = chosen();
    if (line.open || query.get("open") === line.dataset.id) {
      history.replaceState(null, "", addressWith({ page: query.get("page"), open: line.open && line.dataset.id }));
    }
    for (const place of line.open ? line.querySelectorAll("[data-story]:not([data-told])") : []) tell(place, query);
  }

  async function tell(place, query) {
    try {
      const parts = await source.story(place, query);
      place.replaceChildren(...parts.filter((part) => part.matches(`.${place.dataset.part ?? "story"}`)));
      place.toggleAttribute("data-told", true);
    } catch (error) {
      place.textContent = error.message;
    }
  }

  function onKey(event) {
    const [target] = event.composedPath();
    if (!form || event.ctrlKey || event.metaKey || event.altKey || target.matches("input, textarea")) return;
    if (event.key === "/") {
      event.preventDefault();
      if (view() === "overview") {
        history.pushState(null, "", addressWith({ view: "rows" }));
        show();
      }
      form.elements.search.focus();
    } else if (["j", "k"].includes(event.key) && !target.matches("select")) {
      const lines = [...root.querySelectorAll(".list:not([hidden]) > .line:not([hidden])")];
      const place = lines.indexOf(target.closest(".line")) + (event.key === "j" ? 1 : -1);
      lines[place]?.firstElementChild.focus();
    }
  }

  function onMove() {
    show();
    find(".tabs").scrollIntoView({ block: "nearest" });
    // The link that was chosen may be hidden now, and the keyboard would start again from the top.
    if (!root.activeElement?.checkVisibility() || root.activeElement === document.body) find("[aria-current]").focus({ focusVisible: false });
  }

  if (form) {
    form.hidden = false;
    form.addEventListener("input", onInput);
    form.addEventListener("submit", (event) => event.preventDefault());
  }
  root.addEventListener("toggle", onToggle, { capture: true, signal });
  addEventListener("keydown", onKey, { signal });
  addEventListener("hashchange", onMove, { signal });
  show();
}
