// All that the page knows. The view is drawn from this, and only chat.js changes it.
//
// A file is { blob, status: "checking" | "good" | "bad", problem, kind, thumbnail, modalities, modality }.
// A turn is { text, files, answer, reasoning, note, confidence, unfamiliar, status }. Its status is "sending" until the
// server accepts it, and then "answering" and "done"; or else "unsent". Only accepted turns are history.
//
// Nothing is ever taken out of a chat. An action that would do so goes on in a copy, and the chat stays as it was.
const newId = () => `${Date.now()} ${Math.random()}`;

export const chatOf = (turns = [], draft = { text: "", files: [] }) => ({
  id: newId(),
  turns: [...turns],
  draft: { text: draft.text, files: draft.files.map((file) => ({ ...file })) },
});

export const state = {
  chat: chatOf(),
  undo: null, // The chat that was last left, or { forgotten: [chats] }.
  earlier: [], // Every chat that this browser keeps, the newest first.
  models: [],
  model: null,
  key: sessionStorage.getItem("key") ?? "", // It stays in this tab.
  notice: null,

  // Three things change by themselves. Each state of each has a button that leads out of it.
  connection: "connecting", // "ready"; "locked", which Connect leaves; "unreachable", which Reconnect leaves.
  work: null, // From Send to the answer's end, an AbortController, which Stop aborts.
  microphone: { status: "off" }, // "asking" or "on", with `end` and `done`. The Record button ends both.
};

export const isAccepted = (turn) => turn.status === "answering" || turn.status === "done";
export const isEmpty = ({ turns, draft }) => !turns.length && !draft.text && !draft.files.length;
export const currentModel = () => state.models.find(({ id }) => id === state.model) ?? state.models[0];

// Sound follows the text, and all else comes before it: on the page as in the request.
export const isAfterText = (file) => file.modality?.media_type === "audio";

// The present model's sense for a file, which may have been sent to another model.
export function senseFor({ modality }) {
  const kin = currentModel()?.modalities.filter(({ media_type }) => media_type === modality.media_type) ?? [];
  return kin.find(({ name }) => name === modality.name) ?? kin[0];
}

export const isReadable = (turn) => turn.files.every(senseFor);
export const trainedQuestion = (sense) => sense?.question?.split(sense.placeholder).map((part) => part.trim()).join(" ").trim() ?? "";

// Two chats with the same outline hold the same work.
const outlineOf = ({ text, files, answer }) => JSON.stringify([text, files.map(({ blob }) => [blob.name, blob.size]), answer]);
export const outline = ({ turns, draft }) => [...turns, ...(isEmpty({ turns: [], draft }) ? [] : [draft])].map(outlineOf).join();

// Those that hold something which neither the present chat nor a newer one does.
export function otherChats() {
  const seen = [outline(state.chat)];
  return state.earlier.filter((chat) => {
    const contents = outline(chat);
    return chat.id !== state.chat.id && !seen.some((other) => other.startsWith(contents)) && seen.push(contents);
  });
}
