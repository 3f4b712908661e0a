"use strict";

const PAGE_ROWS = 100;
const STATES = ["finished", "stale", "missing", "failed"];
const byId = (id) => document.getElementById(id);

class CheckPage {
  constructor({ title, summary, classes, tiles, relief }) {
    this.tiles = tiles;
    byId("survey-title").textContent = title;
    byId("survey-summary").textContent = summary;
    this.tint(relief.note);
    this.map = new TileMap(byId("map"), tiles, relief, {
      move: (view) => address.write({ map: view?.join() ?? null }),
      select: (tile) => this.select(tile),
      open: (tile) => tile?.view && this.open(tile),
    });
    this.columns = this.describeColumns(classes);
    this.connectControls();
    window.addEventListener("hashchange", () => this.readAddress());
    this.readAddress();
  }

  /** One very doubtful tile must not make all the others look alike. */
  tint(note) {
    const doubts = this.tiles.flatMap(({ doubt }) => doubt ?? []).sort((a, b) => a - b);
    const high = doubts[Math.ceil(0.98 * (doubts.length - 1))] || 1;
    const low = doubts[0] < high ? doubts[0] : 0;
    this.tiles.forEach((tile, index) => {
      tile.index = index;
      tile.labelled = tile.classes.reduce((sum, count) => sum + count, 0);
      tile.tint = tile.doubt === null ? channels(MISSING) : rampColour(DOUBT_RAMP, (tile.doubt - low) / (high - low));
    });
    const bar = colourBar(DOUBT_RAMP, [low, high].map(percent), "doubt", [false, doubts.at(-1) > high]);
    const outline = this.tiles.some(({ box, state }) => box && state !== "finished") ? " Blue outline: not finished." : "";
    byId("scale").append(...bar, element("p", {}, note + outline));
  }

  /** Each has a heading, a value to sort by (null comes last) and the content of a cell. */
  describeColumns(classes) {
    const button = (text, onclick) => element("button", { onclick, title: text }, text);
    const shares = classes.map(([name, colour], at) => ({
      key: `class ${name}`,
      heading: [swatch(colour), name],
      value: (tile) => (tile.labelled ? tile.classes[at] / tile.labelled : null),
      cell: (_, share) => [percent(share)],
    }));
    const nameCell = (tile) => [button(tile.name, () => this.select(tile, true))];
    const stateCell = ({ state, reason }) => [element("span", { className: state, title: reason }, state)];
    const doubtCell = ({ doubt, tint }) => [swatch(`rgb(${tint.map(Math.round)})`), percent(doubt)];
    const viewCell = (tile) => [button("View", () => this.open(tile))];
    return [
      { key: "name", heading: ["Tile"], value: ({ index }) => index, cell: nameCell },
      { key: "doubt", heading: ["Doubt"], value: ({ doubt }) => doubt, cell: doubtCell },
      { key: "state", heading: ["State"], value: ({ state }) => STATES.indexOf(state), cell: stateCell },
      { key: "view", heading: ["3D"], value: ({ view }) => (view ? 1 : null), cell: viewCell },
      { key: "points", heading: ["Points"], value: ({ points }) => points, cell: (_, count) => [count.toLocaleString("en")] },
      ...shares,
    ];
  }

  connectControls() {
    for (const column of this.columns) {
      const onclick = () => {
        this.rising = column === this.sorted ? !this.rising : column.key === "name";
        this.sorted = column;
        this.list(0);
      };
      column.head = element("th", { scope: "col" }, element("button", { onclick }, ...column.heading));
      document.querySelector("thead tr").append(column.head);
    }
    byId("state").append(...STATES.map((state) => element("option", {}, state)));
    byId("search").oninput = byId("state").oninput = () => this.list(0);
    byId("previous").onclick = () => this.list(this.page - 1);
    byId("next").onclick = () => this.list(this.page + 1);
    byId("fit").onclick = () => this.map.move(null);
  }

