// Sends a question or a scan so that a lost reply does no harm. See `Attempt` in webapp/chat/chats.py.
import { randomKey } from "./draft.js";
import { post, tab, Unreachable } from "./server.js";

const MOST_CHECKS = 40; // for a request that is still on its way

export const attempt = {
  /**
   * The latest one that has had no reply. `draft` is what it took from the fields.
   * @type {{content: string, key: string, conversation: string, draft: Draft, checks: number, hasFailed?: boolean}}
   */
  open: null,
};

/**
 * Returns the ids of the conversation and of the answer. To send the same again is to repeat the open attempt.
 * @param {string} kind @param {object} fields @param {object} generation @param {Draft} draft @param {string} [boxKey]
 */
export async function begin(kind, fields, generation, draft, boxKey) {
  const { conversation } = tab.shown;
  const content = JSON.stringify([kind, conversation, fields]);
  const key = attempt.open?.content === content ? attempt.open.key : randomKey();
  attempt.open = { content, key, conversation, draft, checks: 0 };
  const mine = attempt.open;
  try {
    return await post("act", { kind, conversation, choice: tab.choice, ...fields, generation, key, box_key: boxKey });
  } catch (error) {
    const begun = error instanceof Unreachable && (await hasBegun(mine).catch(() => null));
    if (begun) return begun;
    mine.hasFailed = error instanceof Unreachable;
    throw error;
  } finally {
    if (attempt.open === mine && !mine.hasFailed) attempt.open = null;
  }
}

async function hasBegun({ conversation, key }) {
  const begun = await post("act", { kind: "has_begun", conversation, key });
  return begun.conversation ? begun : null;
}

/** An attempt that seemed to fail, with its conversation, if it turns out that the server had it after all. */
export async function foundLate() {
  const mine = attempt.open;
  if (!mine?.hasFailed || mine.checks >= MOST_CHECKS) return null;
  const begun = await hasBegun(mine);
  mine.checks++;
  if (!begun || attempt.open !== mine) return null;
  attempt.open = null;
  return { ...mine, begunIn: begun.conversation };
}
