// The cards of open requests: editing their arguments, reading an answer off them, and guarding them from stray clicks.

import { fit } from "./composer.js";
import { $ } from "./dom.js";

const SETTLE_MS = 700; // a click this soon after a card has appeared or moved was aimed at something else

const places = new WeakMap(); // a row of buttons → where it was at the last look, and since when
let frame;

/** Turn off the buttons that have just appeared or moved, unless the user's own scrolling has moved them. */
export function watchCards() {
  const scroller = $("#scroller");
  const rows = document.querySelectorAll("#requests :is(footer, .choices, .all)");
  const cards = [...document.querySelectorAll("form.request")].map((card) => card.dataset.request).join();
  const around = [scroller.scrollHeight, scroller.clientHeight, scroller.getBoundingClientRect().top];
  for (const row of rows) {
    const { top, left } = row.getBoundingClientRect();
    const layout = [...around, Math.round(top + scroller.scrollTop)].join();
    const target = row.matches(".all") ? cards : ""; // that button stands for all the cards
    const old = places.get(row);
    const hasMoved = !old || old.target !== target || old.left !== left || (Math.abs(old.top - top) >= 1 && old.layout !== layout);
    const since = hasMoved ? performance.now() : old.since;
    places.set(row, { top, left, layout, target, since });
    const isOff = String(performance.now() - since < SETTLE_MS);
    for (const button of row.querySelectorAll("button")) if (button.ariaDisabled !== isOff) button.ariaDisabled = isOff;
  }
  cancelAnimationFrame(frame);
  if (rows.length) frame = requestAnimationFrame(watchCards);
}

/** What has been typed into a card. */
export function typedInto(card) {
  const { edits, text } = answerOf(card, true);
  const reason = $("[name=reason]", card)?.value;
  return [...Object.entries(edits).map(([name, value]) => `${name}: ${value}`), text, reason].filter(Boolean).join("; ");
}

export function toggleEdit(card, button) {
  const isEditing = card.classList.toggle("editing");
  button.textContent = isEditing ? "Cancel edit" : "Edit";
  for (const field of card.querySelectorAll("textarea")) {
    field.value = JSON.parse(field.dataset.field)[1];
    field.unedited = field.value; // as the browser holds it, which may have changed its line ends
    field.oninput = () => fit(field);
    fit(field);
  }
  if (isEditing) $("textarea", card).focus();
}

/** Only edited arguments are sent, as text. So the others stay exactly as they are, large integers too. */
export function answerOf(card, ok) {
  const edits = [];
  for (const field of ok && card.classList.contains("editing") ? card.querySelectorAll("textarea") : []) {
    if (field.value !== field.unedited) edits.push([JSON.parse(field.dataset.field)[0], field.value]);
  }
  const text = $(ok ? "[name=reply]" : "[name=reason], [name=reply]", card)?.value ?? "";
  return { id: card.dataset.request, ok, edits: Object.fromEntries(edits), text };
}
