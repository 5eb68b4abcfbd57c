// Requests to webapp/page/routes.py, and what this tab knows of itself.
import { options, words } from "./options.js";

const KEEPALIVE_LENGTH = 2000; // so short a request is sent even if the tab closes; browsers allow 64 KiB of them

/** What a tab has of a conversation before its first look. @param {string} conversation */
export function unseen(conversation) {
  return { conversation, updated: 0, prefix: {}, head: "", offered: "", writing: "", settled: 0, thoughts: 0 };
}

export const tab = {
  shown: unseen(new URLSearchParams(location.search).get("c") ?? ""),
  /** The tag of whoever opened this tab. @type {string} */
  visitor: null,
  hasSignedOut: false,
  /** The conversation's models. A new conversation begins with those of the one before. @type {Choice} */
  choice: { model: "", compared: null },
};

/** No reply came, so the server may or may not have done what was asked. */
export class Unreachable extends Error {
  message = words.unreachable;
}

/** @param {string} route @param {object} body */
export async function post(route, body) {
  const text = JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value);
  let reply, answer;
  try {
    reply = await fetch(`${options.root}/page/${route}`, {
      method: "POST",
      body: text,
      headers: tab.visitor === null ? {} : { "x-shardchat-visitor": tab.visitor },
      keepalive: text.length < KEEPALIVE_LENGTH,
    });
    answer = await reply.json();
  } catch {
    throw new Unreachable();
  }
  if (reply.status === 401 && !tab.hasSignedOut) startAfresh();
  if (reply.ok) return answer;
  const problem = answer?.problem ?? answer?.error?.message;
  throw problem ? new Error(problem) : new Unreachable();
}

/** The reply to a request for a file. @param {string} address @param {AbortSignal} [signal] */
export async function fetchOrExplain(address, signal) {
  const reply = await fetch(address, { signal }).catch(() => null);
  if (reply?.ok) return reply;
  throw new Error((await reply?.json().catch(() => null))?.error?.message ?? words.unreachable);
}

/** An action on the conversation that is on show. @param {string} kind @param {object} [fields] */
export const request = (kind, fields) =>
  post("act", { kind, conversation: tab.shown.conversation, choice: tab.choice, ...fields });

/** Nothing stays on show once its owner is no longer signed in. The page then loads for whoever is, or asks who. */
export function startAfresh() {
  document.body.style.display = "none";
  location.replace(`${options.root}/`);
}

/** Has chat.js look at what is stored now, without waiting for its timer. */
export const lookAgain = () => void document.dispatchEvent(new Event("shardchat:look"));
