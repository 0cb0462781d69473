// What the user can do. Each action changes the state, and then calls `changed`.
import { record } from "./microphone.js";
import { Refusal, UNREACHABLE, ask, inspect, listModels } from "./server.js";
import { chatOf, currentModel, isAccepted, isEmpty, isReadable, state, trainedQuestion } from "./state.js";
import { forget, loadEarlier, remember, restore, save } from "./storage.js";
import { $, draw } from "./view.js";

const RETRY_TEMPERATURE = 0.8;
const LARGEST_FILE = 1e9;
const NOT_KEPT = "This browser cannot keep the chat, so a reload will lose it.";
const checks = new WeakMap(); // For each file, its latest check.

function changed(options, chat = state.chat) {
  save(chat).catch(() => {
    state.notice = NOT_KEPT;
    draw(actions);
  });
  draw(actions, options);
}

function report(error) {
  if (error.status === 401) {
    Object.assign(state, { connection: "locked", notice: state.key ? "That key is wrong." : "This server needs an API key." });
  } else if (error instanceof Refusal) {
    state.notice = error.message + (error.code === "context_length_exceeded" && state.chat.turns.length > 1 ? " Or start a new chat." : "");
  } else {
    Object.assign(state, { connection: "unreachable", notice: UNREACHABLE });
  }
}

// Also before each question, since another model may be served at this address by then.
async function connect(signal) {
  if (state.connection === "locked") state.key = $("key").value.trim();
  try {
    const [before, models] = [JSON.stringify(currentModel()), await listModels(signal)];
    Object.assign(state, { models, connection: "ready", notice: null });
    state.chat.draft.files.filter(({ status }) => status === "checking" || before !== JSON.stringify(currentModel())).forEach(check);
  } catch (error) {
    if (!signal?.aborted) report(error);
  }
  changed();
  if (state.connection === "locked") $("key").select();
}

function check(file) {
  const model = currentModel();
  file.status = "checking";
  if (!model || state.connection === "locked") return;
  const checked = inspect(file.blob, model.id).then(
    ({ modalities: names, ...found }) => {
      const modalities = names.map((name) => model.modalities.find((modality) => modality.name === name)).filter(Boolean);
      const modality = modalities.find(({ name }) => name === file.modality?.name) ?? modalities[0];
      return modality ? { ...found, modalities, modality, status: "good" } : { status: "checking" };
    },
    (error) => {
      if (error instanceof Refusal && [400, 413].includes(error.status)) return { status: "bad", problem: error.message };
      report(error);
      return { status: "checking" };
    },
  );
  const applied = checked.then((found) => {
    if (checks.get(file) === applied) Object.assign(file, found);
    changed();
  });
  checks.set(file, applied);
}

// A file is copied, since the browser would otherwise keep only a reference to it on the disk.
let attaching = Promise.resolve();

function attach(given) {
  for (const original of [...given]) {
    attaching = attaching.then(async () => {
      try {
        if (original.size > LARGEST_FILE) throw new Error("it is larger than 1 GB");
        const file = { blob: new File([await original.arrayBuffer()], original.name) };
        state.chat.draft.files.push(file);
        check(file);
      } catch (error) {
        state.notice = `${original.name} cannot be attached: ${error.message}`;
      }
      changed();
    });
  }
  return attaching;
}

function toggleRecording() {
  if (state.microphone.status !== "off") return state.microphone.end();
  const { end, clip } = record(() => {
    state.microphone.status = "on";
    changed();
  });
  const done = clip
    .catch((error) => void (state.notice = `The microphone cannot be used: ${error.message}`))
    .then((file) => {
      state.microphone = { status: "off" };
      changed();
      return attach(file ? [file] : []);
    });
  state.microphone = { status: "asking", end, done };
  changed();
}

// Does one thing at a time. Stop ends the wait for it, whatever it is waiting for.
async function work(task) {
  if (state.work) return;
  const controller = new AbortController();
  Object.assign(state, { work: controller, notice: null });
  changed();
  try {
    await Promise.race([task(controller.signal), new Promise((resolve) => (controller.signal.onabort = resolve))]);
  } finally {
    if (state.work === controller) state.work = null;
    changed();
  }
}

