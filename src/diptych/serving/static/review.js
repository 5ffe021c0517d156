// The audit's findings, as a queue of each kind. A decision goes into a table, and touches no image file.

import { changed, go } from "./address.js";
import { call, withQuery } from "./api.js";
import { catalogue } from "./catalogue.js";
import { imageElement } from "./images.js";
import { Panel, button, element, offer, progressOf } from "./parts.js";
import { openView } from "./viewer.js";
import { fileName, inPageWords } from "./wording.js";
import { commit, onWorkspace, refreshWorkspace, withUndo, workspace } from "./workspace.js";

const PAGE = 20;
const TITLES = { duplicates: "Duplicates", label: "Suspect labels", caption: "Suspect captions", outlier: "Outliers", "poor image": "Poor images" };
const DECIDED = { keep: "Kept", "leave out": "Left out", relabel: "Relabelled" };

function question({ kind, text, suggested, images }) {
  if (kind === "duplicates") return `These ${images.length} are copies of one image. The best is first.`;
  if (kind === "label") return [text && `Labelled “${text}”.`, suggested ? `It looks like “${suggested}”.` : "That does not seem to fit."].join(" ");
  return { caption: `The caption may not fit: “${text}”`, outlier: "It is unlike the other images." }[kind] ?? `It is ${text}.`;
}

// Each is a title, and a decision for each image.
function choices({ kind, text, suggested, images }) {
  if (kind === "duplicates") return [["Keep the first", onlyOne(images, 0)], ["Keep all", images.map(() => "keep")]];
  const usual = [[kind === "label" && text ? `Keep “${text}”` : "Keep", ["keep"]], ["Leave out", ["leave out"]]];
  return suggested ? [[`Label as “${suggested}”`, ["relabel"]], ...usual] : usual;
}

const onlyOne = (images, kept) => images.map((_, place) => (place === kept ? "keep" : "leave out"));

export function reviewPanel() {
  const panel = new Panel("review", () => commit("audit", {}).catch((error) => panel.say(error.message, true)));
  const { kind, decided, audit, more } = panel.fields;
  const list = panel.find(".findings");
  let params = new URLSearchParams();
  let findings = [];
  const saving = new Set();
  let offset = 0;
  let wasAuditing = false;

  // The finding goes at once, so that a quick second key is for the next one.
  async function decide(finding, decisions, node) {
    (node.nextSibling ?? node.previousSibling ?? panel.form.querySelector(".undo")).focus();
    node.remove();
    saving.add(finding.id);
    const said = await commit("decisions", { finding: finding.id, decisions }).then(
      ({ change }) => [change ? `Saved: ${change.summary}.` : "Nothing has changed."],
      (error) => [`Not saved. ${error.message}`, true],
    );
    saving.delete(finding.id);
    await load();
    panel.say(...said);
  }

  function nodeOf(finding) {
    const node = element("li", { tabIndex: 0, ariaLabel: question(finding) });
    node.dataset.finding = finding.id;
    const figures = finding.images.map(({ id, image: path, width, height }, place) => {
      const image = { index: catalogue.labelling, id };
      const caption = element("figcaption", { title: path }, `${path.split(/[\\/]/).slice(-2).join("/")}, ${width} × ${height} `);
      if (finding.decisions[place]) caption.append(element("strong", {}, DECIDED[finding.decisions[place]] ?? finding.decisions[place]));
      const only = finding.images.length > 1 ? [button("Keep only this", () => decide(finding, onlyOne(finding.images, place), node))] : [];
      return element("figure", {}, button(imageElement(image, fileName(path)), () => openView(image), { className: "bare" }), caption, ...only);
    });
    const buttons = choices(finding).map(([title, decisions], place) => {
      const made = button(title, () => decide(finding, decisions, node));
      made.prepend(element("kbd", { ariaHidden: true }, place + 1));
      return made;
    });
    node.onkeydown = (event) => {
      const sibling = { ArrowDown: node.nextSibling, ArrowUp: node.previousSibling }[event.key];
      if (sibling) event.preventDefault();
      sibling?.focus();
      if (!event.ctrlKey && !event.metaKey && !event.altKey && !event.repeat) buttons[event.key - 1]?.click();
    };
    node.append(element("p", {}, question(finding)), element("div", { className: "copies" }, ...figures), element("div", { className: "line" }, ...buttons));
    return node;
  }

  function load() {
    return panel.run(async (signal) => {
      const asked = { kind: params.get("kind") ?? "duplicates", decided: params.has("decided"), offset, top: PAGE };
      const found = await call(withQuery("findings", asked), null, signal);
      const [open, total] = found.counts[asked.kind];
      findings = found.findings;
      offer(kind, Object.entries(found.counts).map(([name, counts]) => [name, `${TITLES[name]} (${counts[0]} open of ${counts[1]})`]));
      kind.value = asked.kind;
      decided.checked = asked.decided;
      kind.closest("label").hidden = decided.closest("label").hidden = !found.is_audited;
      more.hidden = offset === 0 && findings.length >= (asked.decided ? total - open : open);
      more.onclick = () => {
        offset = offset + PAGE < (asked.decided ? total - open : open) ? offset + PAGE : 0;
        load().then(() => list.firstChild?.focus());
      };
      audit.textContent = found.is_audited ? "Audit again" : "Audit the images";
      const focused = document.activeElement.closest(".findings li")?.dataset.finding;
      list.replaceChildren(...findings.filter(({ id }) => !saving.has(id)).map(nodeOf));
      if (focused) (list.querySelector(`[data-finding="${focused}"]`) ?? list.firstChild)?.focus();
      if (!found.is_audited) return ["An audit finds duplicates, suspect labels and outliers. It changes no file."];
      const unchecked = found.not_checked[TITLES[asked.kind]];
      return findings.length ? [] : [unchecked ? inPageWords(`Not checked: ${unchecked}.`) : "Nothing is waiting here."];
    });
  }

  panel.show = (shown, isArriving) => {
    if (String(shown) === String(params) && !isArriving) return;
    params = shown;
    offset = 0;
    list.replaceChildren();
    refreshWorkspace().then(() => load(), (error) => panel.say(error.message, true));
  };
  panel.sequence = () => ({ ids: () => [...new Set(findings.flatMap(({ images }) => images.map(({ id }) => id)))] });
  kind.onchange = decided.onchange = () => go("review", changed(params, { kind: kind.value, decided: decided.checked && "1" }));
  withUndo(panel, load);
  onWorkspace(() => {
    const { auditing } = workspace;
    panel.find(".progress").replaceChildren(...progressOf(auditing));
    audit.ariaDisabled = auditing.is_running;
    if (wasAuditing && !auditing.is_running) load();
    wasAuditing = auditing.is_running;
  });
  return panel;
}
