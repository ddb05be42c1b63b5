// The console. The server sends each region as fragments of HTML; this file keeps the streams open and posts actions.

import { follow, get, post } from "./api.js";
import * as composer from "./composer.js";
import { $, clear, fragment, keepEndOnResize, keepingEnd, make, patch, press, randomId } from "./dom.js";
import { redo } from "./redo.js";
import { answerOf, toggleEdit, typedInto, watchCards } from "./requests.js";
import * as session from "./session.js";
import * as sidebar from "./sidebar.js";

const LIST_EVERY_MS = 4000;
const THEME = "toolnexus theme";
const NEW = `toolnexus new conversation ${location.pathname}`;
const STATUS_WORDS = { new: "", idle: "", done: "", running: "working", waiting: "waits for you", interrupted: "stopped" };

const body = document.body;
const tree = $("#tree");
const streams = { overview: null, detail: null };
let view; // what is on show: the conversation, the opened agent, and which transcripts are unfolded
let agentName = "the agent";

// Streams

function connect(name, query, onEvent) {
  streams[name]?.abort();
  if (!query || document.hidden) return; // a browser allows six connections to a host, for all its tabs together
  streams[name] = new AbortController();
  follow({ conversation: view.id, ...query }, streams[name].signal, {
    onEvent(event) {
      $("#offline").hidden = true;
      onEvent(event);
    },
    onBreak(error) {
      if (error?.status < 500) showProblem(error.message);
      else $("#offline").hidden = false;
    },
  });
}

function connectOverview() {
  connect("overview", { ...(view.wholeChat && { whole: 1 }), ...($("#all-turns").checked && { all_turns: 1 }) }, showOverview);
}

function connectDetail() {
  connect("detail", view.agent && { agent: view.agent, ...(view.wholeDetail && { whole: 1 }) }, (event) =>
    keepingEnd($("#detail"), () => applyRegions(event)),
  );
}

function applyRegions(event) {
  for (const [name, change] of Object.entries(event.regions)) patch($(`#${name}`), change);
}

function showOverview(event) {
  const before = body.dataset.turn;
  const cards = [...document.querySelectorAll("form.request")];
  const focused = document.activeElement.closest("#requests");
  keepingEnd($("#scroller"), () => {
    applyRegions(event);
    showStatus(event.status, event.requests);
    $("#working small").textContent = event.silence;
  });
  watchCards();
  if (focused && document.activeElement === body) focusAfterCard();
  showClock(event.clock);
  $("#count").textContent = event.agents ? event.agents.toLocaleString("en") : "";
  showFilter();
  showAgentHeader();
  if (event.problem !== view.problem && (event.problem || view.problem)) showProblem(event.problem);
  view.problem = event.problem;
  const lost = cards.filter((card) => !card.isConnected && !card.inert).map(typedInto).filter(Boolean);
  if (lost.length) showProblem(`A request was answered elsewhere, withdrawn or has expired. What you typed was not sent: ${lost.join("; ")}`);
  if (event.status !== before) sidebar.refresh().catch(() => {});
}

function showClock({ origin, length, now }) {
  $("#rows").style.setProperty("--origin", origin);
  $("#rows").style.setProperty("--length", length);
  // Only on the rows whose bars grow. On the tree, each tick would restyle all of them.
  for (const row of tree.querySelectorAll(".row[data-status=running]")) row.style.setProperty("--now", now);
}

function showStatus(status, requests) {
  const shown = requests && status !== "running" ? "waiting" : status;
  const words = shown === "waiting" && !requests ? "waits for a time or a message" : (STATUS_WORDS[shown] ?? shown);
  body.dataset.turn = status;
  $("#status").dataset.status = shown;
  if ($("#status").textContent !== words) $("#status").textContent = words;
  $("#text").placeholder = status === "running" ? "Add to the running turn" : `Message ${agentName}`;
  $("#asking").textContent = requests || "";
  document.title = `${requests ? `(${requests}) ` : ""}${agentName} · toolnexus`;
}

function showProblem(message) {
  $("#problem span").textContent = message;
  $("#problem").hidden = !message;
}

// Conversations

/** It outlasts a reload, in case the first message has arrived and its response has not. */
function idOfNew() {
  if (!sessionStorage.getItem(NEW)) sessionStorage.setItem(NEW, randomId());
  return sessionStorage.getItem(NEW);
}

function open() {
  let id = location.hash.slice(1);
  try {
    id = decodeURIComponent(id);
  } catch {
    // typed by hand, and so meant as it is
  }
  view = { id: id || idOfNew() };
  for (const name of ["chat", "requests", "scheduled", "tally", "tree"]) clear($(`#${name}`));
  body.classList.remove("menu");
  for (const dialog of [$("#confirm"), $("#redo")]) dialog.close(""); // it asked about another conversation
  showStatus(id ? "loading" : "new", 0);
  showProblem("");
  showPane("chat");
  showAgent(null);
  const address = new URL(location);
  composer.openDraft(id, address.searchParams.get("ask")).catch((error) => showProblem(error.message));
  address.searchParams.delete("ask");
  history.replaceState(null, "", address);
  sidebar.choose(id);
  connectOverview();
  if (matchMedia("(pointer: fine)").matches) $("#text").focus();
}

