// Talking to the server. Addresses are relative, so the app can be mounted under any path.

import { credentials, signIn } from "./session.js";

const RETRY_MS = 1000;
const SILENCE_MS = 40_000; // the server writes at least every 15 s, so a stream this quiet is dead

async function request(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...credentials() };
    const response = await fetch(`console/${path}`, { ...options, headers }).catch(() => {
      throw new Error("The server could not be reached just then. Try that again.");
    });
    if (response.ok) return response;
    if (response.status === 401) {
      if (headers.authorization === credentials().authorization) await signIn();
      continue;
    }
    const body = await response.json().catch(() => ({}));
    throw Object.assign(new Error(body.error ?? `The server answered ${response.status}.`), { status: response.status });
  }
}

export async function get(path) {
  return (await request(path)).json();
}

export async function post(path, body) {
  const headers = { "content-type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** Read an event stream until `signal` aborts, and connect again whenever it breaks. */
export async function follow(query, signal, { onEvent, onBreak }) {
  while (!signal.aborted) {
    const silent = new AbortController();
    let timer;
    let failure;
    try {
      const response = await request(`events?${new URLSearchParams(query)}`, { signal: AbortSignal.any([signal, silent.signal]) });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let start = ""; // of a line
      for (;;) {
        clearTimeout(timer);
        timer = setTimeout(() => silent.abort(), SILENCE_MS);
        const { value, done } = await reader.read();
        if (done || signal.aborted) break;
        const lines = value.split("\n");
        lines[0] = start + lines[0];
        start = lines.pop();
        for (const line of lines) if (line.startsWith("data: ")) onEvent(JSON.parse(line.slice(6)));
      }
    } catch (error) {
      failure = error;
    }
    clearTimeout(timer);
    silent.abort();
    if (signal.aborted) return;
    onBreak(failure);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}
