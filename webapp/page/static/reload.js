// The draft outlasts a reload of the tab, which Gradio may begin by itself after losing the server.
import { attempt } from "./attempts.js";
import { box, endEdit, giveBack, read, setEditing } from "./draft.js";
import { tab } from "./server.js";

/** It comes back only for the person who typed it, or for anyone if it was typed on an open server. */
export function keepDraft() {
  try {
    const storage = sessionStorage;
    const kept = JSON.parse(storage.getItem("shardchatDraft"));
    storage.removeItem("shardchatDraft");
    if (kept?.draft && (!kept.typist || kept.typist === tab.visitor)) restore(kept);
    addEventListener("pagehide", () => {
      const state = { draft: read(), editing: box.editing, open: attempt.open, conversation: tab.shown.conversation };
      if (!tab.hasSignedOut) storage.setItem("shardchatDraft", JSON.stringify({ ...state, typist: tab.visitor }));
    });
  } catch {
    // A frame on another site may have no storage. The draft then lasts only as long as the page.
  }
}

function restore({ draft, editing, open, conversation }) {
  giveBack(draft);
  setEditing(editing);
  if (conversation !== tab.shown.conversation) endEdit();
  if (open && !open.hasFailed) giveBack(open.draft); // it was on its way, and the next look tells whether it arrived
  attempt.open = open && { ...open, hasFailed: true };
}
