// The address holds what is on show, as #tab?name=value, so that Back, reloading and bookmarks work.

const listeners = [];

export function address() {
  const [tab, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { tab, params: new URLSearchParams(query) };
}

// A change is a value, a list of them, or nothing to remove the name.
export function changed(params, changes) {
  const result = new URLSearchParams(params);
  for (const [name, values] of Object.entries(changes)) {
    result.delete(name);
    for (const value of [values].flat().filter(Boolean)) result.append(name, value);
  }
  result.sort();
  return result;
}

export function go(tab, params, { replaces = false, state = null } = {}) {
  const hash = `#${tab}${params.size ? `?${params}` : ""}`;
  history[replaces || hash === location.hash ? "replaceState" : "pushState"](state, "", hash);
  announce();
}

export function onAddress(listener) {
  listeners.push(listener);
}

export function announce() {
  for (const listener of listeners) listener(address());
}

window.onpopstate = announce;
