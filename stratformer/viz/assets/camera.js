"use strict";

/** Orbits a target with z up. The cloud lies about within the unit ball. */
class OrbitCamera {
  constructor(canvas, onChange) {
    this.canvas = canvas;
    this.onChange = onChange;
    this.focalLength = 2.8; // in half heights of the canvas
    this.pointers = new Map();
    this.reset();
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("pointerdown", (event) => this.pointers.set(event.pointerId, event));
    window.addEventListener("pointermove", (event) => this.drag(event));
    for (const type of ["pointerup", "pointercancel"]) {
      window.addEventListener(type, (event) => this.pointers.delete(event.pointerId));
    }
    canvas.addEventListener("wheel", (event) => this.scroll(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.press(event));
  }

  reset(azimuth = -1.1, elevation = 0.62) {
    const aspect = this.canvas.clientWidth / this.canvas.clientHeight || 1;
    Object.assign(this, { azimuth, elevation, target: [0, 0, -0.08], distance: 2.75 / Math.min(aspect / 1.15, 1) });
    this.onChange();
  }

  /** Unit vectors to the right, upward and toward the eye. */
  axes() {
    const [ca, sa] = [Math.cos(this.azimuth), Math.sin(this.azimuth)];
    const [ce, se] = [Math.cos(this.elevation), Math.sin(this.elevation)];
    return [[-sa, ca, 0], [-se * ca, -se * sa, ce], [ce * ca, ce * sa, se]];
  }

  orbit(dx, dy) {
    this.azimuth -= dx * 0.006;
    this.elevation = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, this.elevation + dy * 0.006));
    this.onChange();
  }

  pan(dx, dy) {
    const [right, up] = this.axes();
    const step = (2 * this.distance) / (this.focalLength * this.canvas.clientHeight);
    this.target = this.target.map((value, axis) => value + step * (dy * up[axis] - dx * right[axis]));
    this.onChange();
  }

  zoom(factor) {
    this.distance = Math.max(1e-4, Math.min(1e3, this.distance * factor));
    this.onChange();
  }

  drag(event) {
    const last = this.pointers.get(event.pointerId);
    if (!last) return;
    this.pointers.set(event.pointerId, event);
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    const other = [...this.pointers.values()].find((pointer) => pointer !== event);
    if (other) {
      const gap = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
      this.zoom(gap(last) / gap(event));
      this.pan(dx / 2, dy / 2);
    } else if (event.shiftKey || event.buttons > 1) {
      this.pan(dx, dy);
    } else {
      this.orbit(dx, dy);
    }
  }

  scroll(event) {
    event.preventDefault();
    this.zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.04 : 0.0015)));
  }

  press(event) {
    const step = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] }[event.key];
    if (step) event.shiftKey ? this.pan(...step) : this.orbit(...step);
    if (event.key === "+" || event.key === "-") this.zoom(event.key === "+" ? 0.85 : 1 / 0.85);
  }
}
