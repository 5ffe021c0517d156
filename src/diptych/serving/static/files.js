// Files that are chosen, dropped or pasted. The server reads each at once, and sends a preview that any browser shows.

import { callForBlob } from "./api.js";
import { catalogue } from "./catalogue.js";

const PREVIEW_SIDE = 1024;
const chooser = document.getElementById("file");

const dataUrl = (blob) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(new Error("The browser cannot read it."));
  reader.readAsDataURL(blob);
});

// A chosen image is {image, preview, name}. The first two are data URLs, or {index, id}.
async function read(file) {
  const most = 0.75 * catalogue.max_upload; // Base64 makes a file a third larger.
  if (file.size > most * 1e6) throw new Error(`An image may have ${most} MB at most.`);
  const image = await dataUrl(file);
  const preview = await dataUrl(await callForBlob("preview", { image, size: PREVIEW_SIDE }));
  return { image, preview, name: file.name };
}

function take(panel, files) {
  if (!panel.take) return panel.say("This tab takes no files.", true);
  if (files.length > 1 && !panel.takesSeveral) return panel.say("This takes one image at a time.", true);
  panel.say(`Reading ${files.map((file) => file.name).join(", ")}…`);
  const earlier = panel.uploads;
  const outcomes = Promise.all(files.map((file) => read(file).catch((error) => ({ problem: `${file.name}: ${error.message}` }))));
  const uploads = (panel.uploads = Promise.all([outcomes, earlier]).then(async ([images, wereRead]) => {
    const problems = images.map((image) => image.problem).filter(Boolean);
    panel.say(problems.join(" "), true);
    for (const image of images.filter((image) => !image.problem)) await panel.take(image);
    if (panel.uploads === uploads) panel.uploads = Promise.resolve(true);
    return wereRead && !problems.length;
  }));
}

// A spreadsheet puts a picture of its cells beside their text, and a file manager a file's name beside the file.
function pasteText(event, panel) {
  const text = event.clipboardData.getData("text/plain");
  const files = [...event.clipboardData.files];
  if (!text.trim() || files.some((file) => text.includes(file.name))) return false;
  const field = event.target.matches?.("input, textarea") ? event.target : panel.find("input:not([type=checkbox])");
  if (!field) return false;
  field.focus();
  document.execCommand("insertText", false, text.trim());
  event.preventDefault();
  return true;
}

export const chooseFile = () => chooser.click();

export function takeFiles(currentPanel) {
  function takeFrom(event, { files }) {
    document.body.classList.remove("dropping");
    if (!files.length) return;
    event.preventDefault();
    take(currentPanel(), [...files]);
  }

  chooser.onchange = (event) => {
    takeFrom(event, chooser);
    chooser.value = "";
  };
  document.onpaste = (event) => {
    if (event.clipboardData.files.length && !pasteText(event, currentPanel())) takeFrom(event, event.clipboardData);
  };
  document.ondrop = (event) => takeFrom(event, event.dataTransfer);
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  };
}
