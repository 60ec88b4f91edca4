"use strict";
// Building blocks. Text reaches the page through text nodes only, never as markup.

const $ = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

const link = (href, ...children) => Object.assign(el("a", "", children), { href });
const badge = (text, tone = "") => el("span", `badge ${tone}`, text);
const note = (text) => el("p", "note", text);
const soft = (...text) => el("div", "soft", text);
const block = (kind, title, ...body) => el("div", `block ${kind}`, soft(title), body);
const textBlock = (kind, title, text) => text && block(kind, title, el("pre", "", text));
const folded = (className, title, ...body) => el("details", className, el("summary", "", title), body);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const spaced = (name) => name.replaceAll("_", " ");
const fill = (node, ...children) => node.replaceChildren(...el("div", "", children).childNodes);

function address(page, state) {
  const given = Object.entries(state).filter(([, value]) => value);
  return `#${page}?${new URLSearchParams(given).toString().replaceAll("%2F", "/")}`;
}
