// Requests to the server. Paths are relative, so that a proxy may serve the page under any prefix.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useToken(token) {
  sessionStorage.setItem("token", token);
}

async function request(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, "?")}` } : {};
  const sending = body && { method: "POST", body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  const response = await fetch(path, { headers, signal, ...sending }).catch(() => {
    throw new Refusal(0, "The server does not answer.");
  });
  if (response.ok) return response;
  const content = await response.json().catch(() => null);
  throw new Refusal(response.status, content?.error?.message ?? `The server answered with ${response.status}.`);
}

export async function call(path, body, signal) {
  return (await request(`api/${path}`, body, signal)).json();
}

export async function* callForLines(path, body, signal) {
  const reader = (await request(`api/${path}`, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

// An <img> cannot send the token, so an indexed image is fetched like any other answer.
export async function indexedImage({ index, id }) {
  return (await request(`api/picture?${new URLSearchParams({ index, id })}`)).blob();
}
