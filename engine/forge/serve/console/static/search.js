// The Models page's search of Hugging Face.
import { api } from "./api.js";
import { empty, fill, h, notice } from "./dom.js";
import { bytes, compact } from "./figures.js";
import { described } from "./runtime.js";

export function search(pull) {
  let latest;
  const results = h("div", { class: "slot", "aria-live": "polite" });
  const button = h("button", {}, "Search");
  const isReference = () => input.value.trim().startsWith("hf:");
  const input = h("input", {
    type: "search",
    required: true,
    "aria-label": "Search Hugging Face",
    placeholder: "Search Hugging Face, or hf:owner/repo",
    oninput: () => {
      fill(button, isReference() ? "Download" : "Search");
      results.querySelector(".notice")?.remove();
    },
  });

  async function submit(event) {
    event.preventDefault();
    const q = input.value.trim();
    if (isReference()) return pull(q);
    latest = event;
    fill(results, h("p", { class: "muted" }, "Searching…"));
    const found = await api(`/api/library/search?${new URLSearchParams({ q })}`).then(list, (error) => notice(error.message));
    if (latest === event) fill(results, found);
  }

  const list = (answer) =>
    answer.results.length
      ? h("ul", { class: "card list", "aria-label": "Search results" }, answer.results.map(resultRow))
      : h("div", { class: "card" }, empty("No GGUF model matches", "Try fewer words."));

  function resultRow({ reference, downloads, likes, gated, files, default_file, sizes, kind }) {
    const name = reference.replace(/^hf:/, "");
    const sized = (each) => (Object.hasOwn(sizes, each) ? `${bytes(sizes[each])} · ${each}` : each);
    // The usual file is asked for by its repository, which then gives the model its name.
    const option = (each) => h("option", { value: each === default_file ? "" : `/${each}`, selected: each === default_file }, sized(each));
    const file = h("select", { "aria-label": `File of ${name}`, hidden: !files.length }, files.map(option));
    const facts = [`${compact(downloads)} downloads`, `${compact(likes)} likes`, gated && "gated: needs HF_TOKEN"];
    const get = h("button", { "aria-label": `Download ${name}`, onclick: () => pull(reference + file.value) }, "Download");
    return h("li", { class: "entry result" }, described(name, kind, facts), h("div", { class: "row" }, file, get));
  }

  return { form: h("form", { class: "row search", role: "search", onsubmit: submit }, input, button), results };
}
