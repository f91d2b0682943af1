// Numbers as people read them.
import { h } from "./dom.js";

export const number = (value) => value.toLocaleString("en");

export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(count) {
  const [size, unit] = count >= 1e9 ? [1e9, "GB"] : count >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  return `${(count / size).toFixed(count < 100 * size ? 1 : 0)} ${unit}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Math.max(seconds, 0.1).toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  const minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** A row of labelled figures, from { label: value }. */
export const figures = (values) =>
  h("dl", { class: "figures" }, Object.entries(values).map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))));

export const dot = (tone) => h("span", { class: `dot ${tone}`, "aria-hidden": "true" });

export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: "short" });

export function day(time) {
  const date = new Date(time * 1000);
  return date.toDateString() === new Date().toDateString() ? "Today" : date.toLocaleDateString([], { dateStyle: "full" });
}
