// Asks the server what it can do, and shows a tab for each job.

import { call, useToken } from "./api.js";
import { chatPanel } from "./chat.js";
import { askPanel, captionPanel, classifyPanel, showEverywhere } from "./looking.js";
import { element } from "./parts.js";
import { searchPanel } from "./search.js";

const [login, file, trouble] = ["login", "file", "trouble"].map((id) => document.getElementById(id));
const panels = new Map();
const tabs = new Map();
let current = null;

function open(name) {
  current = panels.get(name);
  for (const [own, tab] of tabs) {
    panels.get(own).section.hidden = own !== name;
    tab.setAttribute("aria-selected", own === name);
    tab.tabIndex = own === name ? 0 : -1;
  }
  history.replaceState(null, "", `#${name}`);
}

function addTab(name, panel) {
  const names = () => [...tabs.keys()];
  const tab = element("button", { id: `${name}-tab`, onclick: () => open(name) }, name[0].toUpperCase() + name.slice(1));
  tab.setAttribute("role", "tab");
  tab.setAttribute("aria-controls", name);
  tab.onkeydown = (event) => {
    const place = names().indexOf(name);
    const wanted = { ArrowLeft: place - 1, ArrowRight: (place + 1) % tabs.size, Home: 0, End: -1 }[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    open(names().at(wanted));
    tabs.get(names().at(wanted)).focus();
  };
  panel.section.setAttribute("role", "tabpanel");
  panel.section.setAttribute("aria-labelledby", tab.id);
  panel.find(".pick").onclick = () => file.click();
  panels.set(name, panel);
  tabs.set(name, document.querySelector("nav").appendChild(tab));
}

function useFound(image) {
  const next = [...panels.keys()].find((name) => name !== "search");
  showEverywhere(image);
  open(next);
  panels.get(next).take(image);
  tabs.get(next).focus();
}

function takeFiles(mostMegabytes) {
  function take(chosen) {
    const panel = current;
    // Base64 makes a file a third larger.
    if (chosen.size * 4 > mostMegabytes * 3e6) return panel.say(`An image may have ${0.75 * mostMegabytes} MB at most.`, true);
    const reader = new FileReader();
    reader.onload = () => panel.take(reader.result);
    reader.onerror = () => panel.say(`Cannot read ${chosen.name}.`, true);
    reader.readAsDataURL(chosen);
  }

  function takeFrom(event, { files }) {
    document.body.classList.remove("dropping");
    if (!files.length) return;
    event.preventDefault();
    if (files.length > 1 && current !== panels.get("chat")) return current.say("This takes one image at a time.", true);
    [...files].forEach(take);
  }

  file.onchange = (event) => {
    takeFrom(event, file);
    file.value = "";
  };
  document.onpaste = (event) => takeFrom(event, event.clipboardData);
  document.ondrop = (event) => takeFrom(event, event.dataTransfer);
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  };
}

function build(catalogue) {
  const makers = { classify: classifyPanel, caption: captionPanel, ask: askPanel, chat: chatPanel };
  const able = (verb) => catalogue.models.filter((one) => one.verbs.includes(verb));
  const verbs = Object.keys(makers).filter((verb) => able(verb).length);
  if (catalogue.indexes.length) addTab("search", searchPanel(catalogue, verbs.length && useFound));
  for (const verb of verbs) addTab(verb, makers[verb](able(verb), catalogue.indexes));
  takeFiles(catalogue.max_upload);
  const asked = location.hash.slice(1);
  open(panels.has(asked) ? asked : [...panels.keys()][0]);
}

async function start() {
  try {
    const catalogue = await call("models");
    trouble.textContent = "";
    login.hidden = true;
    build(catalogue);
  } catch (error) {
    trouble.textContent = error.status !== 401 ? error.message : login.hidden ? "" : "That is not the token.";
    login.hidden = error.status !== 401;
    login.elements.token.focus();
  }
}

login.onsubmit = (event) => {
  event.preventDefault();
  useToken(login.elements.token.value.trim());
  start();
};
start();
