// Browsing and searching. Every control changes the address, and the panel shows what the address says.

import { changed, go } from "./address.js";
import { able, catalogue, indexNamed, onCatalogue } from "./catalogue.js";
import { filterBar } from "./filters.js";
import { HitGrid } from "./grid.js";
import { imageElement } from "./images.js";
import { collectionMap } from "./map.js";
import { Panel, button, element, offer, progressOf } from "./parts.js";
import { PAGE, imageIn, pageOf, regionIn } from "./query.js";
import { keep, newKey } from "./storage.js";
import { inPageWords } from "./wording.js";

const NO_QUERY = { q: null, like: null, in: null, upload: null, region: null };

export function searchPanel() {
  const panel = new Panel("search", submit);
  const { text, index, beside, rerank, map, label } = panel.fields;
  const filters = filterBar(panel.find(".filters"), (where) => change({ where }), (...said) => panel.say(...said));
  const showMap = collectionMap(panel.find(".map"), (region) => change({ ...NO_QUERY, region: region?.map((edge) => edge.toFixed(4)).join(",") }));
  const newer = panel.find(".newer");
  let params = new URLSearchParams();
  let searched = null;
  let grids = [];

  const mainIndex = () => indexNamed(params.get("index")) ?? catalogue.indexes.find((own) => !own.problem) ?? catalogue.indexes[0];

  function change(changes) {
    go("search", changed(params, changes));
  }

  function submit() {
    const q = text.value.trim();
    searched = null; // The same search is made again.
    change(q ? { ...NO_QUERY, q } : { q: null });
  }

  function offerIndexes() {
    const titled = catalogue.indexes.map((own) => [own.name, `${own.name} (${own.problem ? "unusable" : own.model})`]);
    offer(index, titled);
    index.value = mainIndex().name;
    offer(beside, [["", "nothing"], ...titled.filter(([name]) => name !== index.value)]);
    beside.value = params.get("beside") ?? "";
    filters.offer(mainIndex());
    label.hidden = catalogue.labelling !== index.value;
    panel.find(".indexing").replaceChildren(...catalogue.indexes.flatMap((own) => [
      ...progressOf(own.indexing),
      ...(own.problem ? [element("p", { className: "status error" }, `${own.name}: ${inPageWords(own.problem)}`)] : []),
    ]));
  }

  function search() {
    const asked = params;
    newer.hidden = true;
    grids = [];
    for (const part of [".query", ".sides"]) panel.find(part).replaceChildren();
    showMap(asked.has("map") && mainIndex(), regionIn(asked));
    return panel.run(async (signal) => {
      if (asked.has("index") && !indexNamed(asked.get("index"))) throw new Error(`This server has no index “${asked.get("index")}”.`);
      const chosen = await imageIn(asked);
      signal.throwIfAborted();
      const words = chosen ? [imageElement(chosen.preview, "The query"), "Images like this one"] : asked.has("region") && ["A region of the map"];
      if (words) panel.find(".query").append(...words, button("Show all", () => change(NO_QUERY)));
      const compared = [mainIndex(), !asked.has("region") && indexNamed(asked.get("beside"))].filter(Boolean);
      grids = compared.map((own) => new HitGrid(own, (offset) => pageOf(asked, own.name, offset, signal), signal));
      panel.find(".sides").append(...grids.map((grid) => grid.node));
      return [...new Set((await Promise.all(grids.map((grid) => grid.more()))).flat())];
    });
  }

  panel.show = (shown) => {
    params = shown;
    const asked = String(changed(params, { map: null }));
    map.ariaPressed = params.has("map");
    if (asked === searched) return showMap(params.has("map") && mainIndex(), regionIn(params));
    searched = asked;
    text.value = params.get("q") ?? "";
    rerank.value = params.get("rerank") ?? "";
    filters.show(params.getAll("where"));
    offerIndexes();
    search();
  };
  panel.take = async (chosen) => {
    if (typeof chosen.image !== "string") return change({ ...NO_QUERY, like: chosen.image.id, in: chosen.image.index });
    const upload = newKey();
    await keep(upload, chosen);
    change({ ...NO_QUERY, upload });
  };
  panel.sequence = (name) => {
    const grid = grids.find((own) => own.index.name === name);
    return grid && { ids: () => grid.hits.map((hit) => hit.id), more: () => grid.more() };
  };

  offer(rerank, [["", "none"], ...able("rerank").map((model) => model.name)]);
  index.onchange = () => change({ index: index.value, region: null, ...(beside.value === index.value && { beside: null }) });
  beside.onchange = () => change({ beside: beside.value });
  rerank.onchange = () => change({ rerank: rerank.value });
  map.onclick = () => change({ map: !params.has("map") && "1" });
  label.onclick = () => go("label", changed("", { show: "search", search: String(changed(params, { map: null, beside: null })) }));
  newer.onclick = search;
  onCatalogue(() => {
    offerIndexes();
    if (!grids.some((grid) => grid.index.rows !== indexNamed(grid.index.name).rows)) return;
    // A grid that is in use must not move.
    const isIdle = grids[0].hits.length < PAGE && text.value === (params.get("q") ?? "") && !document.querySelector(".hits :focus, dialog[open]");
    if (isIdle && !params.has("map")) search();
    else newer.hidden = false;
  });
  return panel;
}
