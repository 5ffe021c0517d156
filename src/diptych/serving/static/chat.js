import { callForLines } from "./api.js";
import { Panel, element, imageElement, offer } from "./parts.js";

const LIGHT = 300_000; // characters
const SIDE = 768;

// Each turn sends all earlier images again. One that the browser cannot decode goes as it is.
async function lighter(image) {
  if (typeof image !== "string" || image.length < LIGHT) return image;
  const source = imageElement(image, "");
  if (!(await source.decode().then(() => true, () => false))) return image;
  const scale = Math.min(1, SIDE / Math.max(source.naturalWidth, source.naturalHeight));
  const [width, height] = [source.naturalWidth, source.naturalHeight].map((side) => Math.ceil(scale * side));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(source, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function chatPanel(models, indexes) {
  const panel = new Panel("chat", send);
  const { text, model, index, picture: wanted, again } = panel.fields;
  const log = panel.find(".log");
  let history = [];
  let attached = [];

  function attach(images) {
    attached = images;
    const buttons = images.map((image, place) => {
      const onclick = () => attach(images.filter((_, other) => other !== place));
      return element("button", { type: "button", title: "Remove", onclick }, imageElement(image, "Remove this image"));
    });
    panel.find(".attached").replaceChildren(...buttons);
  }

  function bubble(role, parts) {
    const made = element("div", { className: role, dir: "auto", ariaLabel: role === "user" ? "You" : "The model" });
    parts.forEach((part) => extend(made, part));
    return log.appendChild(made);
  }

  function extend(made, part) {
    made.append(part.image ? imageElement(part.image, "An image") : part.text);
    made.normalize();
  }

  function send() {
    const parts = [...attached.map((image) => ({ image })), ...(text.value.trim() ? [{ text: text.value }] : [])];
    if (!parts.length || panel.section.ariaBusy === "true") return;
    const [typed, images] = [text.value, attached];
    const messages = [...history, { role: "user", parts }];
    const body = { model: model.value, index: index.value || null, messages, picture: wanted.value, stream: true };
    const bubbles = [bubble("user", parts), bubble("model", [])];
    text.value = "";
    attach([]);
    panel.run(async (signal) => {
      try {
        for await (const { part, reply, error } of callForLines("chat", body, signal)) {
          if (error) throw new Error(error.message);
          if (part) extend(bubbles[1], part);
          panel.form.scrollIntoView({ block: "nearest" });
          if (!reply) continue;
          history = [...messages, { role: "model", parts: reply.parts }];
          if (!reply.parts.length) bubbles[1].append(element("i", {}, "It had nothing to add."));
          return reply.notes;
        }
        throw new Error("The reply was cut off.");
      } catch (error) {
        // The message is not lost: it goes back into the form.
        bubbles.forEach((one) => one.remove());
        if (!signal.aborted) {
          text.value ||= typed;
          attach([...images, ...attached]);
        }
        if (history.length && [404, 413].includes(error.status)) error.message += " Or press “Start again”.";
        throw error;
      }
    });
  }

  function reset() {
    panel.stop();
    history = [];
    log.replaceChildren();
    const own = indexes.filter((one) => one.model === model.value).map((one) => one.name);
    offer(index, own);
    wanted.closest("label").hidden = !own.length && !models.find((one) => one.name === model.value).paints;
    if (wanted.closest("label").hidden) wanted.value = "auto";
  }

  offer(model, models.map((one) => one.name));
  model.onchange = again.onclick = reset;
  reset();
  panel.take = async (chosen) => {
    const image = await lighter(chosen);
    attach([...attached, image]);
    text.focus();
  };
  return panel;
}
