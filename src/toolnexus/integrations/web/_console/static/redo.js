// Going back to an earlier message, to edit it or to have its answer made again.

import { post } from "./api.js";
import { $ } from "./dom.js";

const dialog = $("#redo");
const box = $("textarea", dialog);

/** It asks first, unless only the answer to the latest message would go. */
export async function redo(conversation, button, { isEdit }) {
  const all = [...document.querySelectorAll("#chat .redo")];
  const later = all.slice(all.indexOf(button.parentNode) + 1);
  const { mark } = button.parentNode.dataset;
  const message = { conversation, mark, later: later.filter((each) => each.dataset.mark === mark).length };
  if (!isEdit && !later.length) return post("redo", message);

  box.value = $(".bubble", button.closest(".said"))?.textContent ?? "";
  const unedited = box.value; // as the browser holds it, which may have changed its line ends
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "send") return;
  const text = box.value === unedited ? undefined : box.value;
  await post("redo", { ...message, text }).catch((error) => {
    throw text ? new Error(`${error.message} What you typed was not sent: ${text}`) : error;
  });
}