// Whether the draft can go: with its clip, a connection, and every file checked and good.
async function prepare(signal) {
  state.microphone.end?.();
  await state.microphone.done;
  await attaching;
  await connect(signal);
  const { files } = state.chat.draft;
  await Promise.all(files.map((file) => checks.get(file)));
  if (signal.aborted || state.notice) return false;
  const unfit = files.find(({ status }) => status !== "good");
  if (unfit) state.notice = `${unfit.blob.name} cannot be sent: ${unfit.status === "bad" ? `${unfit.problem}. Remove it` : "it is still being checked"}.`;
  return !unfit;
}

// To a model with several senses, speech can be the question itself.
const mayBeAQuestion = ({ modality }) => modality.media_type === "audio" && !modality.labels && currentModel().modalities.length > 1;

const send = () =>
  work(async (signal) => {
    if (!(await prepare(signal))) return;
    const { files, text: typed } = state.chat.draft;
    const text = typed.trim() || (files.length === 1 && !mayBeAQuestion(files[0]) ? trainedQuestion(files[0].modality) : "");
    if (!text && !files.length) return;
    const turn = { text, files };
    state.chat.turns.push(turn);
    state.chat.draft = chatOf().draft;
    await answer(turn, {}, signal);
  });

async function answer(turn, options, signal) {
  const [{ chat }, started] = [state, performance.now()];
  const history = chat.turns.filter((other) => other !== turn && isAccepted(other) && isReadable(other));
  const earlier = isAccepted(turn) ? { ...turn } : null; // A retry that fails leaves the answer that there was.
  Object.assign(turn, { status: "sending", answer: "", reasoning: "", note: "", confidence: null, unfamiliar: false });
  changed({ toEnd: true });
  try {
    const events = await ask(history, turn, { model: currentModel().id, ...options }, signal);
    turn.status = "answering";
    await follow(turn, events, started);
    turn.status = "done";
  } catch (error) {
    if (!signal.aborted) report(error);
    if (turn.status === "answering") Object.assign(turn, { status: "done", note: signal.aborted ? "stopped" : "cut off" });
    else if (earlier) Object.assign(turn, earlier);
    else giveBack(chat, turn);
  }
  changed({}, chat);
}

async function follow(turn, events, started) {
  const first = performance.now();
  let limit = "";
  for await (const { choices: [choice], usage, confidence, unfamiliar } of events) {
    turn.answer += choice?.delta.content ?? "";
    turn.reasoning += choice?.delta.reasoning_content ?? "";
    if (choice?.finish_reason === "length") limit = " · reached the token limit";
    if (unfamiliar !== undefined) Object.assign(turn, { confidence, unfamiliar });
    if (usage) {
      const tokens = usage.completion_tokens;
      const rate = tokens > 2 ? ` at ${(((tokens - 1) * 1000) / (performance.now() - first)).toFixed(0)} tokens/s` : "";
      turn.note = `first token in ${((first - started) / 1000).toFixed(2)} s · ${tokens} tokens${rate}${limit}`;
    }
    changed();
  }
}

// A question that was not accepted goes back to the form, unless another is being written there.
function giveBack(chat, turn) {
  Object.assign(turn, { status: "unsent", note: "not sent" });
  if (chat.draft.text || chat.draft.files.length) return;
  chat.turns = chat.turns.filter((other) => other !== turn);
  chat.draft = { text: turn.text, files: [...turn.files] };
}

// The one way to leave a chat. It stays among the earlier ones, and Undo leads back to it.
function goOnIn(chat) {
  state.work?.abort();
  state.microphone.end?.();
  Object.assign(state, { chat, undo: isEmpty(state.chat) ? state.undo : state.chat, work: null, notice: null });
  chat.draft.files.filter(({ status }) => status !== "good").forEach(check);
  changed({ toEnd: true });
  $("text").focus();
}

function reopen({ turns, draft }) {
  goOnIn(chatOf(turns, draft));
  state.chat.draft.files.forEach(check);
}

