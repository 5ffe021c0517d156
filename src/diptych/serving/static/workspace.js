// The classes, labels and decisions on the server, which the Label, Review and Train tabs share.

import { call } from "./api.js";

const listeners = [];
export const workspace = { classes: [], last_change: null };
let turn = Promise.resolve();
let timer = null;

// Each browser tab undoes its own changes first.
const ownChanges = () => JSON.parse(sessionStorage.getItem("changes") ?? "[]");
const setOwnChanges = (changes) => sessionStorage.setItem("changes", JSON.stringify(changes.slice(-500)));
export const nextUndo = () => ownChanges().at(-1) ?? workspace.last_change;

export function onWorkspace(listener) {
  listeners.push(listener);
}

function accept(state) {
  Object.assign(workspace, state);
  clearTimeout(timer);
  if (state.training.is_running || state.auditing.is_running) timer = setTimeout(poll, 500);
  for (const listener of listeners) listener();
  return state;
}

// A job goes on when a request for its progress fails.
function poll() {
  refreshWorkspace().catch(() => (timer = setTimeout(poll, 2000)));
}

// Requests go one by one, so that quick keys take effect in their order.
function inTurn(task) {
  const result = turn.then(task);
  turn = result.catch(() => {});
  return result;
}

export const refreshWorkspace = () => inTurn(async () => accept(await call("labels")));

// It resolves when the change is on disk.
export const commit = (path, body) => inTurn(async () => {
  const state = await call(path, body);
  if (state.change) setOwnChanges([...ownChanges(), state.change]);
  return accept(state);
});

export const undo = () => inTurn(async () => {
  const change = nextUndo();
  if (!change) return { said: "There is nothing to undo.", ids: [] };
  const forget = () => setOwnChanges(ownChanges().filter((other) => other.id !== change.id));
  const state = await call("undo", { change: change.id }).catch((error) => {
    if (error.status === 400) forget();
    throw error;
  });
  forget();
  accept(state);
  return { said: [`Undone: ${change.summary}.`, ...state.notes].join(" "), ids: state.ids };
});

// Gives a panel its Undo button and Ctrl+Z. `reload` gets the images whose labels have changed.
export function withUndo(panel, reload) {
  async function press() {
    try {
      const { said, ids } = await undo();
      await reload(ids);
      panel.say(said);
    } catch (error) {
      panel.say(error.message, true);
    }
  }

  panel.fields.undo.onclick = press;
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input") && event.target.value;
    if (panel.section.hidden || isTyping || event.shiftKey || event.key !== "z" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    press();
  });
  onWorkspace(() => (panel.fields.undo.textContent = nextUndo() ? `Undo ${nextUndo().summary}` : "Undo"));
}
