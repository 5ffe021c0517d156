// The map of a collection. A region is [left, top, right, bottom], each from 0 to 1.

import { call, withQuery } from "./api.js";
import { imageElement } from "./images.js";
import { button } from "./parts.js";
import { openView } from "./viewer.js";
import { counted } from "./wording.js";

const [ACROSS, DOWN] = [11, 7]; // cells, each of which shows one of its images
const STEP = 0.04;
const within = (value) => Math.max(0, Math.min(1, value));
const percent = (fraction) => `${100 * fraction}%`;

function landmarks(points) {
  const nearest = new Map();
  points.forEach(([x, y], place) => {
    const [column, row] = [x * ACROSS, y * DOWN];
    const cell = `${Math.floor(column)} ${Math.floor(row)}`;
    const distance = Math.max(Math.abs((column % 1) - 0.5), Math.abs((row % 1) - 0.5));
    if (distance < (nearest.get(cell)?.distance ?? 0.3)) nearest.set(cell, { distance, place });
  });
  return [...nearest.values()].map(({ place }) => place);
}

// `choose` gets a region, or null for none.
export function collectionMap(holder, choose) {
  const [plane, canvas, box, thumbnails] = [".plane", "canvas", ".box", ".landmarks"].map((part) => holder.querySelector(part));
  const words = holder.querySelector(".status");
  let shown = null;
  let region = null;
  let start = null;

  function mark(marked) {
    region = marked;
    box.hidden = !marked;
    if (!marked) return;
    const [left, top, right, bottom] = marked;
    Object.assign(box.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
  }

  function draw(index, { ids, points, total }) {
    const context = canvas.getContext("2d");
    const radius = points.length > 1500 ? 3 : 5;
    context.fillStyle = getComputedStyle(canvas).color;
    for (const [x, y] of points) {
      context.beginPath();
      context.arc(x * canvas.width, y * canvas.height, radius, 0, 2 * Math.PI);
      context.fill();
    }
    thumbnails.replaceChildren(...landmarks(points).map((place) => {
      const image = { index, id: ids[place] };
      const made = button(imageElement(image, "An image of the map", 128), () => openView(image), { tabIndex: -1 });
      Object.assign(made.style, { left: percent(points[place][0]), top: percent(points[place][1]) });
      return made;
    }));
    const sample = points.length < total ? `${points.length.toLocaleString("en")} of ` : "";
    words.textContent = `The dots are ${sample}${counted(total, "image")}. Drag over a region, or move a frame with the arrow keys, size it with + and −, and press Enter.`;
  }

  function at(event) {
    const { left, top, width, height } = plane.getBoundingClientRect();
    return [within((event.clientX - left) / width), within((event.clientY - top) / height)];
  }

  plane.ondragstart = () => false;
  plane.onpointerdown = (event) => (start = at(event));
  plane.onpointercancel = () => (start = null);
  plane.onpointermove = (event) => {
    if (!start || !event.buttons) return;
    const [x, y] = at(event);
    if (Math.hypot(x - start[0], y - start[1]) > 0.01) plane.setPointerCapture(event.pointerId); // Less is a click.
    if (plane.hasPointerCapture(event.pointerId)) mark([Math.min(x, start[0]), Math.min(y, start[1]), Math.max(x, start[0]), Math.max(y, start[1])]);
  };
  plane.onpointerup = (event) => {
    start = null;
    if (plane.hasPointerCapture(event.pointerId)) choose(region);
  };
  plane.onkeydown = (event) => {
    const moves = {
      ArrowLeft: [-1, 0, -1, 0], ArrowRight: [1, 0, 1, 0], ArrowUp: [0, -1, 0, -1], ArrowDown: [0, 1, 0, 1],
      "+": [-1, -1, 1, 1], "=": [-1, -1, 1, 1], "-": [1, 1, -1, -1],
    };
    if (event.key === "Enter" && region) return choose(region);
    if (event.key === "Escape") return choose(null);
    if (event.altKey || event.ctrlKey || event.metaKey || !(event.key in moves)) return;
    event.preventDefault();
    const moved = (region ?? [0.4, 0.4, 0.6, 0.6]).map((edge, side) => within(edge + STEP * moves[event.key][side]));
    if (moved[2] - moved[0] > 0.01 && moved[3] - moved[1] > 0.01) mark(moved);
  };

  // With no index, the map is put away.
  return async function show(index, marked) {
    holder.hidden = !index;
    mark(marked);
    const wanted = index && `${index.rows} ${index.name}`;
    if (!index || wanted === shown) return;
    shown = wanted;
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    thumbnails.replaceChildren();
    words.textContent = "Drawing the map…";
    try {
      const map = await call(withQuery("map", { index: index.name }));
      if (wanted === shown) draw(index.name, map);
    } catch (error) {
      shown = null;
      words.textContent = error.message;
    }
  };
}
