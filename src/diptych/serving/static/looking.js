// The three panels that look at one image. They share it.

import { call } from "./api.js";
import { Panel, bars, element, imageElement, offer } from "./parts.js";

const panels = [];
let image = null;

export function showEverywhere(chosen) {
  image = chosen;
  for (const panel of panels) {
    panel.stop();
    panel.find(".frame").replaceChildren(imageElement(chosen, "The chosen image. Press to choose another."));
    panel.find(".result").replaceChildren();
  }
}

function lookingPanel(verb, models, { adapt, isReady, body, shown }) {
  const panel = new Panel(verb, submit);
  const current = () => models.find((one) => one.name === panel.fields.model.value);

  function submit() {
    if (!image) return panel.say("Choose an image first.", true);
    panel.find(".result").replaceChildren();
    return panel.run(async (signal) => {
      const result = await call(verb, { model: current().name, image, ...body(panel.fields) }, signal);
      panel.find(".result").replaceChildren(shown(result, panel.fields));
      return result.notes;
    });
  }

  offer(panel.fields.model, models.map((one) => one.name));
  adapt?.(panel.fields, current());
  panel.form.onchange = (event) => {
    if (event.target === panel.fields.model) adapt?.(panel.fields, current());
    if (event.target.tagName === "SELECT" && image && isReady(panel.fields)) submit();
  };
  panel.take = (chosen) => {
    showEverywhere(chosen);
    if (isReady(panel.fields)) submit();
  };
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

export const classifyPanel = (models) =>
  lookingPanel("classify", models, {
    adapt: ({ labels }, model) => {
      // What the user has typed stays. A model's own classes go with their model.
      if (labels.value === labels.defaultValue) labels.value = labels.defaultValue = model.labels.join(", ");
    },
    isReady: ({ labels }) => labels.value.trim(),
    body: ({ labels, several }) => ({
      labels: labels.value === labels.defaultValue ? null : listed(labels.value, /[,，、]/), // Its own may hold commas.
      multi_label: several.checked,
    }),
    shown: ({ scores, unfamiliar }) => bars(unfamiliar ? [] : Object.entries(scores).sort((one, other) => other[1] - one[1])),
  });

export const captionPanel = (models) =>
  lookingPanel("caption", models, {
    adapt: ({ lang }, model) => offer(lang, model.languages.map((code) => [code, languageTitle(code)])),
    isReady: () => true,
    body: ({ lang }) => ({ lang: lang.value || null }),
    shown: ({ text }, { lang }) => element("p", { className: "said", lang: lang.value, dir: "auto" }, text),
  });

export const askPanel = (models) =>
  lookingPanel("ask", models, {
    adapt: ({ choices }, model) => (choices.closest("label").hidden = model.task !== "choice" && model.kind !== "grounded"),
    isReady: ({ text }) => text.value.trim(),
    body: ({ text, choices }) => ({ text: text.value, choices: choices.closest("label").hidden ? [] : listed(choices.value, "\n") }),
    shown: ({ answers }) => bars(answers.map((one) => [one.answer, one.confidence])),
  });
