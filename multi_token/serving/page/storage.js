// Keeps chats in the browser. Each has a record of its own, and no two tabs ever write to the same one.
import { chatOf, isEmpty, outline, state } from "./state.js";

const finished = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));
const keyOf = ({ id }) => `${location.pathname} ${id}`.trim();
const saved = new WeakMap(); // For each chat, what of it was last written.
const summary = (chat) => JSON.stringify([outline(chat), state.model, chat.turns.map(({ status }) => status), chat.draft.files.map(({ modality }) => modality?.name)]);
let database = null;

function write(change) {
  if (!database) return Promise.resolve();
  const transaction = database.transaction("chats", "readwrite");
  change(transaction.objectStore("chats"));
  transaction.commit();
  return new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: () => reject(transaction.error) }));
}

export async function loadEarlier() {
  if (!database) return;
  const keys = IDBKeyRange.bound(location.pathname, `${location.pathname}!`);
  const records = await finished(database.transaction("chats").objectStore("chats").getAll(keys));
  state.earlier = records.map(({ chat, model, time = 0 }) => ({ id: "", ...chat, model, time })).sort((a, b) => b.time - a.time);
  for (const turn of state.earlier.flatMap(({ turns }) => turns)) {
    if (turn.status === "sending") Object.assign(turn, { status: "unsent", note: "not sent" });
    if (turn.status === "answering") Object.assign(turn, { status: "done", note: "stopped" });
  }
}

// A reload goes on with its own record. Any other visit starts from a copy, since another tab may have the original open.
export async function restore() {
  const opening = indexedDB.open("multi_token");
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
  database = await finished(opening);
  await loadEarlier();
  const shown = sessionStorage.getItem("chat");
  const found = state.earlier.find(({ id }) => id === shown) ?? state.earlier[0];
  if (!found) return;
  const isOwn = sessionStorage.getItem("written") === found.id && performance.getEntriesByType("navigation")[0]?.type === "reload";
  Object.assign(state, { chat: { ...chatOf(found.turns, found.draft), ...(isOwn && { id: found.id }) }, model: found.model });
  if (!isOwn) sessionStorage.removeItem("written");
  sessionStorage.setItem("chat", found.id);
  saved.set(state.chat, summary(state.chat));
}

export async function save(chat) {
  sessionStorage.setItem("key", state.key);
  if (saved.get(chat) === summary(chat) || (isEmpty(chat) && !state.earlier.length && !saved.has(chat))) return;
  saved.set(chat, summary(chat));
  if (chat === state.chat) for (const name of ["chat", "written"]) sessionStorage.setItem(name, chat.id);
  const record = { chat, model: state.model, time: Date.now() };
  state.earlier = [{ ...chat, model: record.model, time: record.time }, ...state.earlier.filter(({ id }) => id !== chat.id)];
  await write((store) => store.put(record, keyOf(chat)));
}

export const forget = (chats) => write((store) => chats.forEach((chat) => store.delete(keyOf(chat))));
export const remember = (chats) => write((store) => chats.forEach((chat) => store.put({ chat, model: chat.model, time: chat.time }, keyOf(chat))));
