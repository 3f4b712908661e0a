"use strict";

const PICK_RADIUS = 14; // pixels

/** Shows a scene within `parent`. All that a user sets is kept in the address. */
class Viewer {
  constructor(scene, parent) {
    this.root = document.getElementById("viewer-template").content.firstElementChild.cloneNode(true);
    parent.append(this.root);
    this.scene = scene;
    this.canvas = this.part("view");
    this.positions = decode(scene.positions);
    this.rgba = new Uint8Array((4 * this.positions.length) / 3);
    this.camera = new OrbitCamera(this.canvas);
    this.colourings = scene.colourings.map((description) => new Colouring(description));
    this.part("title").textContent = scene.title;
    this.part("summary").textContent = scene.summary;
    this.connectControls();
    this.connectCanvas();
    this.follow = () => this.readAddress();
    window.addEventListener("hashchange", this.follow);
    this.readAddress();
    this.startRenderer();
  }

  part(id) {
    return this.root.querySelector(`#${id}`);
  }

  close() {
    window.removeEventListener("hashchange", this.follow);
    this.observer.disconnect();
    this.renderer?.gl.getExtension("WEBGL_lose_context")?.loseContext(); // a page may hold only a few
    this.renderer = null;
    this.root.remove();
  }

  connectControls() {
    for (const colouring of this.colourings) {
      colouring.button = element("button", { onclick: () => this.change(() => this.show(colouring)) }, colouring.name);
      this.part("colourings").append(colouring.button);
    }
    this.part("size").oninput = this.part("shading").oninput = () => this.change();
    this.part("reset").onclick = () => this.change(() => this.camera.reset());
    this.part("top").onclick = () => this.change(() => this.camera.reset(-Math.PI / 2, Math.PI / 2));
    this.part("clear").onclick = () => {
      for (const { hidden } of this.colourings) hidden.clear();
      this.change(() => this.recolour());
      this.canvas.focus();
    };
    this.part("unpick").onclick = () => this.change(() => this.describe(-1));
    this.root.onkeydown = (event) => event.key === "Escape" && this.part("unpick").click();
  }

  connectCanvas() {
    const { camera, canvas } = this;
    followGestures(canvas, {
      drag: (dx, dy, pans) => this.change(() => (pans ? camera.pan(dx, dy) : camera.orbit(dx, dy))),
      zoom: (factor, at) => this.change(() => this.zoom(factor, at)),
      tap: (at) => this.change(() => this.describe(this.pick(at))),
      doubleTap: (at) => this.change(() => this.centre(this.pick(at))),
    });
    this.observer = new ResizeObserver(() => this.requestDraw());
    this.observer.observe(canvas);
    canvas.addEventListener("webglcontextlost", (event) => {
      if (!this.root.isConnected) return;
      event.preventDefault(); // asks the browser to restore it
      this.renderer = null;
      this.tell("The graphics were reset. If the cloud does not come back, reload the page: it keeps your view.");
    });
    canvas.addEventListener("webglcontextrestored", () => this.startRenderer());
  }

  startRenderer() {
    const gl = this.canvas.getContext("webgl2", { antialias: false, depth: false, preserveDrawingBuffer: true });
    if (!gl) return this.tell("This page needs WebGL 2, which this browser lacks or has switched off.");
    try {
      this.renderer = new PointRenderer(gl, this.positions);
    } catch (error) {
      return this.tell(`This browser's WebGL cannot draw the cloud. ${error.message}`);
    }
    this.tell("");
    this.recolour();
  }

  tell(message) {
    Object.assign(this.part("message"), { textContent: message, hidden: !message });
  }

  /** The colouring is a key without a value, as in #error. */
  readAddress() {
    const state = address.read();
    const keys = [...state].filter(([, value]) => !value).map(([key]) => key.toLowerCase());
    for (const colouring of this.colourings) {
      const entries = (state.get(`hide ${colouring.key}`) ?? "").split(",").map(parseFloat);
      colouring.hidden = new Set(entries.filter((entry) => colouring.entries[entry]));
    }
    const view = address.numbers("view", 6);
    view ? (this.camera.state = view) : this.camera.reset();
    this.part("size").value = address.numbers("size", 1)?.[0] ?? 0;
    this.part("shading").checked = state.get("shading") !== "off";
    const linked = this.colourings.find(({ key }) => keys.includes(key));
    this.show(linked ?? this.colourings.find(({ name }) => name === this.scene.first));
    const point = address.numbers("point", 1)?.[0];
    this.describe(Number.isInteger(point) && point >= 0 && 3 * point < this.positions.length ? point : -1);
  }

