// Every request that the page makes.
import { isAfterText, senseFor, state, trainedQuestion } from "./state.js";

export class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// A failure of the network is a TypeError in every browser, under another message in each.
export const UNREACHABLE = "The server is unreachable. Start it again, and then retry.";

async function call(path, options = {}) {
  if (/[^ -~]/.test(state.key)) throw new Refusal(401, "");
  const response = await fetch(path, { ...options, headers: state.key ? { Authorization: `Bearer ${state.key}` } : {} });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`, body?.error?.code);
}

export async function listModels(signal) {
  return (await (await call("v1/models", { signal })).json()).data;
}

export async function inspect(blob, model) {
  return (await call(`attachments?${new URLSearchParams({ model })}`, { method: "POST", body: blob })).json();
}

async function mediaPart(file) {
  const [{ blob }, modality] = [file, senseFor(file)];
  if (modality.media_type === "value") return { type: "media", modality: modality.name, item: JSON.parse(await blob.text()) };
  const item = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal(400, `${blob.name} cannot be read.`));
    reader.readAsDataURL(new Blob([blob], { type: "application/octet-stream" }));
  });
  return { type: "media", modality: modality.name, item };
}

async function question({ text, files }) {
  const sense = files.length === 1 ? senseFor(files[0]) : null;
  if (sense?.question && text === trainedQuestion(sense)) {
    const [opening, closing] = sense.question.split(sense.placeholder).map((text) => ({ type: "text", text }));
    return { role: "user", content: [opening, await mediaPart(files[0]), closing].filter((part) => part.text !== "") };
  }
  const before = await Promise.all(files.filter((file) => !isAfterText(file)).map(mediaPart));
  const after = await Promise.all(files.filter(isAfterText).map(mediaPart));
  const gap = (neighbours) => (neighbours.length && text ? " " : "");
  return { role: "user", content: [...before, { type: "text", text: gap(before) + text + gap(after) }, ...after] };
}

// Resolves once the server has accepted the turn, to the events of its answer.
export async function ask(history, turn, options, signal) {
  const messages = [];
  for (const earlier of history) messages.push(await question(earlier), { role: "assistant", content: earlier.answer });
  messages.push(await question(turn));
  const body = JSON.stringify({ messages, ...options, stream: true, stream_options: { include_usage: true } });
  return events(await call("v1/chat/completions", { method: "POST", body, signal }));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Refusal(500, event.error.message);
      yield event;
    }
  }
  throw new TypeError("The connection ended before the answer did.");
}
