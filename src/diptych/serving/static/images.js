// Showing images. An <img> cannot send the token, so an indexed one is fetched like any other answer.

import { callForBlob, withQuery } from "./api.js";
import { element } from "./parts.js";

const AT_ONCE = 4; // A browser has six connections, and a search must not wait behind thumbnails.
const waiting = [];
const loaders = new WeakMap();
let loading = 0;

const nearScreen = new IntersectionObserver((entries) => {
  const near = entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target);
  near.forEach((image) => nearScreen.unobserve(image));
  waiting.unshift(...near); // What has just come into view goes first.
  loadNext();
}, { rootMargin: "400px" });

function loadNext() {
  while (loading < AT_ONCE && waiting.length) {
    const image = waiting.shift();
    if (!image.isConnected) continue;
    loading += 1;
    loaders.get(image)().finally(() => {
      loading -= 1;
      loadNext();
    });
  }
}

// `image` is a data URL, or {index, id}.
export function imageElement(image, alt, size = 384) {
  const made = element("img", { alt });
  if (typeof image === "string") return Object.assign(made, { src: image });
  made.className = "coming";
  loaders.set(made, async () => {
    try {
      made.onload = () => URL.revokeObjectURL(made.src);
      made.src = URL.createObjectURL(await callForBlob(withQuery("picture", { index: image.index, id: image.id, size })));
    } catch (error) {
      made.alt = `${alt}: ${error.message}`;
    }
    made.className = "";
  });
  nearScreen.observe(made);
  return made;
}
