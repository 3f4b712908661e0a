"use strict";

/** Orbits a target with z up. The cloud lies about within the unit ball. */
class OrbitCamera {
  constructor(canvas) {
    this.canvas = canvas;
    this.focalLength = 2.8; // in half heights of the canvas
    this.reset();
  }

  reset(azimuth = -1.1, elevation = 0.62) {
    this.state = [azimuth, elevation, 1, 0, 0, -0.08];
  }

  get state() {
    return [this.azimuth, this.elevation, this.range, ...this.target];
  }

  set state([azimuth, elevation, range, ...target]) {
    Object.assign(this, { azimuth, elevation, range: clamp(range, 1e-5, 1e3), target });
  }

  /** At a range of 1 the cloud fills the canvas, whatever shape that has now. */
  get distance() {
    const aspect = this.canvas.clientWidth / this.canvas.clientHeight || 1;
    return (this.range * 2.75) / Math.min(aspect / 1.15, 1);
  }

  /** Pixels per unit of length, at a depth of 1. */
  get focus() {
    return (this.focalLength * this.canvas.clientHeight) / 2;
  }

  /** Unit vectors to the right, upward and toward the eye. */
  axes() {
    const [ca, sa] = [Math.cos(this.azimuth), Math.sin(this.azimuth)];
    const [ce, se] = [Math.cos(this.elevation), Math.sin(this.elevation)];
    return [[-sa, ca, 0], [-se * ca, -se * sa, ce], [ce * ca, ce * sa, se]];
  }

  /** A function from a point to its pixel and depth. It reuses one array, since it is called for every point. */
  projection() {
    const [[right, up, back], [tx, ty, tz]] = [this.axes(), this.target];
    const { focus, distance, canvas: { clientWidth, clientHeight } } = this;
    const [offset, seen] = [[0, 0, 0], [0, 0, 0]];
    return (x, y, z) => {
      offset[0] = x - tx;
      offset[1] = y - ty;
      offset[2] = z - tz;
      seen[2] = distance - dot(offset, back);
      seen[0] = clientWidth / 2 + (focus * dot(offset, right)) / seen[2];
      seen[1] = clientHeight / 2 - (focus * dot(offset, up)) / seen[2];
      return seen;
    };
  }

  orbit(dx, dy) {
    this.azimuth -= dx * 0.006;
    this.elevation = clamp(this.elevation + dy * 0.006, -Math.PI / 2, Math.PI / 2);
  }

  pan(dx, dy) {
    const [right, up] = this.axes();
    const step = this.distance / this.focus;
    this.target = this.target.map((value, axis) => value + step * (dy * up[axis] - dx * right[axis]));
  }

  /** Moves the target along the line of sight to this depth. The picture stays; later moves keep pace with it. */
  focusAt(depth) {
    const [back, shift] = [this.axes()[2], this.distance - depth];
    this.target = this.target.map((value, axis) => value + shift * back[axis]);
    this.range *= depth / this.distance;
  }

  /** What lies at this pixel stays there. */
  zoom(factor, [x, y]) {
    factor = clamp(this.range * factor, 1e-5, 1e3) / this.range;
    this.pan((factor - 1) * (x - this.canvas.clientWidth / 2), (factor - 1) * (y - this.canvas.clientHeight / 2));
    this.range *= factor;
  }
}
