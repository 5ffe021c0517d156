// What outlasts a reload and is too large for sessionStorage: a chat's images, and an image that is searched by.

const KEPT_FOR = 7 * 24 * 3600 * 1000;

const finished = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const opening = indexedDB.open("diptych");
opening.onupgradeneeded = () => opening.result.createObjectStore("kept").createIndex("time", "time");
const database = finished(opening);
const store = async () => (await database).transaction("kept", "readwrite").objectStore("kept");

export const newKey = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export async function keep(key, value) {
  await finished((await store()).put({ value, time: Date.now() }, key));
}

export async function kept(key) {
  return (await finished((await store()).get(key)))?.value;
}

export async function forgetOld() {
  const all = await store();
  const keys = await finished(all.index("time").getAllKeys(IDBKeyRange.upperBound(Date.now() - KEPT_FOR)));
  for (const key of keys) all.delete(key);
}
