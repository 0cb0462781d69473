"""The splice under every way of decoding. CI runs this file and test_prompt.py on two versions of transformers."""

import logging
import random
import warnings

import pytest
import tiny
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

from multi_token.errors import InputError, MultiTokenError
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer

REQUEST = tiny.row("<image> What is this? <speech>", images=[tiny.png()], speech_audios=[tiny.wav()])
MIXED = [
    tiny.row("What is this?"),
    tiny.row("<image> What is this?", images=[tiny.png("blue")]),
    tiny.row(
        "<image><image> red or blue? <speech>", images=[tiny.png(), tiny.png("green")], speech_audios=[tiny.wav()]
    ),
]
STEPS = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "several sequences": {"do_sample": True, "num_return_sequences": 3},
    "static cache": {"cache_implementation": "static"},
    "chunked prefill": {"prefill_chunk_size": 5},
    "no cache": {"use_cache": False},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
}


@pytest.fixture(params=["mistral", "llama", "qwen", "gemma"])
def any_model(request, lm, senses):
    return tiny.build(lm(request.param), *senses)


@torch.no_grad()
def uncached(model, prompt, sequence):
    """The reference, which shares no code with the splice: the stock LM on embeddings joined by hand."""
    embeddings = model.lm.get_input_embeddings()(sequence)
    for span in model.processor.encode([prompt])[0].spans:
        (tokens,) = model.named_projectors()[span["media"]["modality"]]([span["media"]["features"]])
        embeddings = torch.cat([embeddings[: span["start"]], tokens, embeddings[span["start"] + span["length"] :]])
    return model.lm(inputs_embeds=embeddings[None], use_cache=False).logits[0, len(prompt.ids) - 1 : -1]


def forward_lengths(model):
    lengths = []
    model.lm.register_forward_pre_hook(
        lambda _, __, given: lengths.append(given["inputs_embeds"].shape[1]), with_kwargs=True
    )
    return lengths


@pytest.mark.parametrize("mode", MODES)
def test_cached_logits_equal_an_uncached_forward(any_model, mode):
    prompt, encoded = tiny.prompt_of(any_model, REQUEST), tiny.count_encoded(any_model)
    output = any_model.generate(**collation.pad_left([prompt]), **STEPS, **MODES[mode])
    assert sorted(encoded) == ["audio_whisper", "image"]
    for sequence, logits in zip(output.sequences, torch.stack(output.logits, 1), strict=True):
        torch.testing.assert_close(logits, uncached(any_model, prompt, sequence), atol=1e-4, rtol=1e-4)


