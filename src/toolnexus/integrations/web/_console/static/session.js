// Who is signed in. Each tab keeps its own token, so two tabs can be two callers. A new tab starts with the latest one.

import { $ } from "./dom.js";

const TOKEN = `toolnexus token ${location.pathname}`;
const RETRY_MS = 1000;
const WRONG = "That token is not right for this server.";

let token = sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);
let signingIn = null;
export let caller; // the name of the one whose conversations this page shows

export function credentials() {
  return { ...bearer(token), "x-toolnexus-caller": encodeURIComponent(caller) };
}

function bearer(candidate) {
  return candidate ? { authorization: `Bearer ${candidate}` } : {};
}

/** The name of a token's caller, or null if the server refuses it. Waits for a server that is away. */
async function ownerOf(candidate) {
  if (candidate && !/^[ -~]+$/.test(candidate)) return null; // no header can hold it
  for (;;) {
    const response = await fetch("console/caller", { headers: bearer(candidate) }).catch(() => null);
    const body = await response?.json().catch(() => null);
    $("#offline").hidden = Boolean(response) && response.status < 500;
    if (response?.ok) return body.name;
    if (response?.status === 401) return null;
    if (response?.status < 500) $("#problem span").textContent = body?.error ?? `The server answered ${response.status}.`;
    $("#problem").hidden = !(response?.status < 500);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** Use a token that works. What the page shows or was about to send is not for another caller, so that starts afresh. */
async function adopt(candidate, name) {
  token = candidate;
  for (const storage of token ? [sessionStorage, localStorage] : []) storage.setItem(TOKEN, token);
  if (caller !== undefined && caller !== name) return restart();
  caller = name;
  $("#caller b").textContent = name;
  $("#caller button").hidden = !token;
  $("#caller").hidden = false;
}

function restart() {
  history.replaceState(null, "", location.pathname);
  location.reload();
  return new Promise(() => {});
}

/** Sign in, and return a warning if there is one. A token in the address is moved out, so that no bookmark has it. */
export async function start() {
  const address = new URL(location);
  const linked = address.searchParams.get("token");
  address.searchParams.delete("token");
  for (const candidate of linked ? [linked, token] : [token]) {
    const name = await ownerOf(candidate);
    if (linked) history.replaceState(null, "", address); // not sooner, or a reload meanwhile would lose the token
    if (name === null) continue;
    await adopt(candidate, name);
    return linked && candidate !== linked ? `The token in that link does not work. You are still signed in as ${name}.` : "";
  }
  await signIn(linked ? WRONG : "");
  return "";
}

/** Resolves when there is a token that works: typed here, or brought by another tab for the same caller. */
export function signIn(complaint = "The server no longer takes this tab's token.") {
  const dialog = $("#sign-in");
  const field = $("input", dialog);
  signingIn ??= new Promise((resolve) => {
    const done = new AbortController();
    async function finish(candidate, name) {
      done.abort();
      await adopt(candidate, name);
      field.value = "";
      dialog.close();
      signingIn = null;
      resolve();
    }
    async function submit(event) {
      event.preventDefault();
      const typed = field.value.trim();
      const candidate = URL.parse(typed)?.searchParams.get("token") ?? typed;
      const name = await ownerOf(candidate);
      if (name === null) $(".complaint", dialog).textContent = WRONG;
      else await finish(candidate, name);
    }
    async function hear({ key, newValue }) {
      const name = key === TOKEN && newValue ? await ownerOf(newValue) : null;
      if (name !== null && name === (caller ?? name)) await finish(newValue, name);
    }
    dialog.addEventListener("submit", submit, done);
    dialog.addEventListener("close", () => dialog.showModal(), done); // nothing works without a token
    addEventListener("storage", hear, done);
    $(".complaint", dialog).textContent = complaint;
    dialog.showModal();
  });
  return signingIn;
}

export function signOut() {
  if (localStorage.getItem(TOKEN) === token) localStorage.removeItem(TOKEN);
  sessionStorage.setItem(TOKEN, "");
  return restart();
}
