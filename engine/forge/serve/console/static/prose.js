// The server's Markdown, rebuilt from a list of harmless tags, so that one slip there is not a hole here.
import { direction, h } from "./dom.js";
import { iconButton } from "./icons.js";

const TAGS = new Set(
  "p br hr h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong s del table thead tbody tr th td".split(" "),
);
/** Each runs in the direction of its own words. Items and cells follow their list or table. */
const DIRECTED = new Set("p h1 h2 h3 h4 h5 h6 ul ol blockquote table".split(" "));

export function prose(html) {
  const inert = document.createElement("template"); // Nothing in a template runs or loads.
  inert.innerHTML = html;
  return rebuildChildren(inert.content);
}

const rebuildChildren = (node) => [...node.childNodes].map(rebuild);

function rebuild(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.textContent;
  const tag = node.localName;
  const children = rebuildChildren(node);
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(node.getAttribute("href"))) {
    const href = node.getAttribute("href");
    return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
  }
  if (!TAGS.has(tag)) return children;
  const dir = DIRECTED.has(tag) && direction(wordsOf(node));
  const element = h(tag, { dir, start: node.getAttribute("start"), align: node.getAttribute("align") }, children);
  if (tag === "table") return h("div", { class: "scroll" }, element);
  return tag === "pre" ? codeBlock(element, node.firstElementChild?.className) : element;
}

/** Code runs left to right in any language, so it has no say. */
const wordsOf = (node) =>
  node.nodeType === Node.TEXT_NODE ? node.data : node.localName === "code" ? "" : [...node.childNodes].map(wordsOf).join(" ");

function codeBlock(pre, className = "") {
  const language = h("span", {}, className.replace("language-", ""));
  // The block on show may have grown since this button was made.
  const button = copyButton("Copy code", () => button.closest(".code").querySelector("pre").textContent);
  return h("div", { class: "code", dir: "ltr" }, h("header", {}, language, button), pre);
}

export function copyButton(label, read) {
  return iconButton("copy", label, async () => {
    const text = read();
    // Browsers offer the clipboard only on loopback or over HTTPS.
    const isCopied = (await navigator.clipboard?.writeText(text).then(() => true, () => false)) || copyBySelecting(text);
    const toast = h("p", { class: `toast notice ${isCopied ? "good" : "bad"}`, role: "status" });
    document.body.appendChild(toast).append(isCopied ? "Copied" : "The browser does not allow copying");
    setTimeout(() => toast.remove(), 1500);
  });
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const box = document.body.appendChild(h("textarea", { class: "toast", readonly: true }, text));
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}
