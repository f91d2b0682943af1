
// A report's source: the rows that are already on the page. It follows viewer.js in one script.
const PAGE_ROWS = 50;
const texts = new Map();

function textOf(line) {
  if (!texts.has(line)) {
    const places = [...line.querySelectorAll("[data-story]")];
    const stories = places.length ? places.map((place) => document.getElementById(`story-${place.dataset.story}`)) : [line];
    const parts = stories.flatMap((story) => [...story.querySelectorAll(".searched")]);
    texts.set(line, parts.map((part) => part.textContent).join("\n").toLowerCase());
  }
  return texts.get(line);
}

function matches(line, query) {
  const tags = new URLSearchParams(line.dataset.tags);
  const number = JSON.parse(line.dataset.numbers ?? "{}")[query.get("score")];
  return [...query].every(([name, value]) => {
    if (name === "search") return textOf(line).includes(value.toLowerCase());
    if (name === "least") return number >= Number(value);
    if (name === "most") return number <= Number(value);
    return NOT_FILTERS.includes(name) || tags.has(name, value);
  });
}

startViewer(document, {
  async list(view, query, list) {
    const found = [...list.children].filter((line) => matches(line, query));
    const start = ((Number(query.get("page")) || 1) - 1) * PAGE_ROWS;
    const shown = new Set(found.slice(start, start + PAGE_ROWS));
    for (const line of list.children) line.hidden = !shown.has(line);
    return [found.length, PAGE_ROWS];
  },
  story: (place) => [...document.getElementById(`story-${place.dataset.story}`).cloneNode(true).children],
});
