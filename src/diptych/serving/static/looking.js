// The three panels that look at one image. They share it.

import { call } from "./api.js";
import { able, onCatalogue } from "./catalogue.js";
import { imageElement } from "./images.js";
import { Panel, bars, element, offer } from "./parts.js";

const panels = [];
let image = null;

function showEverywhere(chosen) {
  image = chosen.image;
  for (const panel of panels) {
    panel.clear();
    panel.find(".frame").replaceChildren(imageElement(chosen.preview, `${chosen.name}. Press to choose another.`, 768));
  }
}

function lookingPanel(verb, { adapt, isReady, body, shown }) {
  const panel = new Panel(verb, submit);
  const current = () => able(verb).find((model) => model.name === panel.fields.model.value);
  let known = [];

  function submit() {
    if (!image) return panel.say("Choose an image first.", true);
    panel.clear();
    return panel.run(async (signal) => {
      const result = await call(verb, { model: current().name, image, ...body(panel.fields) }, signal);
      panel.find(".result").replaceChildren(shown(result, panel.fields));
      return result.notes;
    });
  }

  // A classifier that has just been trained is the one to try.
  function offerModels() {
    const described = able(verb).map((model) => JSON.stringify(model));
    const fresh = able(verb).find((_, place) => !known.includes(described[place]));
    known = described;
    if (!fresh) return;
    offer(panel.fields.model, able(verb).map((model) => model.name));
    panel.fields.model.value = fresh.name;
    adapt(panel.fields, fresh);
    panel.clear();
  }

  panel.clear = () => {
    panel.stop();
    panel.find(".result").replaceChildren();
  };
  // A result never stays under an input that it does not belong to.
  panel.form.oninput = (event) => {
    panel.clear();
    if (event.target === panel.fields.model) adapt(panel.fields, current());
    if (event.target.matches("select, [type=checkbox]") && image && isReady(panel.fields)) submit();
  };
  panel.take = (chosen) => {
    showEverywhere(chosen);
    if (isReady(panel.fields)) submit();
    else panel.find("input")?.focus();
  };
  offerModels();
  onCatalogue(offerModels);
  panels.push(panel);
  return panel;
}

const listed = (text, separator) => text.split(separator).map((one) => one.trim()).filter(Boolean);

function languageTitle(code) {
  try {
    return new Intl.DisplayNames("en", { type: "language" }).of(code);
  } catch {
    return code; // A column's name, and no language code.
  }
}

export const classifyPanel = () =>
  lookingPanel("classify", {
    adapt: ({ labels }, model) => {
      // A model's own classes come and go with it. Otherwise what the user has typed stays.
      if (labels.value === labels.defaultValue || model.labels.length) labels.value = labels.defaultValue = model.labels.join(", ");
    },
    isReady: ({ labels }) => labels.value.trim(),
    body: ({ labels, several }) => ({
      labels: labels.value === labels.defaultValue ? null : listed(labels.value, /[,，、]/), // Its own may hold commas.
      multi_label: several.checked,
    }),
    shown: ({ scores, unfamiliar }) => bars(unfamiliar ? [] : Object.entries(scores).sort((one, other) => other[1] - one[1])),
  });

export const captionPanel = () =>
  lookingPanel("caption", {
    adapt: ({ lang }, model) => offer(lang, model.languages.map((code) => [code, languageTitle(code)])),
    isReady: () => true,
    body: ({ lang }) => ({ lang: lang.value || null }),
    shown: ({ text }, { lang }) => element("p", { className: "said", lang: lang.value, dir: "auto" }, text),
  });

export const askPanel = () =>
  lookingPanel("ask", {
    adapt: ({ choices }, model) => (choices.closest("label").hidden = model.task !== "choice" && !["grounded", "vlm"].includes(model.kind)),
    isReady: ({ text }) => text.value.trim(),
    body: ({ text, choices }) => ({ text: text.value, choices: choices.closest("label").hidden ? [] : listed(choices.value, "\n") }),
    shown: ({ answers }) => bars(answers.map((one) => [one.answer, one.confidence])),
  });
