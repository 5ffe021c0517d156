// Pieces that the panels share. Whatever comes from the server or the user is added as text, never as markup.

import { indexedImage } from "./api.js";

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// `image` is a data URL, or {index, id}.
export function imageElement(image, alt) {
  const made = element("img", { alt });
  if (typeof image === "string") return Object.assign(made, { src: image });
  made.onload = () => URL.revokeObjectURL(made.src);
  indexedImage(image).then((blob) => (made.src = URL.createObjectURL(blob)), (error) => (made.alt = error.message));
  return made;
}

// Each choice is a name, or [value, title]. One alone is no choice, and is hidden.
export function offer(select, choices) {
  const earlier = select.value;
  select.replaceChildren(...choices.map((one) => (Array.isArray(one) ? new Option(one[1], one[0]) : new Option(one, one))));
  if ([...select.options].some((option) => option.value === earlier)) select.value = earlier;
  select.closest("label").hidden = choices.length < 2;
}

export function bars(scores) {
  const cells = scores.flatMap(([name, score]) => [
    element("span", { dir: "auto" }, name),
    element("progress", { value: score, ariaLabel: name }),
    element("span", {}, `${(100 * score).toFixed(1)}%`),
  ]);
  return element("div", { className: "bars" }, ...cells);
}

export class Panel {
  #running = null;

  constructor(id, submit) {
    this.section = document.getElementById(id);
    this.form = this.find("form");
    this.fields = this.form.elements;
    this.form.onsubmit = (event) => {
      event.preventDefault();
      submit();
    };
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  say(text, isError = false) {
    Object.assign(this.find(".status"), { textContent: text, className: isError ? "status error" : "status" });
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
    const outcome = await job(signal).then((notes) => [(notes ?? []).join(" ")], (error) => [error.message, true]);
    if (signal.aborted) return;
    this.section.ariaBusy = "false";
    this.say(...outcome);
  }
}
