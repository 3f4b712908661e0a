"use strict";

const DOUBT_RAMP = ["#f4f1e4", "#fdd27a", "#f58a3c", "#d7302f"];
const LEAST_TILE = 5; // pixels, so that a far-flung tile can be seen and hit

/** The tiles from above: shaded terrain, tinted by doubt. */
class TileMap {
  constructor(canvas, tiles, relief, actions) {
    this.canvas = canvas;
    this.tiles = tiles.filter(({ box }) => box);
    this.side = relief.side;
    this.atlas = tintedAtlas(tiles, relief);
    this.view = null; // x, y and units per pixel; null fits the survey, whatever the size of the canvas
    this.whole = [Math.min, Math.max].map((limit, corner) =>
      [0, 1].map((axis) => this.tiles.reduce((end, { box }) => limit(end, box[corner][axis]), limit())),
    );
    this.whole = this.whole.map((corner) => corner.map((end) => (Number.isFinite(end) ? end : 0)));
    this.onMove = actions.move;
    followGestures(canvas, {
      drag: (dx, dy) => this.shift(dx, dy, 1),
      zoom: (factor, [x, y]) => {
        const [dx, dy] = [x - canvas.clientWidth / 2, y - canvas.clientHeight / 2];
        this.shift((factor - 1) * dx, (factor - 1) * dy, factor);
      },
      hover: (at) => (canvas.title = this.tileAt(at)?.name ?? ""),
      tap: (at) => actions.select(this.tileAt(at)),
      doubleTap: (at) => actions.open(this.tileAt(at)),
    });
    new ResizeObserver(() => this.requestDraw()).observe(canvas);
  }

  fitting([low, high], margin) {
    const { clientWidth, clientHeight } = this.canvas;
    const step = margin * Math.max((high[0] - low[0]) / clientWidth, (high[1] - low[1]) / clientHeight);
    return [(low[0] + high[0]) / 2, (low[1] + high[1]) / 2, step > 0 && step < Infinity ? step : 1];
  }

  get frame() {
    return this.view ?? this.fitting(this.whole, 1.1);
  }

  move(view) {
    this.view = view;
    this.onMove(view);
    this.requestDraw();
  }

  shift(dx, dy, factor) {
    const [x, y, step] = this.frame;
    this.move([x - dx * step, y + dy * step, clamp(step * factor, 1e-10, 1e7)]);
  }

  /** Goes to a tile that is out of sight, or too small to make out. */
  reveal(tile) {
    if (!tile.box) return;
    const [left, top, width, height] = this.placement()(tile);
    const inSight = left > 0 && top > 0 && left + width < this.canvas.clientWidth && top + height < this.canvas.clientHeight;
    if (!inSight || Math.max(width, height) < 20) this.move(this.fitting(tile.box, 4));
  }

  /** A function from a tile to its left, top, width and height. */
  placement() {
    const [[x, y, step], { clientWidth, clientHeight }] = [this.frame, this.canvas];
    return ({ box: [low, high] }) => {
      const [width, height] = [0, 1].map((axis) => Math.max((high[axis] - low[axis]) / step, LEAST_TILE));
      const middle = [((low[0] + high[0]) / 2 - x) / step, (y - (low[1] + high[1]) / 2) / step];
      return [middle[0] + (clientWidth - width) / 2, middle[1] + (clientHeight - height) / 2, width, height];
    };
  }

  tileAt([x, y]) {
    const place = this.placement();
    return this.tiles.findLast((tile) => {
      const [left, top, width, height] = place(tile);
      return x >= left && x <= left + width && y >= top && y <= top + height;
    });
  }

  requestDraw() {
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.pending = 0;
    const { canvas, side, atlas, canvas: { clientWidth, clientHeight } } = this;
    const [ratio, place, columns] = [window.devicePixelRatio, this.placement(), atlas.width / side];
    Object.assign(canvas, { width: clientWidth * ratio, height: clientHeight * ratio });
    const pen = canvas.getContext("2d");
    pen.scale(ratio, ratio);
    for (const tile of this.tiles) {
      const [left, top, width, height] = place(tile);
      if (left > clientWidth || top > clientHeight || left + width < 0 || top + height < 0) continue;
      const [column, row] = [tile.index % columns, Math.floor(tile.index / columns)];
      // Half a pixel short on each side, or smoothing would blend in the next picture of the atlas.
      pen.drawImage(atlas, column * side + 0.5, row * side + 0.5, side - 1, side - 1, left, top, width, height);
      pen.strokeStyle = tile.state === "finished" ? "#12161e88" : "#4f9be8";
      pen.lineWidth = tile.state === "finished" ? 1 : 3;
      if (width > 16 || tile.state !== "finished") pen.strokeRect(left, top, width, height);
    }
    Object.assign(pen, { strokeStyle: "#ffffff", lineWidth: 3 });
    if (this.selected?.box) pen.strokeRect(...place(this.selected));
  }
}

function tintedAtlas(tiles, { pixels, width, side }) {
  const shades = decode(pixels);
  const image = new ImageData(width, shades.length / width);
  shades.forEach((shade, at) => {
    const tile = tiles[Math.floor(at / width / side) * (width / side) + Math.floor((at % width) / side)];
    if (!tile) return;
    const light = shade ? 0.15 + shade / 240 : 0.6;
    for (let channel = 0; channel < 3; channel++) image.data[4 * at + channel] = tile.tint[channel] * light;
    image.data[4 * at + 3] = 255;
  });
  const atlas = element("canvas", { width, height: image.height });
  atlas.getContext("2d").putImageData(image, 0, 0);
  return atlas;
}
