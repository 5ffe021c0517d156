// What the server has. It changes while images are being indexed, and when a classifier has been trained.

import { call } from "./api.js";

const listeners = [];
export const catalogue = {};
let timer = null;

export const able = (verb) => catalogue.models.filter((model) => model.verbs.includes(verb));
export const indexNamed = (name) => catalogue.indexes.find((index) => index.name === name);

export function onCatalogue(listener) {
  listeners.push(listener);
}

export async function refreshCatalogue() {
  try {
    Object.assign(catalogue, await call("models"));
    for (const listener of listeners) listener();
  } finally {
    clearTimeout(timer);
    const isIndexing = catalogue.indexes?.some((index) => index.indexing.is_running);
    if (isIndexing) timer = setTimeout(() => refreshCatalogue().catch(() => {}), 1000);
  }
}