def test_beam_scores_equal_an_uncached_forward(any_model):
    prompts = [tiny.prompt_of(any_model, request) for request in MIXED]
    beams = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0, "output_scores": True}
    output = any_model.generate(**collation.pad_left(prompts), **STEPS, **beams)
    for index, (sequence, score) in enumerate(zip(output.sequences, output.sequences_scores, strict=True)):
        prompt = prompts[index // 2]
        logits = uncached(any_model, prompt, sequence[-len(prompt.ids) - 5 :])
        assert float(score) == pytest.approx(
            float(logits.log_softmax(-1).gather(1, sequence[-5:, None]).sum()), abs=1e-3
        )


@pytest.mark.parametrize("empty_cache", [False, True])
def test_the_prompt_is_fed_once_and_nothing_warns(any_model, empty_cache, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    prompt, lengths = tiny.prompt_of(any_model, REQUEST), forward_lengths(any_model)
    cache = {"cache": tf.DynamicCache(config=any_model.config)} if empty_cache else {}
    with warnings.catch_warnings(action="error"):
        output = any_model.generate(torch.tensor([prompt.ids]), [prompt.spans], **STEPS, **cache)
    assert lengths == [len(prompt.ids), 1, 1, 1, 1]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    torch.testing.assert_close(
        torch.cat(output.logits), uncached(any_model, prompt, output.sequences[0]), atol=1e-4, rtol=1e-4
    )


def test_a_warm_cache_may_end_inside_a_span(any_model):
    prompt = tiny.prompt_of(any_model, REQUEST)
    ids, cut, cache = torch.tensor([prompt.ids]), prompt.spans[1]["start"] + 2, tf.DynamicCache(config=any_model.config)
    with torch.no_grad():
        for part in (ids[:, :3], ids[:, 3:cut]):
            any_model(part, spans=[prompt.spans], use_cache=True, cache=cache)
    lengths = forward_lengths(any_model)
    output = any_model.generate(ids, [prompt.spans], **STEPS, cache=cache)
    assert lengths == [len(prompt.ids) - cut, 1, 1, 1, 1]
    torch.testing.assert_close(
        torch.cat(output.logits), uncached(any_model, prompt, output.sequences[0]), atol=1e-4, rtol=1e-4
    )
    with pytest.raises(MultiTokenError, match="warm cache and drafts"):
        any_model.generate(ids, [prompt.spans], prompt_lookup_num_tokens=2, cache=cache)


def test_a_left_padded_mixed_batch_answers_as_each_row_alone(any_model):
    prompts = [tiny.prompt_of(any_model, request) for request in MIXED]
    output = any_model.generate(**collation.pad_left(prompts), **STEPS)
    for prompt, sequence, logits in zip(prompts, output.sequences, torch.stack(output.logits, 1), strict=True):
        torch.testing.assert_close(
            logits, uncached(any_model, prompt, sequence[-len(prompt.ids) - 5 :]), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("merged", [False, True])
def test_every_logits_processor_works_with_media_and_lora(model, merged):
    model.lm = get_peft_model(model.lm, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    if merged:
        model.lm = model.lm.merge_and_unload()
    prompt = tiny.prompt_of(model.eval(), REQUEST)
    inputs = {**collation.pad_left([prompt]), "max_new_tokens": 8, "min_new_tokens": 8}
    first = int(model.generate(**inputs)[0, len(prompt.ids)])
    penalised = model.generate(**inputs, repetition_penalty=100.0)[0, len(prompt.ids) :].tolist()
    assert len(set(penalised) - set(prompt.ids)) == 8
    for banning in ({"bad_words_ids": [[first]]}, {"suppress_tokens": [first]}, {"sequence_bias": [[[first], -99.0]]}):
        assert model.generate(**inputs, **banning)[0, len(prompt.ids)] != first
    sampling = {"do_sample": True, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 1e-3}
    ngrams = {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.1}
    output = model.generate(**inputs, **sampling, **ngrams, output_logits=True, return_dict_in_generate=True)
    logits, answer = torch.cat(output.logits), output.sequences[0, len(prompt.ids) :].tolist()
    torch.testing.assert_close(logits, uncached(model, prompt, output.sequences[0]), atol=1e-4, rtol=1e-4)
    pairs = list(zip([prompt.ids[-1], *answer], answer, strict=False))
    assert len(set(pairs) - set(zip(prompt.ids, prompt.ids[1:], strict=False))) == 8


def test_splicing_in_random_pieces_equals_splicing_at_once(model):
    chooser = random.Random(0)
    for _ in range(25):
        words = chooser.choices(["<image>", "<speech>", " red", "?"], k=chooser.randint(1, 7))
        clips = [tiny.wav(seconds=chooser.uniform(0.05, 1)) for _ in range(words.count("<speech>"))]
        photos = [tiny.png(chooser.randrange(1 << 24)) for _ in range(words.count("<image>"))]
        prompt = tiny.prompt_of(model, tiny.row("".join(words), images=photos, speech_audios=clips))
        ids = torch.tensor([prompt.ids])
        whole, labels = model.prepare_inputs_labels_for_multimodal(ids, [prompt.spans], 0, ids)
        cuts = [0, *sorted(chooser.sample(range(1, ids.shape[1]), 4)), ids.shape[1]]
        pieces = [
            model.prepare_inputs_labels_for_multimodal(ids[:, a:b], [prompt.spans], a)[0]
            for a, b in zip(cuts, cuts[1:], strict=False)
        ]
        torch.testing.assert_close(torch.cat(pieces, 1), whole)
        changed = (whole != model.get_input_embeddings()(ids)).any(-1)
        assert changed.sum() == sum(span["length"] for span in prompt.spans)
        assert torch.equal(changed, labels == -100)


def test_a_generated_filler_token_is_not_spliced(model):
    prompt, filler = tiny.prompt_of(model, REQUEST), torch.tensor([[model.processor.prompt_builder.filler_id]])
    embeddings, _ = model.prepare_inputs_labels_for_multimodal(filler, [prompt.spans], len(prompt.ids))
    assert torch.equal(embeddings, model.get_input_embeddings()(filler))


def test_the_answer_shrinks_to_the_context_and_the_prompt_is_never_cut(model):
    length = len(tiny.prompt_of(model, tiny.row("What is this?")).ids)
    model.processor.context, letter = length + 3, model.tokenizer.convert_tokens_to_ids("x")
    assert model.chat("What is this?", max_new_tokens=length + 3, logit_bias={letter: 100}) == "xxx"
    model.processor.context = length - 1
    with pytest.raises(InputError, match=f"{length} tokens.*{length - 1}"):
        model.chat("What is this?")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_are_isolated(lm, senses, attention):
    model = tiny.build(lm(), *senses)
    model.lm.set_attn_implementation(attention)
    last = tiny.prompt_of(model, tiny.row("<image> What is this?", "blue", images=[tiny.png("blue")]))
    alone = model(**collation.pad_right([last])).logits
    for other in (tiny.row("<image> What is this?", "red", images=[tiny.png()]), tiny.row("high or low?", "high")):
        packed = collation.pack([tiny.prompt_of(model, other), last], torch.float32)
        torch.testing.assert_close(model(**packed).logits[-len(alone) :], alone, atol=1e-4, rtol=1e-4)


def test_packing_equals_padding_and_feeds_shared_starts_once(any_model):
    chooser, layout = random.Random(1), Packer(any_model, packing=True)
    assert layout.packing
    for _ in range(8):
        rows = [
            tiny.row(
                chooser.choice(["<image>", "red <image>", "<image>?"]),
                chooser.choice(["red", "red low", "blue"]),
                images=[tiny.png(chooser.choice(["red", "blue"]))],
            )
            for _ in range(5)
        ]
        prompts = [tiny.prompt_of(any_model, one) for one in rows]
        expected = torch.cat(
            [
                tiny.logits_of(any_model, one)[:-1][torch.tensor(prompt.labels[1:]) != -100]
                for one, prompt in zip(rows, prompts, strict=True)
            ]
        )
        for batch in (layout.arrange(prompts), collation.pad_right(prompts)):
            torch.testing.assert_close(any_model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    assert collation.pack(prompts[:1] * 4, torch.float32)["input_ids"].shape[1] < len(prompts[0].ids)


def test_a_recurrent_model_is_not_packed(tmp_path, senses):
    tokenizer = tiny.make_tokenizer()
    tf.MambaForCausalLM(
        tf.MambaConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, initializer_range=0.5)
    ).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert not Packer(tiny.build(str(tmp_path), *senses), packing=True).packing
