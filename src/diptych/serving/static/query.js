// A search as the address holds it, and the requests that it stands for.

import { call } from "./api.js";
import { kept } from "./storage.js";

export const PAGE = 48;
const DEEPEST = 10_000;

export const regionIn = (params) => params.get("region")?.split(",").map(Number) ?? null;

// The chosen image that is searched by, if any.
export async function imageIn(params) {
  if (params.has("like")) {
    const image = { index: params.get("in"), id: params.get("like") };
    return { image, preview: image };
  }
  if (!params.has("upload")) return null;
  const chosen = await kept(params.get("upload"));
  if (!chosen) throw new Error("This browser does not have the image that was searched by. Choose it again.");
  return chosen;
}

export async function pageOf(params, index, offset, signal) {
  const text = params.get("q");
  const image = (await imageIn(params))?.image;
  const common = { index, offset, top: PAGE, where: params.getAll("where") };
  const page = text || image
    ? await call("search", { ...common, ...(image ? { image } : { text, rerank: params.get("rerank") }) }, signal)
    : await call("browse", { ...common, region: regionIn(params) }, signal);
  return { ...page, isLast: page.hits.length < PAGE || offset + PAGE >= (page.total ?? DEEPEST) };
}