async function send(message) {
  const { id } = view;
  await post("send", { conversation: id, ...message });
  if (sessionStorage.getItem(NEW) === id) sessionStorage.removeItem(NEW);
  if (id !== view.id) return;
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
  if (!location.hash) history.replaceState(null, "", `#${id}`);
}

async function submit() {
  await composer.submit(send);
  if (location.hash) {
    composer.renameDraft(view.id);
    sidebar.choose(view.id);
  }
}

async function answer(cards, read) {
  const answers = cards.map(read);
  const hadFocus = document.activeElement;
  for (const card of cards) card.inert = true;
  focusAfterCard();
  try {
    await post("answer", { conversation: view.id, answers });
  } catch (error) {
    for (const card of cards) card.inert = false;
    hadFocus.focus();
    throw error;
  }
}

/** To the next card and not to its button, so that a key that is still down approves nothing. */
function focusAfterCard() {
  const next = $("form.request:not([inert])") ?? (matchMedia("(pointer: fine)").matches ? $("#text") : $("#scroller"));
  next.focus({ preventScroll: true });
}

function approveAll() {
  const cards = [...document.querySelectorAll("form.request:has([name=reason]):not([inert])")];
  const declining = cards.find((card) => $("[name=reason]", card).value.trim());
  if (!declining) return answer(cards, (card) => answerOf(card, true));
  $("[name=reason]", declining).focus();
  throw new Error("Nothing was approved: one request has a reason to decline. Answer that one first.");
}

async function stop(button) {
  const { id } = view;
  const agent = button?.closest("#agent") ? view.agent : button?.closest(".row")?.dataset.agent;
  const { unsent } = await post("stop", { conversation: id, agent });
  if (id === view.id) unsent.reverse().forEach(composer.restore);
}

/** `navigator.clipboard` is missing on plain HTTP, where the old way still works. */
async function copy(button) {
  const code = $("code", button.parentNode);
  getSelection().selectAllChildren(code);
  if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
  else document.execCommand("copy");
}

async function showTeam() {
  const [lead, ...team] = await get("team");
  agentName = lead.name;
  $("#welcome h2").textContent = lead.name;
  $("#welcome p").textContent = lead.does;
  $("#welcome ul").replaceChildren(...team.map(({ name, does }) => make("li", {}, make("b", {}, name), make("span", {}, does))));
  showStatus(body.dataset.turn, $("#requests").querySelectorAll(".request").length);
}

// The tree

function showPane(name) {
  body.dataset.pane = name;
  press($(`#panes [data-pane=${name}]`));
}

function showAgent(id) {
  const closed = view.agent;
  Object.assign(view, { agent: id, wholeDetail: false });
  $("#overview").hidden = Boolean(id);
  $("#agent").hidden = !id;
  clear($("#detail"));
  clear($("#detail-meters"));
  showAgentHeader();
  connectDetail();
  if (id) $("#agent button").focus();
  else if (closed) fragment(tree, closed)?.focus();
}

function showAgentHeader() {
  if (!view.agent) return;
  const row = fragment(tree, view.agent);
  $("#agent h2").textContent = view.agent.replace(/^root\//, "").replaceAll("/", " / ");
  $("#agent .state").textContent = $("#agent .state").dataset.status = row?.dataset.status ?? "";
  $("#agent [data-action=stop]").hidden = !(row && $(".stop", row) && body.dataset.turn === "running");
}

function showFilter() {
  const chips = [...$("#tally").children];
  if (!chips.some((chip) => chip.dataset.status === view.filter)) view.filter = undefined;
  for (const chip of chips) chip.ariaPressed = chip.dataset.status === view.filter;
  for (const row of tree.querySelectorAll(view.filter ? ".row" : ".row[hidden]")) {
    row.hidden = Boolean(view.filter) && row.dataset.status !== view.filter;
  }
  for (const group of tree.children) group.style.setProperty("--rows", group.querySelectorAll(".row:not([hidden])").length);
}

tree.addEventListener("keydown", (event) => {
  const rows = [...tree.querySelectorAll(".row:not([hidden])")];
  const row = event.target.closest(".row");
  const at = rows.indexOf(row);
  const place = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: Infinity }[event.key];
  if (place !== undefined) rows[Math.max(0, Math.min(place, rows.length - 1))]?.focus();
  else if (row && (event.key === "Enter" || event.key === " ")) showAgent(row.dataset.agent);
  else if (row && event.key === "Delete" && row.ariaLevel !== "1") $(".stop", row)?.click();
  else return;
  event.preventDefault();
});

// Actions. An element names one with `data-action`.

