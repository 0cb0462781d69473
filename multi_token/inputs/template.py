"""Turns a conversation into token ids, media spans and labels."""

import bisect
import json
import re
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

from multi_token.errors import InputError
from multi_token.inputs.conversation import asked_text, items_of
from multi_token.inputs.prompt import IGNORE, Media, Prompt, Span
from multi_token.inputs.rendering import DROPPED_MEDIA, Answer, Renderer, Turns, last_answer
from multi_token.modalities.base import ModalitySettings
from multi_token.modalities.segments import FeatureRows
from multi_token.projectors.description import DescriptionSettings, Recognition, question_key

_ANCHOR = "\ue002"  # No token joins it to what follows.
_MANY_ANSWERS, _PROMPT_END_CHARACTERS = 8, 24


@dataclass
class _Draft:
    """A tokenised text in which each span is still one mark."""

    turns: Turns
    text: str
    ids: list[int]
    starts: list[int]  # Where in the text each token starts.
    learned: set[int] = field(default_factory=set)  # Positions.
    answers: list[int] = field(default_factory=list)  # Indices of turns.


class PromptBuilder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, modalities: Mapping[str, ModalitySettings], stop_ids: Collection[int]
    ) -> None:
        self.tokenizer, self.modalities = tokenizer, modalities
        self.renderer = renderer = Renderer(tokenizer, modalities, stop_ids)
        self.original = self  # Of any copy that has other variables for the template.
        self.stop_ids = renderer.stop_ids
        self.end_of_turn_id = renderer.control_tokens[renderer.end_of_turn]
        self.control_ids = {*renderer.control_tokens.values(), *self.stop_ids}
        marks = {renderer.mark(name): name for name in modalities}
        self._encoder = _private_encoder(
            tokenizer, set(renderer.control_tokens), list(marks), [renderer.break_mark, renderer.description_mark]
        )
        self._modality_of = {cast(int, self._encoder.token_to_id(mark)): name for mark, name in marks.items()}
        # The rarest ordinary token, so that a repetition penalty on it costs the least.
        self.filler_id = max(set(range(tokenizer.vocab_size)) - set(tokenizer.added_tokens_decoder) - self.control_ids)

    def question(self, turns: Turns) -> Prompt:
        """The conversation with the generation prompt, as the server builds it."""
        self.renderer.check_nothing_is_dropped(turns)
        return self._finish(self._tokenise(turns, self.renderer.render(turns, add_generation_prompt=True)))

    def training_prompts(self, turns: Turns, limit: int) -> list[Prompt]:
        """Labelled prompts in which each answer follows its `question`. One, unless the template rewrites history."""
        drafts = [
            self._tokenise(turns, self.renderer.render(turns, add_generation_prompt=turns[-1].role != "assistant"))
        ]
        if len(drafts[0].ids) > limit:  # It will be refused, and finding its answers would take long.
            return [self._finish(drafts[0])]
        learned = [index for index, turn in enumerate(turns) if turn.is_learned]
        if len(learned) > _MANY_ANSWERS and (labelled := self._labelled_in_one_pass(drafts[0], learned)):
            return [self._finish(labelled)]
        for index in reversed(learned):
            answer = last_answer(self.renderer, turns[: index + 1])
            if not drafts[-1].answers:
                self.renderer.check_nothing_is_dropped(turns[:index])
            asked = self._tokenise(turns[:index], answer.prompt)
            if not self._learn(drafts[-1], index, answer, asked.ids):
                drafts.append(self._continue(asked, turns[: index + 1], answer.body + answer.ending))
                self._learn(drafts[-1], index, answer, asked.ids)
        return [self._finish(draft) for draft in reversed(drafts) if draft.answers]

    def append_span(self, prompt: Prompt, media: Media, rows: FeatureRows) -> None:
        length = self.modalities[media["modality"]].token_count(rows.stop - rows.start)
        prompt.spans.append(
            Span(start=len(prompt.ids), length=length, media=media, first_row=rows.start, last_row=rows.stop)
        )
        prompt.ids.extend([self.filler_id] * length)
        prompt.labels.extend([IGNORE] * length)

    def decode(self, ids: list[int]) -> str:
        kept = [token for token in ids if token not in self.control_ids]
        return self.tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False)

    def _tokenise(self, turns: Turns, text: str) -> _Draft:
        (encoding,) = self._encoder.encode_batch([text], add_special_tokens=False)  # `encode` would keep the GIL.
        return _Draft(turns, text, encoding.ids, [start for start, _ in encoding.offsets])

    def _continue(self, asked: _Draft, turns: Turns, text: str) -> _Draft:
        """The prompt keeps its own tokens, even where the tokenizer would join its end to the answer's start."""
        whole = self._tokenise(turns, asked.text + text)
        if whole.ids[: len(asked.ids)] == asked.ids:
            return whole
        rest = self._tokenise(turns, _ANCHOR + text)  # Alone, it might get a space in front.
        first = rest.starts.count(0)
        starts = [len(asked.text) + start - len(_ANCHOR) for start in rest.starts[first:]]
        return _Draft(turns, whole.text, asked.ids + rest.ids[first:], asked.starts + starts)

    def _learn(self, draft: _Draft, index: int, answer: Answer, asked: list[int]) -> bool:
        """Labels the answer in the draft, if it stands there after its own prompt and before a token that stops it."""
        written = answer.prompt + answer.body
        stop = draft.text.startswith(written) and self.renderer.stop_pattern.match(draft.text, len(written))
        if not stop or draft.ids[: len(asked)] != asked:
            return False
        draft.learned.update(range(len(asked), bisect.bisect_left(draft.starts, stop.end())))
        draft.answers.insert(0, index)
        return True

    def _labelled_in_one_pass(self, draft: _Draft, learned: list[int]) -> _Draft | None:
        """Rendering all that precedes each answer takes quadratic time. So each is rendered after its question alone,
        and sought in the text, and only three are also found the exact way. None unless all of that agrees.
        """
        turns, found, end, question = draft.turns, {}, 0, 0
        for index, turn in enumerate(turns):
            question = index if turn.role == "user" else question
            if turn.role == "assistant":
                answer = last_answer(self.renderer, turns[question : index + 1])
                # Only the first question follows the start token.
                prompt_end = answer.prompt.removeprefix(self.tokenizer.bos_token or "")[-_PROMPT_END_CHARACTERS:]
                start = draft.text.find(prompt_end + answer.body, end) + len(prompt_end)
                stop = self.renderer.stop_pattern.match(draft.text, start + len(answer.body))
                first = bisect.bisect_left(draft.starts, start)
                if start < len(prompt_end) or not stop or draft.starts[first] != start:
                    return None
                found[index] = range(first, bisect.bisect_left(draft.starts, end := stop.end()))
        for index in (learned[0], learned[len(learned) // 2], learned[-1]):
            answer, trial = last_answer(self.renderer, turns[: index + 1]), replace(draft, learned=set(), answers=[])
            self._learn(trial, index, answer, self._tokenise(turns[:index], answer.prompt).ids)
            if trial.learned != set(found[index]):
                return None
        self.renderer.check_nothing_is_dropped(turns[: learned[-1]])
        return replace(draft, learned={position for index in learned for position in found[index]}, answers=learned)

    def _finish(self, draft: _Draft) -> Prompt:
        waiting: dict[int, deque[tuple[Media, FeatureRows]]] = {}
        for mark, name in self._modality_of.items():
            modality_items = [item for item in items_of(draft.turns) if item.media["modality"] == name]
            waiting[mark] = deque(rows for item in modality_items for rows in item.feature_rows())
            if draft.ids.count(mark) != len(waiting[mark]):
                raise InputError(DROPPED_MEDIA)
        prompt = Prompt([], [], [], tuple(draft.answers), _latest_recognitions(draft.turns))
        described = self._described_positions(draft)
        for position, token in enumerate(draft.ids):
            if token in waiting:
                self.append_span(prompt, *waiting[token].popleft())
            elif media := described.get(position):
                if described.get(position - 1) is not media:
                    rows = media["num_features"] or 0
                    prompt.spans.append(
                        Span(start=len(prompt.ids), length=0, media=media, first_row=0, last_row=rows, token_ids=[])
                    )
                prompt.spans[-1]["length"] += 1
                prompt.spans[-1]["token_ids"].append(token)
                prompt.ids.append(self.filler_id)
                prompt.labels.append(IGNORE)
            else:
                prompt.ids.append(token)
                prompt.labels.append(token if position in draft.learned and position else IGNORE)
        if (answer := self._settled_answer(draft)) is not None:
            ids = self._encoder.encode(self.renderer.escape(answer), add_special_tokens=False).ids
            prompt.spans[-1]["answer_ids"] = [*ids, self.end_of_turn_id]
        return prompt

    def _described_positions(self, draft: _Draft) -> dict[int, Media]:
        """A description's first token often takes in the space before it, as it would in plain text."""
        items, mark = [item for item in items_of(draft.turns) if item.is_described], self.renderer.description_mark
        places = list(re.finditer(f"{mark}(.*?){mark}", draft.text, re.S)) if items else []
        if len(places) != len(items):
            raise InputError(DROPPED_MEDIA)
        positions: dict[int, Media] = {}
        for item, place in zip(items, places, strict=True):
            first = bisect.bisect_right(draft.starts, place.start(1)) - 1
            positions |= dict.fromkeys(range(first, bisect.bisect_left(draft.starts, place.end(1))), item.media.copy())
        return positions

    def _settled_answer(self, draft: _Draft) -> str | None:
        """The label, where the last question is one item with the question that it was trained with, or with none."""
        turns = draft.turns[: draft.answers[-1]] if draft.answers else draft.turns
        items = items_of(turns[-1:])
        if len(items) != 1 or "recognition" not in items[0].media or turns[-1].role != "user" or turns[0].tools:
            return None
        settings = cast(DescriptionSettings, self.modalities[items[0].media["modality"]].for_projector())
        is_trained = question_key(asked_text(turns)) in ("", *settings.questions)
        return items[0].media["recognition"].answer if is_trained else None


def _latest_recognitions(turns: Turns) -> tuple[Recognition, ...]:
    for turn in reversed(turns):
        if found := tuple(item.media["recognition"] for item in items_of([turn]) if "recognition" in item.media):
            return found
    return ()


def _private_encoder(
    tokenizer: PreTrainedTokenizerBase, control: set[str], media_marks: list[str], dropped_marks: list[str]
) -> Tokenizer:
    """A copy that knows the media marks, and drops the other marks only after it has looked for control tokens."""
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    layout.update(post_processor=None, padding=None, truncation=None)
    for token in layout["added_tokens"]:
        token["normalized"] = token["normalized"] and token["content"] not in control
    encoder = Tokenizer.from_str(json.dumps(layout))
    steps = [
        *(normalizers.Replace(mark, "") for mark in dropped_marks),
        *([encoder.normalizer] if encoder.normalizer else []),
    ]
    encoder.normalizer = normalizers.Sequence(steps)
    encoder.add_special_tokens([AddedToken(mark, normalized=False) for mark in media_marks])
    return encoder
