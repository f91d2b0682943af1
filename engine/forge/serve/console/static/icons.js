import { h } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const PATHS = {
  plus: "M12 5v14M5 12h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  menu: "M4 7h16M4 12h16M4 17h10",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  retry: "M19 12a7 7 0 1 1-2-4.9M19 4v4h-4",
  check: "M5 13l4 4L19 7",
  close: "M6 6l12 12M18 6L6 18",
  memory: "M7 4h10v16l-5-4-5 4z",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.classList.add("icon", `icon-${name}`);
  svg.ariaHidden = "true";
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}

export const iconButton = (name, label, onclick) =>
  h("button", { type: "button", class: "quiet square", "aria-label": label, title: label, onclick }, icon(name));
