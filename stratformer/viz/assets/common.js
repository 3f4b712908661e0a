"use strict";

const readData = (id) => JSON.parse(document.getElementById(id).textContent);
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Names reach the page only as text nodes, so they stay text. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(colour) {
  return element("i", { className: "swatch", style: `background: ${colour}` });
}

function decode([type, base64]) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array }[type](bytes.buffer);
}

/** Never 0.0% for something, nor 100.0% for less than all. */
function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return share < 1 && share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

function rampColour(ramp, share) {
  const position = clamp(share, 0, 1) * (ramp.length - 1);
  const index = Math.min(Math.floor(position), ramp.length - 2);
  const [low, high] = [channels(ramp[index]), channels(ramp[index + 1])];
  return low.map((value, channel) => value + (high[channel] - value) * (position - index));
}

/** An end is pointed, and its figure marked, where values lie beyond it. */
function colourBar(ramp, [low, high], unit, [below, above]) {
  const bar = element("div", { className: `ramp${below ? " below" : ""}${above ? " above" : ""}` });
  bar.style.background = `linear-gradient(to right, ${ramp})`;
  const texts = [`${below ? "≤ " : ""}${low}`, unit, `${above ? "≥ " : ""}${high}`];
  return [bar, element("div", { className: "limits" }, ...texts.map((text) => element("small", {}, text)))];
}

/** The page's state, kept after the # so that a copied link or a reload shows the same. */
const address = {
  changes: {},
  read: () => new URLSearchParams(location.hash.slice(1)),

  /** A null removes its key. Browsers limit how often the address may change, so a drag's steps are gathered. */
  write(changes) {
    Object.assign(this.changes, changes);
    this.timer ||= setTimeout(() => this.flush(), 350);
  },

  flush() {
    const state = this.read();
    for (const [key, value] of Object.entries(this.changes)) value === null ? state.delete(key) : state.set(key, value);
    this.forget();
    history.replaceState(history.state, "", `#${state}`.replace(/=(?=&|$)/g, "").replaceAll("%2C", ","));
  },

  forget() {
    clearTimeout(this.timer);
    Object.assign(this, { changes: {}, timer: 0 });
  },

  numbers(key, count) {
    const values = (this.read().get(key) ?? "").split(",").map(parseFloat);
    return values.length === count && values.every(Number.isFinite) ? values : null;
  },
};
window.addEventListener("hashchange", () => address.forget());
