// Attachments that are not sent yet, kept across reloads. They are too large for `sessionStorage`.

const STORE = "drafts";
const KEEP_MS = 24 * 3600 * 1000; // a closed tab cannot remove its own

function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const opening = indexedDB.open("toolnexus");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  const opened = await outcome(opening);
  const walk = opened.transaction(STORE, "readwrite").objectStore(STORE).openCursor();
  walk.onsuccess = () => {
    if (walk.result?.value.saved < Date.now() - KEEP_MS) walk.result.delete();
    walk.result?.continue();
  };
  return opened;
}

const database = open();

async function drafts() {
  return (await database).transaction(STORE, "readwrite").objectStore(STORE);
}

export async function saveFiles(key, files) {
  const store = await drafts();
  await outcome(files.length ? store.put({ files, saved: Date.now() }, key) : store.delete(key));
}

export async function loadFiles(key) {
  return (await outcome((await drafts()).get(key)))?.files ?? [];
}
