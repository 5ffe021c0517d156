// Asks the server what it can do, and shows a tab for each job.

import { announce, go, onAddress } from "./address.js";
import { able, catalogue, refreshCatalogue } from "./catalogue.js";
import { chatPanel } from "./chat.js";
import { chooseFile, takeFiles } from "./files.js";
import { labelPanel } from "./label.js";
import { askPanel, captionPanel, classifyPanel } from "./looking.js";
import { button, element } from "./parts.js";
import { reviewPanel } from "./review.js";
import { searchPanel } from "./search.js";
import { forgetOld } from "./storage.js";
import { trainPanel } from "./train.js";
import { startViewer, withoutView } from "./viewer.js";

const ACTIONS = { search: "More like this", classify: "Classify", caption: "Caption", ask: "Ask", chat: "Chat about this" };
const tabs = new Map(); // {tab, panel, params}, where params are what it showed last
let current = null;

const open = (name, replaces = false) => go(name, tabs.get(name).params, { replaces });

function show({ tab: name, params }) {
  if (!tabs.has(name)) return open([...tabs.keys()][0], true);
  const isArriving = current !== tabs.get(name);
  current = tabs.get(name);
  current.params = withoutView(params);
  for (const [own, { tab, panel }] of tabs) {
    panel.section.hidden = own !== name;
    tab.ariaSelected = own === name;
    tab.tabIndex = own === name ? 0 : -1;
  }
  document.title = [params.get("q"), current.tab.textContent, "Diptych"].filter(Boolean).join(" · ");
  current.panel.show?.(current.params, isArriving);
}

function addTab(name, panel) {
  const tab = element("button", { id: `${name}-tab`, role: "tab", onclick: () => open(name) }, name[0].toUpperCase() + name.slice(1));
  tab.setAttribute("aria-controls", name);
  tab.onkeydown = (event) => {
    const names = [...tabs.keys()];
    const place = names.indexOf(name);
    const wanted = { ArrowLeft: place - 1, ArrowRight: (place + 1) % tabs.size, Home: 0, End: -1 }[event.key];
    if (wanted === undefined || event.altKey) return;
    event.preventDefault();
    open(names.at(wanted));
    tabs.get(names.at(wanted)).tab.focus();
  };
  panel.section.role = "tabpanel";
  panel.section.setAttribute("aria-labelledby", tab.id);
  for (const pick of panel.section.querySelectorAll(".pick")) pick.onclick = chooseFile;
  tabs.set(name, { tab: document.querySelector("nav").appendChild(tab), panel, params: new URLSearchParams() });
}

function handOver(name, chosen) {
  if (name !== "search") open(name); // A search changes the address itself.
  tabs.get(name).tab.focus();
  tabs.get(name).panel.take(chosen);
}

function build() {
  const makers = { classify: classifyPanel, caption: captionPanel, ask: askPanel, chat: chatPanel };
  if (catalogue.indexes.length) addTab("search", searchPanel());
  if (catalogue.labelling) {
    addTab("review", reviewPanel());
    addTab("label", labelPanel());
    addTab("train", trainPanel());
  }
  for (const [verb, make] of Object.entries(makers)) if (able(verb).length) addTab(verb, make());
  const actions = Object.entries(ACTIONS).filter(([name]) => tabs.has(name));
  onAddress(show);
  startViewer(actions.map(([name, title]) => [title, (chosen) => handOver(name, chosen)]), (index) => current.panel.sequence?.(index));
  takeFiles(() => current.panel);
  announce();
}

async function start() {
  const trouble = document.getElementById("trouble");
  trouble.replaceChildren();
  try {
    await refreshCatalogue();
  } catch (error) {
    return trouble.append(`${error.message} `, button("Try again", start));
  }
  if (!catalogue.indexes.length && !catalogue.models.some((model) => model.verbs.some((verb) => verb in ACTIONS))) {
    return trouble.append("These models only embed, which the API offers. Serve an index beside them to search.");
  }
  build();
  forgetOld().catch(() => {});
}

start();
