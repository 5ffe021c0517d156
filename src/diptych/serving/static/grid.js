// Grids of images. Tab passes a grid in one step, and the arrow keys move within it.

import { imageElement } from "./images.js";
import { button, element } from "./parts.js";
import { openView } from "./viewer.js";
import { counted, fileName } from "./wording.js";

export function withArrowKeys(list, selector) {
  const items = () => [...list.querySelectorAll(selector)];
  list.addEventListener("focusin", (event) => {
    const focused = event.target.closest(selector);
    for (const item of focused ? list.querySelectorAll("[tabindex='0']") : []) item.tabIndex = -1;
    if (focused) focused.tabIndex = 0;
  });
  list.addEventListener("keydown", (event) => {
    const all = items();
    const place = all.indexOf(event.target);
    const across = getComputedStyle(list).gridTemplateColumns.split(" ").length;
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across, Home: -place, End: all.length };
    if (place < 0 || event.altKey || !(event.key in moves)) return;
    event.preventDefault();
    all[Math.max(0, Math.min(all.length - 1, place + moves[event.key]))].focus();
  });
}

// The hits of one search in one index. It loads more whenever its end comes near.
export class HitGrid {
  hits = [];
  isWhole = false;
  #offset = 0;
  #loading = null;

  // `pageAt` gives {hits, total, notes, isLast} for an offset.
  constructor(index, pageAt, signal) {
    this.index = index;
    this.pageAt = pageAt;
    this.list = element("ol", { className: "hits" });
    this.count = element("small");
    this.end = element("p", { className: "status end" });
    this.node = element("div", {}, element("h2", {}, `${index.name} `, this.count), this.list, this.end);
    withArrowKeys(this.list, "li > button");
    this.nearEnd = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && this.more(), { rootMargin: "600px" });
    signal.addEventListener("abort", () => this.nearEnd.disconnect());
  }

  // Returns the page's notes.
  more() {
    if (this.isWhole) return Promise.resolve([]);
    return (this.#loading ??= this.#load().finally(() => (this.#loading = null)));
  }

  async #load() {
    this.nearEnd.unobserve(this.end);
    try {
      const { hits, total, notes, isLast } = await this.pageAt(this.#offset);
      const shown = new Set(this.hits.map((hit) => hit.id));
      for (const hit of hits.filter((hit) => !shown.has(hit.id))) this.#add(hit);
      this.#offset += hits.length;
      this.isWhole = isLast;
      this.count.textContent = total === undefined ? `by ${this.index.model}` : counted(total, "image");
      const nothing = this.index.indexing.is_running ? "No image yet." : "No image passes.";
      Object.assign(this.end, { className: "status end", textContent: this.hits.length ? "" : nothing });
      if (!isLast) this.nearEnd.observe(this.end);
      return notes ?? [];
    } catch (error) {
      this.end.className = "status end error";
      this.end.replaceChildren(`${this.index.name}: ${error.message} `, button("Try again", () => this.more()));
      return [];
    }
  }

  #add(hit) {
    const image = { index: this.index.name, id: hit.id };
    const name = fileName(hit.image);
    const said = Object.entries(hit.columns).find(([column, cell]) => column !== "camera_date" && cell && typeof cell === "string");
    const words = [hit.score?.toFixed(3), said?.[1] ?? name].filter(Boolean).join(" · ");
    const opener = button(imageElement(image, name), () => openView(image), { tabIndex: this.hits.length ? -1 : 0 });
    opener.dataset.id = hit.id;
    this.hits.push(hit);
    this.list.append(element("li", {}, opener, element("p", { dir: "auto" }, words)));
  }
}
