// Draws the state. Text from the user and the model only ever goes into textContent.
import { currentModel, isAfterText, isReadable, otherChats, state, trainedQuestion } from "./state.js";

export const $ = (id) => document.getElementById(id);
const PLURALS = { image: "pictures", audio: "sounds", video: "videos", text: "documents", signal: "signals", vector: "vectors" };
const SHOWN_LABELS = 12;

// Each turn and file keeps its element, so that a clip goes on playing and the focus stays.
const elements = { turns: new WeakMap(), files: new WeakMap() };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(textContent, action, ariaLabel = null) {
  return element("button", { type: "button", textContent, ariaLabel, onclick: (event) => event.detail < 2 && action() });
}

function kept(store, key, make) {
  if (!store.has(key)) store.set(key, make());
  return store.get(key);
}

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function setChildren(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index]));
}

function preview(file) {
  if (file.status === "good" && isAfterText(file)) {
    return element("audio", { className: "preview", src: URL.createObjectURL(file.blob), controls: true, ariaLabel: file.blob.name });
  }
  if (file.thumbnail) return element("img", { className: "preview", src: file.thumbnail, alt: file.blob.name });
  return element("span", { className: "name", textContent: file.blob.name, title: file.blob.name });
}

function drawFile(file, actions) {
  const box = kept(elements.files, file, () => {
    const choice = element("select", { ariaLabel: `Modality for ${file.blob.name}` });
    choice.onchange = () => actions.choose(file, choice.selectedIndex);
    return element("div", {}, element("div"), choice, button("×", () => actions.remove(file), `Remove ${file.blob.name}`));
  });
  const [content, choice] = box.children;
  const look = JSON.stringify([file.status, file.problem, file.modality?.name]);
  if (box.dataset.look !== look) {
    box.dataset.look = look;
    box.className = `attachment ${file.status}`;
    const isSoundtrack = file.status === "good" && file.kind === "video" && isAfterText(file);
    const note = file.status === "bad" ? file.problem : isSoundtrack ? "only its sound" : "";
    content.replaceChildren(preview(file), element("small", { textContent: note }));
    choice.replaceChildren(...(file.modalities ?? []).map(({ name }) => new Option(name, name, false, name === file.modality.name)));
    choice.hidden = file.status !== "good" || file.modalities.length < 2;
  }
  return box;
}

function drawTurn(turn, isLast, actions) {
  const parts = kept(elements.turns, turn, () => {
    const [answer, thought, note, trust] = [element("p"), element("pre"), element("small"), element("div", { className: "trust" })];
    const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thought);
    const [retry, edit, copy] = ["Retry", "Edit", "Copy"].map((name) => button(name, () => actions[name.toLowerCase()](turn)));
    const [before, after] = [turn.files.filter((file) => !isAfterText(file)), turn.files.filter(isAfterText)];
    const text = turn.text ? [element("p", {}, turn.text)] : [];
    const boxes = [
      element("div", { className: "turn user" }, ...before.map(preview), ...text, ...after.map(preview)),
      element("div", { className: "turn assistant" }, reasoning, answer, trust, element("footer", {}, note, retry, edit, copy)),
    ];
    return { boxes, answer, reasoning, thought, note, trust, retry, edit, copy };
  });
  parts.boxes[1].dataset.status = turn.status;
  setText(parts.answer, turn.answer);
  setText(parts.thought, turn.reasoning);
  const isLeftOut = currentModel() && !isReadable(turn);
  setText(parts.note, isLeftOut ? "This model cannot take the files of this turn, and goes on without it." : turn.note);
  const sure = turn.confidence == null ? "" : `${Math.min(Math.round(100 * turn.confidence), 99)}% sure of what it recognised`;
  setText(parts.trust, turn.unfamiliar ? "Unfamiliar: this is unlike what it was taught, so do not trust the answer." : sure);
  parts.trust.classList.toggle("unfamiliar", Boolean(turn.unfamiliar));
  parts.reasoning.hidden = !turn.reasoning;
  parts.retry.hidden = Boolean(state.work || isLeftOut) || !isLast;
  parts.edit.hidden = Boolean(state.work);
  parts.copy.hidden = !turn.answer || turn.status === "answering";
  return parts.boxes;
}

const takes = ({ modalities }) => [...new Set(modalities.map(({ media_type, name }) => PLURALS[media_type] ?? name))].join(" and ");

