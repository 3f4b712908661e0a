"use strict";

const RAMP = ["#3b3f8f", "#2f7fb5", "#2fb5a0", "#9bd65a", "#fde74c"];
const MISSING = "#596273";
const LISTED_OBJECTS = 100;

/** One way to colour the points. Its hidden entries are hidden in all the others too. */
class Colouring {
  constructor(description) {
    Object.assign(this, description, { values: decode(description.values), hidden: new Set() });
    this.key = this.name.toLowerCase();
    this.subject ||= this.key;
    this.counts = this.entries.map(() => 0);
    if (this.entries.length) for (const value of this.values) this.counts[value]++;
  }

  /** Fills in red, green and blue, of four bytes a point. */
  paint(rgba) {
    const { kind, values, limits: [low, high] } = this;
    if (kind === "rgb") {
      for (let index = 0; index < values.length; index++) rgba[index + Math.floor(index / 3)] = values[index];
      return;
    }
    const steps = () => [channels(MISSING), ...Array.from({ length: 255 }, (_, step) => rampColour(RAMP, step / 254))];
    const colours = kind === "ramp" ? steps() : this.entries.map(([, hex]) => channels(hex));
    const table = new Uint32Array(Uint8Array.from(colours.flatMap((rgb) => [...rgb, 255])).buffer);
    const step = (value) => 1 + Math.round(254 * clamp((value - low) / (high - low || 1), 0, 1)) || 0;
    const packed = new Uint32Array(rgba.buffer);
    values.forEach((value, index) => (packed[index] = table[kind === "ramp" ? step(value) : value]));
  }

  /** Sets the fourth byte of its hidden points to 0. */
  hide(rgba) {
    if (this.hidden.size) this.values.forEach((value, index) => this.hidden.has(value) && (rgba[4 * index + 3] = 0));
  }

  valueAt(index) {
    if (this.kind === "rgb") return this.values.subarray(3 * index, 3 * index + 3).join(", ");
    const value = this.values[index];
    if (this.kind !== "ramp") return this.entries[value][0];
    return Number.isNaN(value) ? "no data" : String(Number(value.toPrecision(6)));
  }

  legend(toggle) {
    if (this.kind === "rgb") return [];
    if (this.kind === "ramp") {
      const [low, high] = this.limits.map(Math.fround);
      const clipped = [this.values.some((value) => value < low), this.values.some((value) => value > high)];
      return colourBar(RAMP, [low, high].map((limit) => Number(limit.toPrecision(5))), this.unit, clipped);
    }
    const present = [...this.counts.keys()].filter((entry) => this.counts[entry]);
    if (this.kind !== "objects") return present.map((entry) => this.row(entry, toggle));
    present.sort((a, b) => this.counts[b] - this.counts[a]);
    const rows = present.slice(0, LISTED_OBJECTS).map((entry) => this.row(entry, toggle));
    const rest = "These are the largest. Click any other in the cloud to name or hide it.";
    return present.length > LISTED_OBJECTS ? [...rows, element("p", {}, rest)] : rows;
  }

  row(entry, toggle) {
    const [[name, colour], count] = [this.entries[entry], this.counts[entry]];
    const [share, title] = [count / this.values.length, counted(count, "point")];
    const amount = element("small", {}, share < 0.001 ? title : percent(share));
    const row = element("button", { title, value: entry }, swatch(colour), element("span", {}, name), amount);
    row.onclick = () => toggle(this, entry);
    return row;
  }
}
