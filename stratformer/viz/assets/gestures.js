"use strict";

/** Turns mouse, touch and keys on a canvas into calls of drag(dx, dy, pans), zoom(factor, at), tap and doubleTap(at). */
function followGestures(canvas, actions) {
  const pointers = new Map();
  let travelled = 0;
  const place = ({ clientX, clientY }) => {
    const { left, top } = canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  const on = (type, listener) => canvas.addEventListener(type, listener, { passive: false });

  on("contextmenu", (event) => event.preventDefault());
  on("pointerdown", (event) => {
    if (!pointers.size) travelled = 0;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, place(event));
  });
  for (const type of ["pointerup", "pointercancel"]) on(type, (event) => pointers.delete(event.pointerId));
  on("pointermove", (event) => {
    const [last, now] = [pointers.get(event.pointerId), place(event)];
    if (!last) return actions.hover?.(now);
    pointers.set(event.pointerId, now);
    const [dx, dy] = [now[0] - last[0], now[1] - last[1]];
    const other = [...pointers.values()].find((pointer) => pointer !== now);
    travelled += Math.hypot(dx, dy);
    if (!other) return actions.drag(dx, dy, event.shiftKey || event.buttons > 1);
    const gap = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    actions.zoom(gap(last) / gap(now), [(last[0] + other[0]) / 2, (last[1] + other[1]) / 2]);
    actions.drag(dx / 2, dy / 2, true);
  });
  on("click", (event) => travelled < 8 && event.detail < 2 && actions.tap(place(event)));
  on("dblclick", (event) => travelled < 8 && actions.doubleTap(place(event)));
  on("wheel", (event) => {
    event.preventDefault();
    actions.zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.04 : 0.0015)), place(event));
  });
  on("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const middle = [canvas.clientWidth / 2, canvas.clientHeight / 2];
    const step = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] }[event.key];
    const factor = { "+": 0.85, "=": 0.85, "-": 1 / 0.85 }[event.key];
    if (step) actions.drag(...step, event.shiftKey);
    else if (factor) actions.zoom(factor, middle);
    else if (event.key === "Enter") actions.tap(middle);
    else return;
    event.preventDefault();
  });
}