// Rebuilds an element only when what it shows has changed, so that an open list stays open.
function redraw(target, shown, children) {
  if (target.dataset.look !== JSON.stringify(shown)) target.replaceChildren(...children());
  target.dataset.look = JSON.stringify(shown);
}

function describeSense(model, sense, actions) {
  const { labels } = sense;
  const some = labels?.slice(0, SHOWN_LABELS).join(", ") + (labels?.length > SHOWN_LABELS ? " and more" : "");
  const taught = labels?.length ? `It was taught to tell these apart, and knows no others: ${some}.` : sense.question ? "It was taught to answer the first question below." : "";
  const end = sense.media_type === "audio" ? ":" : ".";
  const others = labels ? [`Write a sentence about this${end}`, `Tell me one fact about this${end}`] : [];
  const usual = { audio: "Repeat what is said.", image: "Describe this picture.", video: "What happens here?" }[sense.media_type];
  const questions = [trainedQuestion(sense) || usual, ...others].filter(Boolean);
  const kind = takes({ modalities: [sense] });
  return element(
    "div",
    { className: "sense" },
    element("p", {}, element("b", {}, `${kind[0].toUpperCase()}${kind.slice(1)}. `), taught),
    ...questions.map((question) => button(question, () => actions.suggest(model.id, question))),
  );
}

function drawModels(actions) {
  const chosen = currentModel();
  redraw($("hint"), [state.models, chosen?.id], () =>
    state.models.map((model) =>
      element(
        "section",
        { className: model === chosen ? "chosen" : "" },
        element("h2", {}, model.id),
        element("p", {}, `This model takes ${takes(model)}. `, model === chosen ? "Attach or drop a file, and ask about it." : button("Use it", () => actions.useModel(model.id))),
        ...model.modalities.map((sense) => describeSense(model, sense, actions)),
      ),
    ),
  );
}

function titleOf({ turns, draft, time }) {
  const { text, files } = turns[0] ?? draft;
  const when = time ? new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "short" }) : "";
  return `${[files[0]?.blob.name, text].filter(Boolean).join(": ").slice(0, 30)} (${turns.length} sent) ${when}`;
}

function drawHeader() {
  const model = currentModel();
  setText($("model"), state.models.length === 1 ? model.id : "");
  redraw($("models"), state.models, () => state.models.map((one) => new Option(`${one.id} (${takes(one)})`, one.id)));
  Object.assign($("models"), { hidden: state.models.length < 2, value: model?.id ?? "" });
  const others = otherChats().map((chat) => [titleOf(chat), `chat ${chat.id}`]);
  const entries = [["Earlier", ""], ...others, ["Forget the earlier chats", "forget"]];
  redraw($("earlier"), entries, () => entries.map((entry) => new Option(...entry)));
  $("earlier").hidden = !others.length;
  $("undo").hidden = !state.undo;
}

function drawComposer(actions) {
  const [{ draft }, text] = [state.chat, $("text")];
  setChildren($("attachments"), draft.files.map((file) => drawFile(file, actions)));
  if (text.value !== draft.text) text.value = draft.text;
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
  const { status } = state.microphone;
  $("record").hidden = status === "off" && !currentModel()?.modalities.some(({ media_type }) => media_type === "audio");
  $("record").className = status === "on" ? "recording" : "";
  setText($("record"), { off: "Record", asking: "Cancel recording", on: "End recording" }[status]);
  $("send").hidden = Boolean(state.work);
  $("stop").hidden = !state.work;
}

export function draw(actions, { toEnd = false } = {}) {
  const [log, focused, { turns }] = [$("log"), document.activeElement, state.chat];
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  const isNewlyLocked = state.connection === "locked" && $("login").hidden;
  drawHeader();
  drawModels(actions);
  setChildren(log, [$("hint"), ...turns.flatMap((turn) => drawTurn(turn, turn === turns.at(-1), actions))]);
  setText($("error"), state.notice ?? "");
  $("error").hidden = !state.notice;
  $("login").hidden = state.connection !== "locked";
  $("reconnect").hidden = state.connection !== "unreachable";
  drawComposer(actions);
  if (turns.length && (wasAtEnd || toEnd)) log.scrollTop = log.scrollHeight;
  if (isNewlyLocked) $("key").focus();
  else if (!focused.isConnected || !focused.checkVisibility()) $("text").focus();
}
