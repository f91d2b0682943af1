// Shows the page that the address names. A page is a module whose `mount(element)` returns its clean-up.
import { h, notice } from "./dom.js";

const PAGES = { chat: "Chat", runs: "Runs", models: "Models" };
let shown = {};

async function route() {
  const asked = location.hash.split("/")[1];
  const name = Object.hasOwn(PAGES, asked) ? asked : "chat";
  if (name === shown.name) return;
  shown.cleanUp?.();
  const page = (shown = { name });
  const element = h("div", { class: `page page-${name}` });
  document.querySelector("main").replaceChildren(element);
  document.title = `${PAGES[name]} · forge`;
  for (const link of document.querySelectorAll(".bar nav a")) {
    link.ariaCurrent = link.hash.split("/")[1] === name ? "page" : null;
  }
  try {
    const { mount } = await import(`./${name}.js`);
    if (shown === page) page.cleanUp = mount(element);
  } catch (error) {
    element.replaceChildren(notice(`This page could not be shown: ${error.message}`));
    throw error;
  }
}

addEventListener("hashchange", route);
route();