async function undo() {
  const last = state.undo;
  state.undo = null;
  if (!last.forgotten) return reopen(last);
  await remember(last.forgotten).then(loadEarlier);
  changed();
}

async function forgetEarlier() {
  await loadEarlier();
  const forgotten = state.earlier.filter(({ id }) => id !== state.chat.id);
  state.chat = { ...state.chat }; // So that it is saved again: it may have been kept only as one of those.
  state.undo = { forgotten };
  changed();
  await forget(forgotten).then(loadEarlier);
  changed();
}

const actions = {
  useModel(id) {
    state.model = id;
    state.chat.draft.files.forEach(check);
    changed();
  },
  suggest(id, question) {
    const { draft } = state.chat;
    draft.text = draft.text ? `${draft.text} ${question}` : question;
    actions.useModel(id);
    $("text").focus();
  },
  remove(file) {
    const { turns, draft } = state.chat;
    const without = chatOf(turns, { ...draft, files: draft.files.filter((other) => other !== file) });
    if (!state.work) return goOnIn(without);
    state.undo = chatOf(turns, draft); // The answer that is being written goes on.
    draft.files = draft.files.filter((other) => other !== file);
    changed({}, state.undo);
    changed();
  },
  choose(file, index) {
    file.modality = file.modalities[index];
    changed();
  },
  retry(old) {
    const turn = { ...old };
    goOnIn(chatOf([...state.chat.turns.slice(0, -1), turn], state.chat.draft));
    return work(async (signal) => {
      await connect(signal);
      if (signal.aborted || state.notice || !isReadable(turn)) return;
      await answer(turn, turn.note.startsWith("cut") || !isAccepted(turn) ? {} : { temperature: RETRY_TEMPERATURE }, signal);
    });
  },
  edit(turn) {
    const { turns } = state.chat;
    reopen({ turns: turns.slice(0, turns.indexOf(turn)), draft: turn });
  },
  async copy(turn) {
    try {
      await navigator.clipboard.writeText(turn.answer);
    } catch {
      state.notice = "Browsers allow copying only on localhost or over HTTPS. Select the text instead.";
      changed();
    }
  },
};

function on(target, name, action) {
  target.addEventListener(name, (event) => {
    event.preventDefault();
    if (name !== "click" || event.detail < 2) action(event); // A double click is one action.
  });
}

// Until the saved chat is back, nothing may change it.
await restore().catch(() => (state.notice = NOT_KEPT));
state.chat.draft.text ||= $("text").value;

on($("send"), "click", send);
on($("login"), "submit", () => connect());
on($("reconnect"), "click", () => connect());
on($("attach"), "click", () => $("files").click());
on($("record"), "click", toggleRecording);
on($("stop"), "click", () => state.work?.abort());
on($("new"), "click", () => goOnIn(chatOf()));
on($("undo"), "click", undo);
on($("earlier"), "change", () => {
  const [chosen] = $("earlier").selectedOptions;
  $("earlier").selectedIndex = 0;
  if (chosen.value === "forget") forgetEarlier();
  else reopen(state.earlier.find(({ id }) => `chat ${id}` === chosen.value));
});
on(window, "focus", () => loadEarlier().then(() => draw(actions))); // Another tab may have added one.
on(window, "pagehide", () => state.microphone.end?.());
on($("text"), "input", () => {
  state.chat.draft.text = $("text").value;
  changed();
});
on($("files"), "change", () => {
  attach($("files").files);
  $("files").value = "";
});
on($("models"), "change", () => actions.useModel($("models").value));
on(document, "dragover", () => document.body.classList.add("dropping"));
on(document, "dragleave", () => document.body.classList.remove("dropping"));
on(document, "drop", (event) => {
  document.body.classList.remove("dropping");
  attach(event.dataTransfer.files);
});
$("text").addEventListener("paste", (event) => attach(event.clipboardData.files));
$("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") state.microphone.end ? state.microphone.end() : state.work?.abort();
  // After a click on Record the focus is there, and Enter still means Send.
  if (event.key === "Enter" && state.microphone.end && event.target === $("record")) {
    event.preventDefault();
    send();
  }
});
draw(actions, { toEnd: true });
await connect();
