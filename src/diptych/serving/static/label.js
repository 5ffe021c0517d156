// Labelling, a batch of images at a time. A card shows a label only when the server has it on disk.

import { changed, go } from "./address.js";
import { call } from "./api.js";
import { catalogue, indexNamed, onCatalogue } from "./catalogue.js";
import { classControls, classNames, completesClasses } from "./classes.js";
import { withArrowKeys } from "./grid.js";
import { imageElement } from "./images.js";
import { Panel, button, element, offer, progressOf } from "./parts.js";
import { pageOf } from "./query.js";
import { openView } from "./viewer.js";
import { fileName } from "./wording.js";
import { commit, onWorkspace, refreshWorkspace, withUndo } from "./workspace.js";

const BATCH = 24;
const MOST_SKIPPED = 10_000;

export function labelPanel() {
  const panel = new Panel("label", labelAsTyped);
  const { show, which, name, accept, remove, all, next } = panel.fields;
  const list = panel.find(".hits");
  const typedClass = completesClasses(name);
  let params = new URLSearchParams();
  let cards = []; // {hit, node, isSaving}
  let passed = []; // the ids of earlier batches
  let searched = 0; // hits of the search that were fetched
  let anchor = null;

  const isSelected = (card) => card.node.ariaSelected === "true";
  const current = () => cards.find((card) => card.node.tabIndex === 0);
  const chosen = () => (cards.some(isSelected) ? cards.filter(isSelected) : [current()].filter((card) => card && !card.isSaving));

  function select(some, isOn) {
    for (const card of some) card.node.ariaSelected = isOn;
    const count = cards.filter(isSelected).length;
    all.textContent = count ? `Deselect ${count}` : "Select all";
  }

  function describe(card) {
    const { label, suggested, image } = card.hit;
    const words = card.isSaving ? "Saving…" : label ? `✓ ${label}` : suggested ? `${suggested}?` : fileName(image);
    card.node.classList.toggle("labelled", Boolean(label) && !card.isSaving);
    card.node.querySelector("p").textContent = words;
  }

  function cardOf(hit, place) {
    const image = { index: catalogue.labelling, id: hit.id };
    const enlarge = (event) => {
      event.stopPropagation();
      openView(image);
    };
    const opener = button("⤢", enlarge, { className: "enlarge", tabIndex: -1, ariaLabel: `Open ${fileName(hit.image)}` });
    const node = element("li", { role: "option", tabIndex: place ? -1 : 0, ariaSelected: false }, imageElement(image, fileName(hit.image)), opener, element("p", { dir: "auto" }));
    const card = { hit, node, image };
    node.dataset.id = hit.id;
    node.onclick = (event) => {
      const ends = [cards.indexOf(card), cards.indexOf(anchor)].sort((first, second) => first - second);
      if (event.shiftKey && ends[0] >= 0) select(cards.slice(ends[0], ends[1] + 1), true);
      else select([card], !isSelected(card));
      anchor = card;
    };
    describe(card);
    return card;
  }

  async function nextBatch(signal) {
    if (show.value !== "search") {
      const label = (show.value !== "useful" && which.value) || null;
      return call("labels/queue", { show: show.value, label, top: BATCH, skip: passed.slice(-MOST_SKIPPED) }, signal);
    }
    const page = await pageOf(new URLSearchParams(params.get("search")), catalogue.labelling, searched, signal);
    const { hits } = await call("labels/queue", { ids: page.hits.map((hit) => hit.id) }, signal);
    const offered = hits.filter((hit) => !hit.is_left_out);
    searched += page.hits.length;
    return offered.length || page.isLast ? { hits: offered } : nextBatch(signal);
  }

  function load(said = [], batch = nextBatch) {
    const hadFocus = list.contains(document.activeElement) || document.activeElement === next;
    cards = [];
    list.replaceChildren();
    select([], false);
    return panel.run(async (signal) => {
      await refreshWorkspace();
      cards = (await batch(signal)).hits.map(cardOf);
      list.append(...cards.map((card) => card.node));
      if (hadFocus) cards[0]?.node.focus();
      if (cards.length) return said;
      const nothing = passed.length ? "No image is left here. “Next images” starts over." : "There is no such image.";
      passed = [];
      searched = 0;
      return [...said, nothing];
    });
  }

  // The same images, with the labels and suggestions that the server has now.
  async function update() {
    const updated = cards;
    if (!updated.length) return load();
    const { hits } = await call("labels/queue", { ids: updated.map((card) => card.hit.id) });
    for (const card of updated) {
      card.hit = hits.find((hit) => hit.id === card.hit.id) ?? card.hit;
      describe(card);
    }
  }

  // An image whose label was undone is the next to label, also if its batch has gone.
  async function returnTo(ids) {
    const cardFor = (id) => cards.find((card) => card.hit.id === id);
    passed = passed.filter((id) => !ids.includes(id));
    if (ids.every(cardFor)) await update();
    else await load([], (signal) => call("labels/queue", { ids }, signal));
    select(cards, false);
    cardFor(ids[0])?.node.focus();
  }

  function advance(said) {
    passed.push(...cards.map((card) => card.hit.id));
    return load(said);
  }

  // `labelOf` gives a hit's new label, or null to remove it.
  async function apply(labelOf) {
    const [batch, some] = [cards, chosen().filter((card) => labelOf(card.hit) !== undefined)];
    if (!some.length) return panel.say(chosen().length ? "There is no suggestion yet. It takes two classes." : "There is no image to label.", true);
    const labels = Object.fromEntries(some.map(({ hit }) => [hit.id, labelOf(hit)]));
    const wasOpen = batch.some((card) => !card.hit.label);
    select(some, false);
    for (const card of some) describe(Object.assign(card, { isSaving: true }));
    const following = [...batch.slice(batch.indexOf(some.at(-1)) + 1), ...batch].find((card) => !card.hit.label && !card.isSaving);
    (following ?? some.at(-1)).node.focus();
    let said = null;
    try {
      const { change } = await commit("labels", { labels });
      for (const card of some) card.hit.label = labels[card.hit.id];
      said = change ? `Saved: ${change.summary}.` : "Nothing has changed.";
      panel.say(said);
    } catch (error) {
      panel.say(`Not saved. ${error.message}`, true);
    }
    for (const card of some) describe(Object.assign(card, { isSaving: false }));
    if (said && wasOpen && batch === cards && batch.every((card) => card.hit.label && !card.isSaving)) advance([said]);
  }

  function labelAsTyped() {
    const label = typedClass();
    if (!label) return panel.say("Type a class, old or new.", true);
    name.value = "";
    apply(() => label);
  }

  list.onkeydown = (event) => {
    const card = cards.find((own) => own.node === event.target);
    const key = `${event.ctrlKey || event.metaKey ? "Ctrl+" : ""}${event.altKey ? "Alt+" : ""}${event.key}`;
    const numbered = /^[1-9]$/.test(key) && classNames()[key - 1];
    const actions = {
      " ": () => select([card], !isSelected(card)),
      Enter: () => (event.shiftKey ? openView(card.image) : accept.click()),
      Delete: () => remove.click(),
      Backspace: () => remove.click(),
      Escape: () => select(cards, false),
      "Ctrl+a": () => select(cards, true),
      ".": () => advance(),
    };
    const action = numbered ? () => apply(() => numbered) : actions[key];
    if (!card) return;
    if (action) {
      event.preventDefault();
      action();
    } else if (/^\p{L}$/u.test(key)) {
      name.select(); // The letter then lands in the field.
      name.focus();
    }
  };
  name.addEventListener("keydown", (event) => event.key === "Escape" && current()?.node.focus());
  accept.onclick = () => apply((hit) => hit.suggested ?? undefined);
  remove.onclick = () => apply(() => null);
  all.onclick = () => select(cards, !cards.some(isSelected));
  next.onclick = () => advance();
  show.onchange = () => go("label", changed(params, { show: show.value, class: show.value === "suggested" && classNames()[0] }));
  which.onchange = () => go("label", changed(params, { class: which.value }));

  function offerViews() {
    const views = [["useful", "the most useful to label"], ["suggested", "those suggested as"], ["labelled", "those labelled as"]];
    offer(show, params.has("search") ? [...views, ["search", "the results of the search"]] : views);
    show.value = params.get("show") ?? "useful";
    show.value ||= "useful";
    offer(which, [...(show.value === "labelled" ? [["", "any class"]] : []), ...classNames()]);
    which.value = params.get("class") ?? "";
    which.closest("label").hidden = !["suggested", "labelled"].includes(show.value);
  }

  panel.show = (shown, isArriving) => {
    const isSame = String(shown) === String(params) && cards.length;
    params = shown;
    offerViews();
    if (isSame) return isArriving && panel.run(() => refreshWorkspace().then(update).then(() => []));
    passed = [];
    searched = 0;
    load();
  };
  panel.sequence = () => ({ ids: () => cards.map((card) => card.hit.id) });
  withArrowKeys(list, "li");
  withUndo(panel, returnTo);
  classControls(panel, (label) => apply(() => label), update);
  onWorkspace(offerViews);
  onCatalogue(() => {
    const { indexing, rows } = indexNamed(catalogue.labelling);
    panel.find(".indexing").replaceChildren(...(indexing.is_running ? progressOf(indexing) : []));
    if (rows && !cards.length && !panel.section.hidden && panel.section.ariaBusy !== "true") load();
  });
  // Another browser tab may have labelled meanwhile.
  window.addEventListener("focus", () => panel.section.hidden || refreshWorkspace().then(update).catch(() => {}));
  return panel;
}
