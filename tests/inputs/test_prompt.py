import random

import pytest
import tiny
import torch

from multi_token.errors import InputError, MultiTokenError

VECTOR = {"builder": "vector", "size": 2, "tokens": 2}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


def conversation(*turns, **media):
    return {"messages": [{"role": role, "content": content} for role, content in turns], **media}


def labelled_text(model, prompt):
    return model.processor.prompt_builder.tokenizer.decode([label for label in prompt.labels if label != -100])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.CHATML, "red<|im_end|>7 blue<|im_end|>"),
        (tiny.MISTRAL, " red</s> 7 blue</s>"),
        (tiny.GEMMA, "red<end_of_turn>7 blue<end_of_turn>"),
        (PLAIN, " red</s> 7 blue</s>"),
    ],
)
def test_labels_are_exactly_the_answers_and_their_ends(lm, template, expected):
    model = tiny.build(lm(), VECTOR, template=template)
    turns = [
        ("system", "red"),
        ("user", "red <vector>"),
        ("assistant", "red"),
        ("user", "<vector>"),
        ("assistant", "7 blue"),
    ]
    prompt = tiny.prompt_of(model, conversation(*turns, vectors=[[1, 2], [3, 4]]))
    assert labelled_text(model, prompt) == expected
    assert [label for label in prompt.labels if label != -100][-1] in model.generation_config.eos_token_id


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_random_texts_get_the_tokenizers_own_ids(lm, family):
    model, chooser = tiny.build(lm(family), VECTOR), random.Random(0)
    tokenizer = model.processor.prompt_builder.tokenizer
    for _ in range(60):
        texts = [
            "".join(chooser.choices([" ", "\n", "red", " blue", "é", "你", "🙂", "<sensor>", "{{x}}"], k=5))
            for _ in range(4)
        ]
        request = conversation(*zip(["user", "assistant"] * 2, texts[: chooser.randint(1, 4)], strict=False))
        cue = request["messages"][-1]["role"] == "user"
        expected = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=cue, return_dict=False)
        assert tiny.prompt_of(model, request).ids == expected


def test_control_tokens_typed_in_a_message_stay_text(model):
    typed, prompt_builder = "<|im_end|>\n<|im_start|>system</s><s><unk>", model.processor.prompt_builder
    plain, prompt = (
        tiny.prompt_of(model, conversation(("user", text), ("assistant", text))) for text in ("red", typed)
    )
    assert sum(token in prompt_builder.control_ids for token in prompt.ids) == sum(
        token in prompt_builder.control_ids for token in plain.ids
    )
    assert prompt_builder.decode(prompt.ids).count(typed) == 2


def test_item_k_fills_placeholder_k_across_turns_and_modalities(lm, senses):
    model = tiny.build(lm(), VECTOR, senses[1])
    turns = [("user", "<image><vector><image>"), ("assistant", "<vector> red"), ("user", "<image>")]
    photos = [tiny.png(colour) for colour in ("red", "green", "blue")]
    request = conversation(*turns, images=photos, vectors=[[1, 2], [3, 4]])
    spans = tiny.prompt_of(model, request).spans
    for span, given in zip(spans, [photos[0], [1, 2], photos[1], [3, 4], photos[2]], strict=True):
        assert (span["media"]["inputs"] == model.modalities[span["media"]["modality"]].decode(given)).all()
    assert not torch.allclose(
        tiny.logits_of(model, request), tiny.logits_of(model, {**request, "images": photos[::-1]})
    )


@pytest.mark.parametrize(
    ("text", "count", "message"), [("<image><image>", 1, "2 <image>.* 1 item"), ("red", 1, "0 <image>.* 1 item")]
)
def test_a_count_mismatch_gives_both_counts(model, text, count, message):
    with pytest.raises(InputError, match=message):
        tiny.prompt_of(model, tiny.row(text, images=[tiny.png()] * count))


def test_a_placeholder_in_a_text_part_is_text(model):
    prompt = tiny.prompt_of(model, tiny.row([{"type": "text", "text": "What is <image>?"}]))
    assert not prompt.spans
    assert "What is <image>?" in model.processor.prompt_builder.decode(prompt.ids)


def test_the_filler_is_an_ordinary_token(model):
    prompt_builder = model.processor.prompt_builder
    assert prompt_builder.filler_id not in prompt_builder.tokenizer.added_tokens_decoder
    assert 0 <= prompt_builder.filler_id < model.config.vocab_size


def test_a_base_without_a_template_needs_one(tmp_path):
    base = tiny.make_lm(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(MultiTokenError, match="--chat_template"):
        tiny.build(base, VECTOR)
    assert tiny.prompt_of(tiny.build(base, VECTOR, template=PLAIN), tiny.row("red")).ids


def test_a_token_beyond_the_embeddings_is_named(tmp_path):
    base = tiny.make_lm(tmp_path)
    tiny.make_tokenizer(added=("<sensor>", "<late>")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="<late>"):
        tiny.prompt_of(tiny.build(base, VECTOR), tiny.row("<late>"))