  change(action) {
    action?.();
    this.requestDraw();
    const state = Object.fromEntries([...address.read()].filter(([, value]) => !value).map(([key]) => [key, null]));
    for (const { key, hidden } of this.colourings) {
      state[key] = key === this.shown.key ? "" : null;
      state[`hide ${key}`] = [...hidden].join() || null;
    }
    address.write({
      ...state,
      view: this.camera.state.map((value) => Number(value.toPrecision(7))).join(),
      size: Number(this.part("size").value) || null,
      shading: this.part("shading").checked ? null : "off",
      point: this.picked < 0 ? null : this.picked,
    });
  }

  show(shown) {
    this.shown = shown;
    for (const colouring of this.colourings) colouring.button.setAttribute("aria-pressed", colouring === shown);
    this.part("legend").replaceChildren(...shown.legend((colouring, entry) => this.toggle(colouring, entry)));
    this.part("note").textContent = shown.note;
    this.recolour();
  }

  toggle({ hidden }, entry) {
    if (!hidden.delete(entry)) hidden.add(entry);
    this.change(() => this.recolour());
  }

  recolour() {
    this.shown.paint(this.rgba.fill(255));
    for (const colouring of this.colourings) colouring.hide(this.rgba);
    if (!this.rgba[4 * this.picked + 3]) this.describe(-1);
    this.renderer?.setColours(this.rgba);
    for (const row of this.part("legend").querySelectorAll("button")) {
      row.setAttribute("aria-pressed", !this.shown.hidden.has(Number(row.value)));
    }
    const chips = this.colourings.flatMap((colouring) =>
      [...colouring.hidden].map((entry) => {
        const properties = { title: "Show it again", onclick: () => this.toggle(colouring, entry) };
        return element("button", properties, `${colouring.subject}: ${colouring.entries[entry][0]}\u00a0×`);
      }),
    );
    this.part("chips").replaceChildren(...chips);
    this.part("filters").hidden = !chips.length;
    this.requestDraw();
  }

  position(index) {
    return [...this.positions.subarray(3 * index, 3 * index + 3)];
  }

  /** The point that is drawn at this pixel, or else the nearest one within reach, or else -1. */
  pick([x, y]) {
    const { positions, rgba, camera } = this;
    const project = camera.projection();
    const size = (this.pointScale() * pointSpacing(rgba.length / 4) * camera.focus) / 2;
    let [best, bestGap, bestDepth] = [-1, PICK_RADIUS, Infinity];
    for (let index = 0; 3 * index < positions.length; index++) {
      const seen = project(positions[3 * index], positions[3 * index + 1], positions[3 * index + 2]);
      if (Math.abs(seen[0] - x) > 2 * PICK_RADIUS || seen[2] < 1e-6 || !rgba[4 * index + 3]) continue;
      const gap = Math.max(Math.hypot(seen[0] - x, seen[1] - y) - clamp(size / seen[2], 1, 13), 0);
      if (gap < bestGap || (gap === bestGap && seen[2] < bestDepth)) [best, bestGap, bestDepth] = [index, gap, seen[2]];
    }
    return best;
  }

  /** Toward the surface under the pointer, which is looked for once a gesture. */
  zoom(factor, at) {
    const [now, last] = [performance.now(), this.lastZoom];
    const goesOn = last && now - last.time < 300 && Math.hypot(at[0] - last.at[0], at[1] - last.at[1]) < 40;
    const index = goesOn ? -1 : this.pick(at);
    if (index >= 0) this.camera.focusAt(this.camera.projection()(...this.position(index))[2]);
    this.camera.zoom(factor, at);
    this.lastZoom = { time: performance.now(), at };
  }

  centre(index) {
    if (index < 0) return;
    this.camera.focusAt(this.camera.projection()(...this.position(index))[2]);
    this.camera.target = this.position(index);
  }

  describe(index) {
    this.picked = index;
    this.part("point").hidden = this.part("marker").hidden = index < 0;
    if (index < 0) return;
    const { centre, toFile, decimals } = this.scene;
    const rows = [..."xyz"].map((name, axis) => {
      return [name, (centre[axis] + dot(toFile[axis], this.position(index))).toFixed(decimals[axis])];
    });
    for (const colouring of this.colourings) {
      const onclick = () => this.toggle(colouring, colouring.values[index]);
      const hide = element("button", { onclick, ariaLabel: `Hide this ${colouring.subject}` }, "Hide");
      rows.push([colouring.name, colouring.valueAt(index), ...(colouring.entries.length ? [hide] : [])]);
    }
    const cells = ([name, ...value]) => [element("dt", {}, name), element("dd", {}, ...value)];
    this.part("values").replaceChildren(...rows.flatMap(cells));
  }

  pointScale() {
    return 2 ** this.part("size").value;
  }

  requestDraw() {
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.pending = 0;
    this.renderer?.draw(this.camera, this.pointScale(), this.part("shading").checked);
    if (this.picked < 0) return;
    const [x, y, depth] = this.camera.projection()(...this.position(this.picked));
    Object.assign(this.part("marker").style, { left: `${x}px`, top: `${y}px`, opacity: depth > 0 ? 1 : 0 });
  }
}
