// Requests to the server. Paths are relative, so that a proxy may serve the page under any prefix.

import { inPageWords } from "./wording.js";

const GONE = "The server does not answer. See whether it is still running.";

export class Refusal extends Error {
  constructor(status, message) {
    super(inPageWords(message));
    this.status = status;
  }
}

const login = document.getElementById("login");
let asking = null;

// All refused requests wait for one prompt, and are then sent again.
function askForToken(refused) {
  if (refused !== sessionStorage.getItem("token")) return null;
  asking ??= new Promise((resolve) => {
    const form = login.querySelector("form");
    login.querySelector(".status").textContent = refused === null ? "" : "That is not the server's token.";
    login.onclose = () => asking && login.showModal();
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("token", form.elements.token.value.trim());
      asking = null;
      login.close();
      resolve();
    };
    login.showModal();
    form.elements.token.select();
  });
  return asking;
}

async function request(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, "?")}` } : {};
  const sending = body && { method: "POST", body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  const response = await fetch(`api/${path}`, { headers, signal, ...sending }).catch(gone);
  if (response.ok) return response;
  if (response.status === 401) {
    await askForToken(token);
    return request(path, body, signal);
  }
  const content = await response.json().catch(() => null);
  throw new Refusal(response.status, content?.error?.message ?? `The server answered with ${response.status}.`);
}

function gone() {
  throw new Refusal(0, GONE);
}

export const withQuery = (path, values) => `${path}?${new URLSearchParams(values)}`;

export async function call(path, body, signal) {
  return (await request(path, body, signal)).json().catch(gone);
}

export async function callForBlob(path, body, signal) {
  return (await request(path, body, signal)).blob().catch(gone);
}

export async function* callForLines(path, body, signal) {
  const reader = (await request(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read().catch(gone)).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}
