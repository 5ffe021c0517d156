// Pieces that the panels share. Whatever comes from the server or the user is added as text, never as markup.

import { inPageWords } from "./wording.js";

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (title, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, title);

// Each choice is a name, or [value, title]. One alone is no choice, and is hidden.
export function offer(select, choices) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  select.closest("label").hidden = choices.length < 2;
  if (JSON.stringify(pairs) === JSON.stringify(present)) return; // Replacing them would close an open list.
  const earlier = select.value;
  select.replaceChildren(...pairs.map(([value, title]) => new Option(title, value)));
  if (pairs.some(([value]) => value === earlier)) select.value = earlier;
}

export function bars(scores) {
  const cells = scores.flatMap(([name, score]) => [
    element("span", { dir: "auto" }, name),
    element("progress", { value: score, ariaLabel: name }),
    element("span", {}, `${(100 * score).toFixed(1)}%`),
  ]);
  return element("div", { className: "bars" }, ...cells);
}

// A job on the server: how far it is, or what has come of it.
export function progressOf({ is_running, title, done, total, problem, notes }) {
  if (problem) return [element("p", { className: "status error", role: "alert" }, inPageWords(problem))];
  if (!is_running) return notes.map((note) => element("p", { className: "status" }, inPageWords(note)));
  const bar = element("progress", { ariaLabel: title, ...(total && { max: total, value: done }) });
  const words = total ? `${title}: ${done.toLocaleString("en")} of ${total.toLocaleString("en")}` : `${title}…`;
  return [element("p", { className: "job" }, bar, words)];
}

export class Panel {
  #running = null;
  uploads = Promise.resolve(true); // whether all files that are on their way could be read

  constructor(id, submit) {
    this.section = document.getElementById(id);
    this.form = this.find("form");
    this.fields = this.form.elements;
    this.form.onsubmit = async (event) => {
      event.preventDefault();
      if (await this.#uploaded()) submit();
    };
  }

  async #uploaded() {
    const waited = this.uploads;
    const areRead = await waited;
    return areRead && (waited === this.uploads || this.#uploaded());
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  say(text, isError = false) {
    Object.assign(this.find("[role=status]"), { textContent: text, className: isError ? "status error" : "status" });
  }

  stop() {
    this.#running?.abort();
    this.section.ariaBusy = "false";
    this.say("");
  }

  // A new job ends the one before it, so that a late answer cannot replace a newer one. `job` returns its notes.
  async run(job) {
    this.stop();
    const { signal } = (this.#running = new AbortController());
    this.section.ariaBusy = "true";
    this.say("Working…");
    const outcome = await job(signal).then((notes) => [(notes ?? []).map(inPageWords).join(" ")], (error) => [error.message, true]);
    if (signal.aborted) return;
    this.section.ariaBusy = "false";
    this.say(...outcome);
  }
}