  readAddress() {
    const state = address.read();
    const tile = this.tiles.find(({ name }) => name === state.get("tile"));
    this.sorted = this.columns.find(({ key }) => key === state.get("sort")) ?? this.columns[1];
    this.rising = state.get("order") === "rising";
    byId("search").value = state.get("find") ?? "";
    byId("state").value = STATES.includes(state.get("state")) ? state.get("state") : "";
    const view = address.numbers("map", 3);
    this.map.view = view?.[2] > 0 ? view : null;
    this.select(tile);
    this.showViewer(state.get("in") === "3d" && tile?.view ? tile : null);
  }

  matching() {
    const [text, wanted] = [byId("search").value.trim().toLowerCase(), byId("state").value];
    const tiles = this.tiles.filter(({ name, state }) => name.toLowerCase().includes(text) && (!wanted || state === wanted));
    const rank = (tile) => (this.rising ? 1 : -1) * (this.sorted.value(tile) ?? (this.rising ? 1e300 : -1e300));
    return tiles.sort((a, b) => rank(a) - rank(b));
  }

  /** Without a page, the one that holds the selected tile. */
  list(page) {
    const tiles = this.matching();
    this.page = page ?? Math.floor(Math.max(tiles.indexOf(this.map.selected), 0) / PAGE_ROWS);
    const start = this.page * PAGE_ROWS;
    this.listed = tiles.slice(start, start + PAGE_ROWS);
    document.querySelector("tbody").replaceChildren(...this.listed.map((tile) => this.row(tile)));
    byId("rows").scrollTop = 0;
    for (const column of this.columns) {
      column.head.setAttribute("aria-sort", column !== this.sorted ? "none" : this.rising ? "ascending" : "descending");
    }
    const stop = start + this.listed.length;
    byId("range").textContent = stop ? `${start + 1} to ${stop} of ${counted(tiles.length, "tile")}` : "No such tile";
    byId("previous").disabled = !start;
    byId("next").disabled = stop >= tiles.length;
    const [find, state] = [byId("search").value || null, byId("state").value || null];
    address.write({ sort: this.sorted.key, order: this.rising ? "rising" : null, find, state });
  }

  row(tile) {
    const cells = this.columns.map(({ value, cell }) => (value(tile) === null ? [] : cell(tile, value(tile))));
    const row = element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
    row.setAttribute("aria-current", tile === this.map.selected);
    return row;
  }

  select(tile, fromTable) {
    this.map.selected = tile;
    this.map.requestDraw();
    address.write({ tile: tile?.name ?? null });
    byId("selected").replaceChildren(...this.describe(tile));
    fromTable ? this.map.reveal(tile) : this.list();
    const rows = document.querySelector("tbody").children;
    this.listed.forEach((listed, at) => rows[at].setAttribute("aria-current", listed === tile));
    if (!fromTable) byId("rows").scrollTop = (rows[this.listed.indexOf(tile)]?.offsetTop ?? 0) - 60;
  }

  describe(tile) {
    if (!tile) return [element("p", {}, "Doubt is the share of points that the model expects to have wrong. Check the most doubtful tiles first.")];
    return [
      element("strong", {}, tile.name),
      tile.view ? element("button", { onclick: () => this.open(tile) }, "View in 3D") : "",
      tile.reason ? element("p", { className: tile.state }, `${tile.state}: ${tile.reason}`) : "",
      tile.command ? element("p", {}, `${tile.view ? "In full" : "In 3D"}: `, element("code", {}, tile.command)) : "",
    ];
  }

  /** As a step in the browser's history, so that Back leads to the map. */
  open(tile) {
    this.select(tile, true);
    address.flush();
    this.opener = document.activeElement;
    history.pushState({ fromMap: true }, "", `${location.hash}&in=3d`);
    this.showViewer(tile);
  }

  showViewer(tile) {
    if (tile === this.viewed) return;
    this.viewed = tile;
    this.viewer?.close();
    this.viewer = tile && new Viewer(readData(tile.view), document.body);
    byId("check").inert = Boolean(tile);
    if (!tile) return this.opener?.focus();
    const onclick = () => (history.state?.fromMap ? history.back() : (location.hash = new URLSearchParams({ tile: tile.name })));
    this.viewer.part("title").before(element("button", { id: "back", onclick }, "‹ All tiles"));
    byId("back").focus();
  }
}

const page = new CheckPage(readData("survey"));
