// The large view of an indexed image. It lies over any tab, and has its place in the address.

import { address, changed, go, onAddress } from "./address.js";
import { call } from "./api.js";
import { imageElement } from "./images.js";
import { button, element } from "./parts.js";
import { fileName } from "./wording.js";

const SIDE = 1600;
const dialog = document.getElementById("viewer");
const find = (selector) => dialog.querySelector(selector);
let shown = null;

export function openView({ index, id }, replaces = false) {
  const { tab, params } = address();
  go(tab, changed(params, { view: id, of: index }), { replaces, state: replaces ? history.state : "opened" });
}

export const withoutView = (params) => changed(params, { view: null, of: null });

function leave() {
  const { tab, params } = address();
  if (!params.has("view")) return;
  if (history.state === "opened") history.back();
  else go(tab, withoutView(params), { replaces: true });
}

async function copyPath() {
  find(".path").select();
  // A page that is not on loopback or behind TLS has no clipboard object.
  await (navigator.clipboard?.writeText(find(".path").value) ?? document.execCommand("copy"));
  find(".status").textContent = "Copied.";
}

async function show(image) {
  shown = image;
  for (const part of ["h2", "dl", ".status"]) find(part).replaceChildren();
  find(".path").value = "";
  find(".large").replaceChildren(imageElement(image, "The image", SIDE));
  if (!dialog.open) dialog.showModal();
  const { hits } = await call("browse", { index: image.index, ids: [image.id] });
  if (shown !== image) return;
  if (!hits.length) throw new Error("The index does not have this image.");
  const [{ image: path, columns, copies }] = hits;
  const cells = [...Object.entries(columns), ...copies.map((copy) => ["copy", copy])];
  const text = (cell) => (cell === null ? "" : typeof cell === "string" ? cell : JSON.stringify(cell));
  find("h2").textContent = find(".large img").alt = fileName(path);
  find(".path").value = path;
  find("dl").append(...cells.flatMap(([name, cell]) => [element("dt", {}, name), element("dd", { dir: "auto" }, text(cell))]));
}

// `actions` are [title, function of a chosen image]. `sequence` gives {ids, more} of what lies under the view.
export function startViewer(actions, sequence) {
  async function step(by) {
    const from = shown;
    const under = sequence(from.index);
    const place = under?.ids().indexOf(from.id) ?? -1;
    if (place >= 0 && place + by >= under.ids().length) await under.more?.();
    const id = place < 0 ? null : under.ids()[place + by];
    if (shown !== from) return;
    if (id) openView({ index: from.index, id }, true);
    else find(".status").textContent = `There is no ${by < 0 ? "previous" : "next"} image.`;
  }

  const chosen = () => ({ image: shown, preview: shown, name: find("h2").textContent });
  find(".actions").append(...actions.map(([title, act]) => button(title, () => act(chosen()))));
  find(".previous").onclick = () => step(-1);
  find(".next").onclick = () => step(1);
  find(".copy").onclick = copyPath;
  find(".close").onclick = leave;
  dialog.oncancel = (event) => {
    event.preventDefault();
    leave();
  };
  dialog.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by && !event.altKey && !event.target.matches("input")) step(by);
  };
  onAddress(({ params }) => {
    if (params.has("view")) {
      const image = { index: params.get("of") ?? "", id: params.get("view") };
      if (image.id === shown?.id) return;
      show(image).catch((error) => shown === image && (find(".status").textContent = error.message));
    } else if (shown) {
      dialog.close();
      document.querySelector(`section:not([hidden]) [data-id="${CSS.escape(shown.id)}"]`)?.focus();
      shown = null;
    }
  });
}
