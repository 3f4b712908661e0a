"use strict";

const RAMP = ["#3b3f8f", "#2f7fb5", "#2fb5a0", "#9bd65a", "#fde74c"];
const MISSING = "#596273";

const byId = (id) => document.getElementById(id);
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** Names reach the page only through textContent, so they stay text. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function decode(base64, ArrayType) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

function rampColour(share) {
  const position = share * (RAMP.length - 1);
  const index = Math.min(Math.floor(position), RAMP.length - 2);
  const [low, high] = [channels(RAMP[index]), channels(RAMP[index + 1])];
  return low.map((value, channel) => value + (high[channel] - value) * (position - index));
}

/** RGBA bytes for each point. */
function pointColours({ kind, values, entries, hidden }, count) {
  const rgba = new Uint8Array(4 * count).fill(255);
  if (kind === "rgb") {
    for (let index = 0; index < 3 * count; index++) rgba[index + Math.floor(index / 3)] = values[index];
    return rgba;
  }
  const colours =
    kind === "ramp"
      ? [channels(MISSING), ...Array.from({ length: 255 }, (_, step) => rampColour(step / 254))]
      : entries.map(([, hex]) => channels(hex));
  const table = new Uint32Array(Uint8Array.from(colours.flatMap((rgb, at) => [...rgb, hidden.has(at) ? 0 : 255])).buffer);
  const packed = new Uint32Array(rgba.buffer);
  for (let index = 0; index < count; index++) packed[index] = table[values[index]];
  return rgba;
}

function rampLegend({ limits }) {
  const bar = element("div", { className: "ramp" });
  bar.style.background = `linear-gradient(to right, ${RAMP})`;
  const ends = limits.map((limit) => element("small", { textContent: Number(limit.toPrecision(5)) }));
  return [bar, element("div", { className: "limits" }, ...ends)];
}

function classLegend({ kind, values, entries, hidden }, onToggle) {
  const counts = entries.map(() => 0);
  for (const value of values) counts[value]++;
  return (kind === "objects" ? entries.slice(0, 1) : entries).flatMap(([name, colour], index) => {
    if (!counts[index]) return [];
    const swatch = element("i");
    swatch.style.background = colour;
    const share = element("small", { textContent: `${((100 * counts[index]) / values.length).toFixed(1)}%` });
    const title = `${counts[index].toLocaleString("en")} points`;
    const row = element("button", { title }, swatch, element("span", { textContent: name }), share);
    row.setAttribute("aria-pressed", !hidden.has(index));
    row.onclick = () => {
      if (!hidden.delete(index)) hidden.add(index);
      row.setAttribute("aria-pressed", !hidden.has(index));
      onToggle();
    };
    return [row];
  });
}

class Viewer {
  constructor(scene, gl) {
    this.renderer = new PointRenderer(gl, decode(scene.positions, Float32Array));
    this.camera = new OrbitCamera(gl.canvas, () => this.requestDraw());
    this.colourings = scene.colourings.map((colouring) => ({
      ...colouring,
      values: decode(colouring.values, ["rgb", "ramp"].includes(colouring.kind) ? Uint8Array : Uint16Array),
      hidden: new Set(),
      button: element("button", { textContent: colouring.name, onclick: () => this.show(colouring.name) }),
    }));
    byId("colourings").append(...this.colourings.map(({ button }) => button));
    byId("size").oninput = byId("shading").oninput = window.onresize = () => this.requestDraw();
    byId("reset").onclick = () => this.camera.reset();
    byId("top").onclick = () => this.camera.reset(-Math.PI / 2, Math.PI / 2);
    const linked = location.hash.slice(1).replace("%20", " ");
    this.show(this.find(linked) ? linked : scene.first);
  }

  find(name) {
    return this.colourings.find((colouring) => colouring.name.toLowerCase() === name.toLowerCase());
  }

  show(name) {
    const shown = this.find(name);
    const recolour = () => {
      this.renderer.setColours(pointColours(shown, this.renderer.count));
      this.draw();
    };
    for (const colouring of this.colourings) colouring.button.setAttribute("aria-pressed", colouring === shown);
    const legend = shown.kind === "rgb" ? [] : shown.kind === "ramp" ? rampLegend(shown) : classLegend(shown, recolour);
    byId("legend").replaceChildren(...legend);
    byId("note").textContent = shown.note;
    recolour();
  }

  requestDraw() {
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.pending = 0;
    this.renderer.draw(this.camera, 2 ** byId("size").value, byId("shading").checked);
  }
}

function start() {
  const scene = JSON.parse(byId("scene").textContent);
  byId("title").textContent = scene.title;
  byId("summary").textContent = scene.summary;
  const gl = byId("view").getContext("webgl2", { antialias: false, depth: false, preserveDrawingBuffer: true });
  if (gl) return new Viewer(scene, gl);
  byId("help").textContent = "This page needs WebGL 2, which this browser lacks or has switched off.";
}

const viewer = start();
