import { call } from "./api.js";
import { Panel, element, imageElement, offer } from "./parts.js";

const HITS = 24;

// `use` hands a found image to the other panels, if there are any.
export function searchPanel({ models, indexes }, use) {
  const panel = new Panel("search", () => search(panel.fields.text.value.trim() ? { text: panel.fields.text.value } : last));
  const { text, index, beside, rerank, where } = panel.fields;
  const titled = indexes.map((one) => [one.name, `${one.name} (${one.model})`]);
  const columns = [...new Set(indexes.flatMap((one) => one.columns))];
  let last = null;

  function card(hit, name) {
    const image = { index: name, id: hit.id };
    const file = hit.image.split(/[\\/]/).pop();
    const cells = Object.entries(hit.columns).filter(([, cell]) => cell !== null && cell !== "");
    const title = [hit.image, ...hit.copies, ...cells.map(([column, cell]) => `${column}: ${typeof cell === "string" ? cell : JSON.stringify(cell)}`)];
    const button = (label, said, onclick) => element("button", { type: "button", ariaLabel: `${said}: ${file}`, onclick }, label);
    const buttons = [button("More like this", "More like this", () => byImage(image))];
    if (use) buttons.push(button("Use", "Use in the other tabs", () => use(image)));
    const words = `${hit.score.toFixed(3)} · ${cells.find(([, cell]) => typeof cell === "string")?.[1] ?? file}`;
    return element("li", { title: title.join("\n") }, imageElement(image, file), element("p", {}, words), element("div", {}, ...buttons));
  }

  function side({ index: name, hits }) {
    const { model, rows } = indexes.find((one) => one.name === name);
    const heading = element("h2", {}, `${name} `, element("small", {}, `${model}, ${rows.toLocaleString("en")} rows`));
    const list = element("ol", { className: "hits" }, ...hits.map((hit) => card(hit, name)));
    return element("div", {}, heading, hits.length ? list : "No image passes the condition.");
  }

  function search(query) {
    if (!(last = query)) return panel.say("Type a text, or choose an image.", true);
    panel.find(".query").replaceChildren(...(query.image ? [imageElement(query.image, "The query"), "Images like this one"] : []));
    const settings = { top: HITS, where: where.value.trim() ? [where.value] : [], rerank: (query.text && rerank.value) || null };
    return panel.run(async (signal) => {
      const names = [index.value, beside.value].filter(Boolean);
      const results = await Promise.all(names.map((name) => call("search", { index: name, ...query, ...settings }, signal)));
      panel.find(".sides").replaceChildren(...results.map(side));
      return [...new Set(results.flatMap((one) => one.notes))];
    });
  }

  function byImage(image) {
    text.value = "";
    panel.find(".pick").focus(); // The button that had the focus is about to go.
    search({ image });
  }

  function offerOthers() {
    offer(beside, [["", "nothing"], ...titled.filter(([name]) => name !== index.value)]);
  }

  offer(index, titled);
  offerOthers();
  offer(rerank, [["", "none"], ...models.filter((one) => one.verbs.includes("rerank")).map((one) => one.name)]);
  where.closest("label").hidden = !columns.length;
  where.placeholder = `${columns[0]}~word`;
  where.title = `=, !=, <, >, ~ (contains) or in (a, b), joined by and or or, on: ${columns.join(", ")}`;
  for (const select of [index, beside, rerank]) {
    select.onchange = () => {
      offerOthers();
      if (last) search(last);
    };
  }
  return Object.assign(panel, { take: byImage });
}