const actions = {
  new() {
    sessionStorage.removeItem(NEW);
    if (location.hash) location.hash = "";
    else open();
  },
  older: sidebar.showOlder,
  menu: () => body.classList.toggle("menu"),
  keys: () => $("#keys").showModal(),
  dismiss: () => {},
  attach: () => $("#picker").click(),
  pane: (button) => showPane(button.dataset.pane),
  back: () => showAgent(null),
  edit: (button) => toggleEdit(button.form, button),
  approve: (button) => answer([button.form], (card) => answerOf(card, true)),
  decline: (button) => answer([button.form], (card) => answerOf(card, false)),
  choose: (button) => answer([button.form], (card) => ({ ...answerOf(card, true), text: JSON.parse(button.dataset.choice) })),
  "approve-all": approveAll,
  "sign-out": session.signOut,
  retry: () => post("retry", { conversation: view.id }),
  "edit-message": (button) => redo(view.id, button, { isEdit: true }),
  regenerate: (button) => redo(view.id, button, { isEdit: false }),
  copy,
  "carry-on": () => post("carry-on", { conversation: view.id }),
  stop,
  cancel: (button) => post("cancel", { conversation: view.id, message_id: JSON.parse(button.dataset.message) }),
  delete() {
    $("#confirm").returnValue = "";
    $("#confirm").dataset.conversation = view.id;
    $("#confirm").showModal();
  },
  unfold(button) {
    const isDetail = button.closest("#detail");
    view[isDetail ? "wholeDetail" : "wholeChat"] = true;
    (isDetail ? connectDetail : connectOverview)();
  },
  filter(chip) {
    view.filter = view.filter === chip.dataset.status ? undefined : chip.dataset.status;
    showFilter();
  },
  layout(button) {
    press(button);
    $("#rows").classList.toggle("timeline", button.dataset.layout === "timeline");
  },
  theme() {
    const root = document.documentElement;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
    root.style.colorScheme = next === system ? "" : next;
    localStorage.setItem(THEME, root.style.colorScheme);
  },
};

async function attempt(action, ...args) {
  showProblem("");
  try {
    await action(...args);
  } catch (error) {
    showProblem(error.message);
  }
}

addEventListener("click", ({ target, detail }) => {
  const element = target.closest("[data-action]");
  if (detail && element?.closest("#requests")) {
    watchCards();
    if (detail > 1 || element.ariaDisabled === "true") return; // the click was aimed at what was there before
  }
  if (detail > 1 && element?.closest("#scheduled")) return; // the first click has moved the next row here
  if (element) attempt(actions[element.dataset.action], element);
  else if (target.closest("#tree .row")) showAgent(target.closest(".row").dataset.agent);
  else if (target.closest("#conversations a")) body.classList.remove("menu");
  else if (target.matches(".transcript img")) target.classList.toggle("large");
});

addEventListener("submit", (event) => {
  if (event.target.method === "dialog") return;
  event.preventDefault();
  if (event.target.id === "composer") attempt(submit);
  // Enter in a card's one input declines with that reason, or answers that question. It never approves.
  else if ($("input", event.target).value.trim()) $($("[name=reply]", event.target) ? "[data-action=approve]" : "[data-action=decline]", event.target).click();
});

const shortcuts = {
  "/": () => (showPane("chat"), $("#text").focus()),
  n: actions.new,
  r: () => (showPane("chat"), $("form.request")?.focus()),
  t: () => (showPane("agents"), showAgent(null), ($(".row:not([hidden])", tree) ?? tree).focus()),
  "?": actions.keys,
};

addEventListener("keydown", (event) => {
  if (!view || $("dialog[open]") || event.isComposing) return;
  const isTyping = event.target.matches("textarea, input:not([type=checkbox])");
  if (event.key === "." && (event.ctrlKey || event.metaKey)) attempt(actions.stop);
  else if (event.key === "Escape" && isTyping) event.target.blur();
  else if (event.key === "Escape") body.classList.contains("menu") ? actions.menu() : showAgent(null);
  else if (!(isTyping || event.ctrlKey || event.metaKey || event.altKey) && Object.hasOwn(shortcuts, event.key)) shortcuts[event.key]();
  else return;
  event.preventDefault();
});

$("#confirm").addEventListener("close", () => {
  if ($("#confirm").returnValue !== "delete") return;
  attempt(async () => {
    const { conversation } = $("#confirm").dataset;
    await post("delete", { conversation });
    if (conversation === view.id) actions.new();
    await sidebar.refresh();
  });
});
$("#all-turns").addEventListener("change", connectOverview);
$("#picker").addEventListener("change", ({ target }) => {
  attempt(composer.attach, [...target.files]);
  target.value = "";
});
$("#text").addEventListener("paste", (event) => {
  // A copy from a spreadsheet has a picture beside its text, and the text is what is meant.
  if (!event.clipboardData.getData("text")) attempt(composer.attach, event.clipboardData.files);
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attempt(composer.attach, event.dataTransfer.files);
});

function refreshLists() {
  if (document.hidden || $("#sign-in").open) return;
  sidebar.refresh().catch(() => {}); // the stream tells of a server that is away
  if (!$("#welcome h2").textContent) showTeam().catch(() => {});
}

document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
keepEndOnResize($("#scroller"));
const warning = await session.start();
body.classList.remove("starting");
open();
showProblem(warning);
refreshLists();
setInterval(refreshLists, LIST_EVERY_MS);
addEventListener("hashchange", open);
document.addEventListener("visibilitychange", () => {
  connectOverview();
  connectDetail();
});
