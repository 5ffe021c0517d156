// Chat. The conversation and the draft are kept in this browser alone, apart for each of its tabs.

import { Refusal, callForLines } from "./api.js";
import { able, catalogue } from "./catalogue.js";
import { imageElement } from "./images.js";
import { Panel, button, element, offer } from "./parts.js";
import { keep, kept, newKey } from "./storage.js";
import { openView } from "./viewer.js";
import { fileName } from "./wording.js";

const LIGHT = 300_000; // characters; each turn sends all earlier images again
const NEAR_THE_END = 120; // pixels

// An exchange is {text, images, reply, problem}. One with a problem stays on show, but the model does not read it.
function messagesOf(exchanges) {
  return exchanges.flatMap(({ text, images, reply }) => [
    { role: "user", parts: [...images.map(({ image }) => ({ image })), ...(text.trim() ? [{ text }] : [])] },
    { role: "model", parts: reply },
  ]);
}

function partNode({ text, image, name }) {
  if (!image) return text;
  if (typeof image === "string") return imageElement(image, "A generated image");
  const opener = button(imageElement(image, fileName(name)), () => openView(image));
  opener.dataset.id = image.id;
  return element("figure", {}, opener, element("figcaption", {}, fileName(name)));
}

export function chatPanel() {
  const panel = new Panel("chat", send);
  const { text, model, index, picture, again, stop } = panel.fields;
  const log = panel.find(".log");
  // A duplicate of a tab inherits its sessionStorage, and so finds the chat open. It goes on with a copy.
  const earlierKey = sessionStorage.getItem("chat") ?? newKey();
  const key = sessionStorage.getItem("chat is open") ? newKey() : earlierKey;
  let exchanges = [];
  let attached = [];
  let open = null; // the exchange whose reply is coming
  let follows = true;

  const isBusy = () => open !== null;

  function save() {
    const cut = (exchange) => (exchange === open ? { ...exchange, problem: "The page was left before the reply had ended." } : exchange);
    const settings = { model: model.value, index: index.value, picture: picture.value };
    keep(key, { exchanges: exchanges.map(cut), attached, settings }).catch(() => panel.say("This browser cannot keep the conversation over a reload.", true));
  }

  function setDraft(draft) {
    text.value = draft;
    sessionStorage.setItem("draft", draft);
  }

  function attach(images) {
    attached = images;
    panel.find(".attached").replaceChildren(...images.map((chosen) => {
      const remove = () => {
        attach(attached.filter((other) => other !== chosen));
        text.focus();
      };
      return button(imageElement(chosen.preview, `Remove ${chosen.name}`), remove, { title: `Remove ${chosen.name}` });
    }));
    save();
  }

  function drop(exchange) {
    exchanges = exchanges.filter((other) => other !== exchange);
    draw();
    text.focus();
  }

  function nodesOf(exchange) {
    const { images, reply, problem } = exchange;
    const said = element("div", { className: "user", dir: "auto", ariaLabel: "You" }, ...images.map(({ preview, name }) => imageElement(preview, name)), exchange.text);
    const answer = element("div", { className: "model", dir: "auto", ariaLabel: "The model" }, ...reply.map(partNode));
    if (!problem && exchange !== open && (exchange.isStopped || !reply.length)) answer.append(element("i", {}, exchange.isStopped ? "Stopped." : "It had nothing to add."));
    if (!problem) return [said, answer];
    const resend = () => {
      if (isBusy()) return;
      drop(exchange);
      converse({ text: exchange.text, images, reply: [] });
    };
    const edit = () => {
      if (isBusy()) return;
      setDraft([exchange.text, text.value].filter(Boolean).join(" "));
      drop(exchange);
      attach([...images, ...attached]);
    };
    return [said, answer, element("p", { className: "status error", role: "alert" }, `${problem} Your message is kept. `, button("Send again", resend), " ", button("Edit", edit))];
  }

  function draw() {
    log.replaceChildren(...exchanges.flatMap(nodesOf));
    stop.hidden = !isBusy();
  }

  function end(exchange, outcome) {
    if (open !== exchange) return;
    Object.assign(exchange, outcome);
    open = null;
    if (document.activeElement === stop) text.focus();
    stop.hidden = true;
    log.lastChild.replaceWith(...nodesOf(exchange).slice(1));
    save();
  }

  function converse(exchange) {
    const messages = messagesOf([...exchanges.filter((other) => !other.problem), exchange]).slice(0, -1);
    const body = { model: model.value, index: index.value || null, messages, picture: picture.value, stream: true };
    exchanges.push((open = exchange));
    log.append(...nodesOf(exchange));
    stop.hidden = false;
    follows = true;
    save();
    panel.run(async (signal) => {
      try {
        for await (const { part, reply, error } of callForLines("chat", body, signal)) {
          signal.throwIfAborted();
          if (error) throw new Refusal(400, error.message);
          if (reply) {
            end(exchange, { reply: reply.parts });
            return reply.notes;
          }
          const last = exchange.reply.at(-1);
          if (last?.text && part.text) last.text += part.text;
          else if (part.text || part.image) exchange.reply.push({ ...part });
          log.lastChild.append(partNode(part));
          log.lastChild.normalize();
        }
        throw new Error("The server stopped before the reply had ended.");
      } catch (error) {
        const advice = messages.length > 1 && [404, 413].includes(error.status) ? " Or press “Start again”." : "";
        end(exchange, { problem: error.message + advice });
      }
    });
  }

  function send() {
    if (isBusy() || !(attached.length || text.value.trim())) return;
    const exchange = { text: text.value, images: attached, reply: [] };
    setDraft("");
    attach([]);
    converse(exchange);
  }

  function halt() {
    panel.stop();
    if (open) end(open, { isStopped: true });
  }

  function adapt() {
    const own = catalogue.indexes.filter((other) => other.model === model.value && !other.problem);
    offer(index, own.map((other) => other.name));
    picture.closest("label").hidden = !own.length && !able("chat").find((other) => other.name === model.value).paints;
    if (picture.closest("label").hidden) picture.value = "auto";
  }

  async function restore() {
    const stored = await kept(earlierKey).catch(() => null);
    if (!stored) return true;
    for (const name of ["model", "index", "picture"]) {
      const field = panel.fields[name];
      if ([...field.options].some((option) => option.value === stored.settings[name])) field.value = stored.settings[name];
      adapt();
    }
    exchanges = stored.exchanges;
    draw();
    attach([...stored.attached, ...attached]);
    return true;
  }

  offer(model, able("chat").map((other) => other.name));
  adapt();
  sessionStorage.setItem("chat", key);
  sessionStorage.setItem("chat is open", "yes");
  window.addEventListener("pageshow", () => sessionStorage.setItem("chat is open", "yes"));
  window.addEventListener("pagehide", () => sessionStorage.removeItem("chat is open"));
  text.value = sessionStorage.getItem("draft") ?? "";
  text.oninput = () => sessionStorage.setItem("draft", text.value);
  stop.onclick = halt;
  again.onclick = () => {
    halt();
    exchanges = [];
    draw();
    save();
  };
  for (const select of [model, index, picture]) {
    select.onchange = () => {
      adapt();
      save();
    };
  }
  // The page follows the conversation as it grows, unless the reader has scrolled up.
  let lastScroll = 0;
  window.addEventListener("scroll", () => {
    if (panel.section.hidden) return;
    const isAtEnd = scrollY + innerHeight > document.documentElement.scrollHeight - NEAR_THE_END;
    follows = isAtEnd || (follows && scrollY >= lastScroll);
    lastScroll = scrollY;
  });
  new ResizeObserver(() => follows && !panel.section.hidden && scrollTo(0, document.documentElement.scrollHeight)).observe(panel.section);
  panel.uploads = restore();
  panel.takesSeveral = true;
  panel.take = (chosen) => {
    const isHeavy = typeof chosen.image === "string" && chosen.image.length > LIGHT;
    attach([...attached, isHeavy ? { ...chosen, image: chosen.preview } : chosen]);
    text.focus();
  };
  panel.sequence = (name) => ({ ids: () => exchanges.flatMap(({ reply }) => reply).filter(({ image }) => image?.index === name).map(({ image }) => image.id) });
  return panel;
}
