// Training a classifier on the labels, and its verdict.

import { call } from "./api.js";
import { refreshCatalogue } from "./catalogue.js";
import { Panel, element, progressOf } from "./parts.js";
import { counted, inPageWords } from "./wording.js";
import { commit, onWorkspace, refreshWorkspace, workspace } from "./workspace.js";

const MOST_IN_THE_MATRIX = 100; // classes
const MIX_UPS_LISTED = 8;
const OF_THE_LABELLED = "These scores are of the images that you have labelled. " +
  "The most useful images are the hard ones, so on all of your images both scores may be higher, and the gain smaller.";

function mixUps(confusion) {
  const pairs = Object.entries(confusion).flatMap(([truth, row]) => Object.entries(row).map(([taken, count]) => ({ truth, taken, count })));
  return pairs.filter(({ truth, taken }) => truth !== taken).sort((first, second) => second.count - first.count);
}

// `per_class` has the lowest recall first. Of very many classes, those are shown.
function matrix({ confusion, per_class }) {
  const weakest = Object.entries(per_class).sort(([, first], [, second]) => (first.recall ?? 100) - (second.recall ?? 100));
  const names = weakest.slice(0, MOST_IN_THE_MATRIX).map(([name]) => name).sort();
  const cell = (truth, taken) => {
    const count = Object.hasOwn(confusion[truth] ?? {}, taken) ? confusion[truth][taken] : 0;
    const marked = { className: truth === taken ? "right" : "wrong", title: `${counted(count, "image")} of ${truth} taken for ${taken}` };
    return element("td", count ? marked : {}, count || "");
  };
  const recall = (name) => element("td", {}, per_class[name].recall === null ? "" : `${Math.round(per_class[name].recall)}%`);
  const head = element("tr", {}, element("td"), ...["Recall", ...names].map((name) => element("th", { scope: "col" }, element("span", {}, name))));
  const rows = names.map((truth) => element("tr", {}, element("th", { scope: "row" }, truth), recall(truth), ...names.map((taken) => cell(truth, taken))));
  const some = names.length < weakest.length ? ` These are the ${names.length} weakest classes.` : "";
  return [
    element("h2", {}, "Confusion matrix ", element("small", {}, `A row is your label, and a column what the model took it for.${some}`)),
    element("div", { className: "scroll", tabIndex: 0, role: "region", ariaLabel: "Confusion matrix" }, element("table", { className: "confusion" }, head, ...rows)),
  ];
}

function verdict({ folder, result }) {
  const worst = mixUps(result.confusion ?? {}).slice(0, MIX_UPS_LISTED);
  const lines = worst.map(({ truth, taken, count }) => element("li", {}, `${counted(count, "image")} of “${truth}” taken for “${taken}”`));
  return [
    element("p", { className: `verdict ${result.outcome}` }, inPageWords(result.verdict)),
    element("ul", { className: "status" }, ...[OF_THE_LABELLED, ...result.notes].map((note) => element("li", {}, inPageWords(note)))),
    element("p", {}, "The model and its full report are in ", element("code", {}, folder), ". Try it in the Classify tab."),
    ...(worst.length ? [element("h2", {}, "The commonest mix-ups"), element("ul", {}, ...lines)] : []),
    ...(result.confusion ? matrix(result) : []),
  ];
}

export function trainPanel() {
  const panel = new Panel("train", () => panel.run(() => commit("train", {}).then(() => [])));
  let wasTraining = false;

  const load = () => panel.run(async (signal) => {
    const run = await call("train", null, signal);
    const isCurrent = run.result && !workspace.training.is_running && !workspace.training.problem;
    panel.find(".result").replaceChildren(...(isCurrent ? verdict(run) : []));
    await refreshCatalogue();
  });

  panel.show = (_, isArriving) => isArriving && refreshWorkspace().then(load, (error) => panel.say(error.message, true));
  onWorkspace(() => {
    const { classes, training, folder } = workspace;
    const labels = classes.reduce((sum, [, count]) => sum + count, 0);
    const used = classes.filter(([, count]) => count).length;
    panel.find(".summary").replaceChildren(`${counted(labels, "label")} of ${counted(used, "class")}, in `, element("code", {}, `${folder}/labels.csv`));
    panel.find(".progress").replaceChildren(...progressOf(training));
    panel.fields.train.ariaDisabled = training.is_running;
    if (training.is_running) panel.find(".result").replaceChildren();
    else if (wasTraining) load();
    wasTraining = training.is_running;
  });
  return panel;
}
