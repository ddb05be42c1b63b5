// The box in which a message is written. Its text and files are kept across reloads until the server has taken them.

import { $, make, randomId } from "./dom.js";
import { loadFiles, saveFiles } from "./files.js";
import { caller } from "./session.js";

const MAX_BYTES = 20 * 2 ** 20; // of all files together: in base64 they must fit the server's limit on a body

const text = $("#text");
let files = [];
let draftKey;

function keyOf(name) {
  return `toolnexus draft ${JSON.stringify([location.pathname, caller, name])}`;
}

export async function openDraft(name, suggestion) {
  const key = (draftKey = keyOf(name));
  text.value = sessionStorage.getItem(key) || suggestion || "";
  showFiles([]);
  const saved = await loadFiles(key);
  if (key === draftKey && saved.length) setFiles([...saved, ...files]);
}

/** Put a message that the server has given back in front of whatever has been typed since. */
export function restore(message) {
  text.value = [message.text, text.value].filter(Boolean).join("\n\n");
  const bytes = (data) => Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
  setFiles([...message.files.map(({ name, data }) => new File([bytes(data)], name)), ...files]);
}

export function attach(added) {
  const all = [...files, ...added];
  if (all.reduce((sum, file) => sum + file.size, 0) > MAX_BYTES) {
    throw new Error("The files of one message may have 20 MiB together.");
  }
  setFiles(all);
}

/** Hand the message to `send`, and empty the box once that has succeeded. */
export async function submit(send) {
  if ($("#send").disabled || !(text.value.trim() || files.length)) return;
  const [sentText, sentFiles, key] = [text.value, files, draftKey];
  $("#send").disabled = true;
  try {
    await send({ text: sentText, message_id: idOfDraft(), files: await Promise.all(files.map(encode)) });
  } finally {
    $("#send").disabled = false;
  }
  sessionStorage.removeItem(key);
  sessionStorage.removeItem(`${key} id`);
  if (key !== draftKey) return saveFiles(key, []);
  if (text.value.startsWith(sentText)) text.value = text.value.slice(sentText.length); // the user may have typed on
  setFiles(files.filter((file) => !sentFiles.includes(file)));
}

/** The same until the message changes, also after a reload, so that sending it again cannot run it twice. */
function idOfDraft() {
  const content = [text.value, ...files.map(({ name, size }) => `${name} ${size}`)].join("\n");
  const digest = [...content].reduce((sum, char) => (Math.imul(sum, 31) + char.codePointAt(0)) >>> 0, 0);
  if (!sessionStorage.getItem(`${draftKey} id`)) sessionStorage.setItem(`${draftKey} id`, randomId());
  return `${sessionStorage.getItem(`${draftKey} id`)}-${digest}`;
}

/** A new conversation has got its id. */
export function renameDraft(name) {
  sessionStorage.removeItem(draftKey);
  if (draftKey !== keyOf(name)) saveFiles(draftKey, []);
  draftKey = keyOf(name);
  setFiles(files);
}

function encode(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: reader.result.split(";base64,")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function setFiles(chosen) {
  showFiles(chosen);
  saveFiles(draftKey, files);
}

function showFiles(chosen) {
  for (const image of $("#files").querySelectorAll("img")) URL.revokeObjectURL(image.src);
  files = chosen;
  $("#files").replaceChildren(...files.map(chip));
  changed();
}

function chip(file) {
  const remove = make("button", { type: "button", className: "icon", ariaLabel: `Remove ${file.name}` }, "×");
  remove.onclick = () => setFiles(files.filter((each) => each !== file));
  const preview = /^image\/(png|jpeg|gif|webp)$/.test(file.type) ? [make("img", { src: URL.createObjectURL(file), alt: "" })] : [];
  return make("span", { className: "file" }, ...preview, make("span", {}, file.name), remove);
}

export function fit(field) {
  field.style.height = "auto";
  field.style.height = field.scrollHeight ? `${field.scrollHeight + field.offsetHeight - field.clientHeight}px` : "";
}

function changed() {
  fit(text);
  try {
    sessionStorage.setItem(draftKey, text.value);
  } catch {
    sessionStorage.removeItem(draftKey); // over the browser's quota
  }
}

text.addEventListener("input", changed);
text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    text.form.requestSubmit();
  }
});
