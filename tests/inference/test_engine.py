import random

import native
import pytest
import tiny
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from multi_token.errors import InputError
from multi_token.inference import block_manager, model_runner, paged_attention, startup
from multi_token.inference.backends.plain import complete
from multi_token.inference.block_manager import BLOCK_SIZE, BlockManager
from multi_token.inference.completion import Completion, TextStream
from multi_token.inference.frontend import EngineFrontend, MediaCache, frontend_of
from multi_token.inference.sampler import Sampler
from multi_token.inference.scheduler import Drafter
from multi_token.inputs.messages import parse_conversation
from multi_token.loading import kernels
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings


def create_engine(model, **settings):
    return startup.create_engine(model, EngineSettings(**settings))


def completion(model, request, **options):
    sampler = Sampler(SamplingOptions.parse({"max_new_tokens": 12, **options}))
    return Completion(
        tiny.prompt_of(model, request), sampler, model.processor.prompt_builder, context=512, top_logprobs=0
    )


def random_request(chooser):
    words = chooser.choices(["<image>", "<speech>", " red", " What is this?"], k=chooser.choice([1, 3, 30]))
    photos = [tiny.png(chooser.choice(["red", "blue"])) for _ in range(words.count("<image>"))]
    return tiny.row(
        "".join(words), images=photos, speech_audios=[tiny.wav(chooser.choice([200, 900]))] * words.count("<speech>")
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen", "gemma", "mixtral"])
@pytest.mark.slow
def test_staggered_sequences_answer_as_generate_does_alone(lm, senses, family):
    chooser, plain, model = random.Random(0), tiny.build(lm(family), *senses), tiny.build(lm(family), *senses)
    engine = create_engine(model, max_batch_size=5, prefill_chunk=7)
    assert engine.name == "batching"
    pairs = []
    with torch.inference_mode():
        for index in range(24):
            request = random_request(chooser)
            options = {"max_new_tokens": chooser.randint(1, 20), "temperature": index % 3 // 2, "seed": index}
            pairs.append((completion(model, request, **options), completion(plain, request, **options)))
            engine.submit(pairs[-1][0])
            for _ in range(chooser.randint(0, 4)):
                engine.step()
        while engine.has_work():
            engine.step()
    for batched, alone in pairs:
        complete(plain, alone)
        assert (batched.tokens, batched.finish_reason) == (alone.tokens, alone.finish_reason)
    assert any(batched.cached_tokens > 5 for batched, _ in pairs)


def test_a_long_prompt_does_not_freeze_the_others_and_a_newcomer_joins_at_once(model):
    engine = create_engine(model, prefill_chunk=16, drafts=False)
    early, long, short = (completion(model, tiny.row(text)) for text in ("red", "x" * 400, "?"))
    with torch.inference_mode():
        for newcomer, steps in ((early, 1), (long, 2), (short, 2)):
            engine.submit(newcomer)
            for _ in range(steps):
                engine.step()
    assert (len(early.tokens), len(long.tokens), len(short.tokens)) == (5, 0, 2)


def test_a_follow_up_repeats_neither_the_encoder_nor_the_prefill(model):
    encoded, frontend = tiny.count_encoded(model), frontend_of(model)
    first, again, other = (
        tiny.row(text, images=[tiny.png(colour)])
        for text, colour in (("<image> red?", "red"), ("<image> low?", "red"), ("<image> red?", "blue"))
    )
    cached = []
    for request in (first, again, other):
        done = frontend.ask(parse_conversation(request, model.modalities), SamplingOptions(max_new_tokens=2))
        frontend.engine.run([done])
        cached.append(done.cached_tokens - done.prompt.spans[0]["start"])
    assert (encoded, cached[1:]) == (["image", "image"], [4, 0])


def test_equal_bytes_of_another_shape_rate_or_file_all_miss(model, tmp_path):
    encoded = tiny.count_encoded(model)
    pixels = torch.arange(288, dtype=torch.int32).byte().numpy()
    for photo in (pixels.reshape(12, 8, 3), pixels.reshape(8, 12, 3)):
        model.chat("<image>", images=[photo], max_new_tokens=1)
    for rate in (8_000, 16_000, 16_000):
        model.chat("<speech>", speech_audios=[(tiny.tone(), rate)], max_new_tokens=1)
    for colour in ("red", "blue"):
        (tmp_path / "photo.bmp").write_bytes(tiny.png(colour, format="BMP"))
        model.chat("<image>", images=[tmp_path / "photo.bmp"], max_new_tokens=1)
    assert len(encoded) == 6


def test_the_media_cache_is_bounded():
    media = MediaCache(16_000)
    for index in range(10):
        media.put(str(index), torch.zeros(1_000), None)
    assert [index for index in range(10) if media.get(str(index))] == [7, 8, 9]


def test_blocks_are_counted_shared_and_bounded_whatever_sequences_do():
    """The store is a list here, in which each place holds the whole prefix that it was computed from."""
    chooser, manager, store, running, hits = random.Random(0), BlockManager(24, 6), {}, [], 0

    def places(block_table, length):
        return [(block_table[at // BLOCK_SIZE].index, at % BLOCK_SIZE) for at in range(length)]

    def compute(block_table, keys, first):
        store.update({place: keys[: at + 1] for at, place in enumerate(places(block_table, len(keys))) if at >= first})
        manager.publish(block_table, keys, len(keys))

    for _ in range(1_500):
        action = chooser.choice(["start", "grow", "grow", "end"]) if running else "start"
        if action == "start":
            keys = [key for _ in range(chooser.randint(1, 7)) for key in [chooser.randint(0, 1)] * 9]
            if claim := manager.claim(keys):
                if claim.copy:
                    store.update({(claim.copy[1], at): store.get((claim.copy[0], at)) for at in range(BLOCK_SIZE)})
                hits += claim.cached > BLOCK_SIZE
                compute(claim.block_table, keys, claim.cached)
                running.append((claim.block_table, keys))
        elif action == "grow":
            block_table, keys = chooser.choice(running)
            if manager.extend(block_table, len(keys) + 9):
                keys += [chooser.randint(0, 1)] * 9
                compute(block_table, keys, len(keys) - 9)
        else:
            manager.release(running.pop(chooser.randrange(len(running)))[0])
        for block_table, keys in running:
            assert [store[place] for place in places(block_table, len(keys))] == [
                keys[: at + 1] for at in range(len(keys))
            ]
        assert manager.in_use == len({block.index for block_table, _ in running for block in block_table})
        assert manager.extent <= 24
    assert hits > 50


def finish(engine, completions):
    """The number of steps, and the most blocks that were in use."""
    steps = most = 0
    for one in completions:
        engine.submit(one)
    with torch.inference_mode():
        while engine.has_work():
            engine.step()
            steps, most = steps + 1, max(most, engine.scheduler.blocks.in_use)
    return steps, most


NEVER_STOP = {"logit_bias": {2: -100, 4: -100}}


def test_when_blocks_run_out_requests_wait_or_are_computed_again_and_none_fails(model):
    requests = [random_request(random.Random(seed)) for seed in range(12)]
    options = {"max_new_tokens": 60, "temperature": 1, "seed": 1, **NEVER_STOP}
    roomy, cramped = ([completion(model, request, **options) for request in requests] for _ in range(2))
    engine = create_engine(model, kv_cache_mb=0.08)
    restarts, claim = [], engine.scheduler.blocks.claim
    engine.scheduler.blocks.claim = lambda keys: (made := claim(keys)) and (restarts.append(made), made)[1]
    assert finish(create_engine(model), roomy)[1] > engine.capacity
    finish(engine, cramped)
    assert [(one.tokens, one.finish_reason) for one in cramped] == [(one.tokens, "length") for one in roomy]
    assert len(restarts) > len(requests)
    assert sum(rows.nbytes for rows in engine.kv_cache.layers.values()) <= 80_000


def test_a_prompt_past_the_whole_budget_is_refused_like_one_past_the_context(model):
    frontend = EngineFrontend(model, EngineSettings(kv_cache_mb=0.02))
    with pytest.raises(InputError, match="the context holds 64"):
        frontend.ask(parse_conversation(tiny.row("x" * 100), model.modalities), SamplingOptions())


def test_a_store_that_cannot_grow_fails_only_what_it_cannot_hold(model, monkeypatch):
    engine = create_engine(model)
    engine.run([expected := completion(model, tiny.row("x" * 20))])
    with monkeypatch.context() as patch:
        patch.setattr(
            engine.kv_cache, "resize", lambda blocks, real=engine.kv_cache.resize: real(0) if not blocks else 1 / 0
        )
        finish(engine, answers := [completion(model, tiny.row(text)) for text in ("x" * 20, "y" * 200, "x" * 20)])
    assert [one.tokens for one in answers] == [expected.tokens, [], expected.tokens]
    engine.run([later := completion(model, tiny.row("y" * 200))])
    assert later.tokens


def test_one_long_prompt_beside_short_ones_takes_the_blocks_that_their_tokens_need(model):
    texts = ["x" * 400, *(f"{number} " * 8 for number in range(15))]
    completions, engine = [completion(model, tiny.row(text), **NEVER_STOP) for text in texts], create_engine(model)
    finish(engine, completions)
    assert engine.kv_cache.blocks * BLOCK_SIZE < 1.25 * sum(len(one.prompt.ids) + 12 for one in completions)


@pytest.mark.parametrize("prefix_cache_mb", [0, 1])
def test_requests_that_arrive_together_share_their_common_start_unless_that_is_turned_off(model, prefix_cache_mb):
    completions = [completion(model, tiny.row("x" * 200 + ending)) for ending in "abcd"]
    _, most = finish(create_engine(model, prefix_cache_mb=prefix_cache_mb), completions)
    assert [one.cached_tokens > 200 for one in completions] == [False, *[bool(prefix_cache_mb)] * 3]
    assert most < 24 if prefix_cache_mb else most > 50


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}])
def test_drafts_save_steps_and_change_no_token(model, options):
    options = {**options, "max_new_tokens": 60, "logit_bias": {token: 9 - token % 3 * 3 for token in (60, 61, 62)}}
    schema = {"type": "object", "properties": {"a rather long name": {"enum": ["one thing", "another"]}}}
    held = {
        "type": "json_schema",
        "json_schema": {"schema": {**schema, "required": ["a rather long name"], "additionalProperties": False}},
    }
    for more in ({}, {"response_format": held}):
        drafted, plain = (completion(model, tiny.row("red"), **options, **more) for _ in range(2))
        steps = [finish(create_engine(model, drafts=on), [one])[0] for on, one in ((True, drafted), (False, plain))]
        assert drafted.tokens == plain.tokens
        assert steps[0] < 0.7 * steps[1]


def test_drafts_stop_where_they_are_wrong_and_start_again_where_they_are_right():
    chooser = random.Random(0)
    drafter, drafted = Drafter(prompt := [chooser.randrange(12) for _ in range(300)]), 0
    for _ in range(200):
        drafter.add(chooser.randrange(12))
        drafted += len(drafter.guess(0.2))
    assert drafted < 40
    for token in prompt[100:160]:
        drafter.add(token)
    assert drafter.guess(0.2)[:5] == prompt[160:165]


def traced(step):
    """Stands in for CUDA's recorder: only tensor operations are kept, and reading a tensor on the host fails."""

    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert not any(
                name in str(operation)
                for name in ("_local_scalar_dense", "item", "nonzero", "lift_fresh", "is_nonzero")
            )
            calls.append((operation, args, kwargs or {}, result := operation(*args, **(kwargs or {}))))
            return result

    calls = []
    with NoReading():
        logits = step()

    def replay():
        for operation, args, kwargs, result in calls:
            for old, new in zip(*map(tree_leaves, (result, operation(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return logits

    return replay


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_decoding_step_can_be_recorded_and_replayed(lm, senses, monkeypatch, family):
    model, recorded = tiny.build(lm(family), *senses), []
    requests = [random_request(random.Random(seed)) for seed in range(5)]
    plain, replayed = ([completion(model, one, max_new_tokens=30, **NEVER_STOP) for one in requests] for _ in range(2))
    finish(create_engine(model), plain)
    monkeypatch.setattr(kernels, "accelerate", lambda _: None)  # Only torch's operations can be recorded.
    monkeypatch.setattr(model_runner, "_kernel_for", lambda _: None)
    monkeypatch.setattr(model_runner, "recorder_for", lambda _: lambda step: recorded.append(step) or traced(step))
    engine = create_engine(model)
    steps, _ = finish(engine, replayed)
    assert [one.tokens for one in replayed] == [one.tokens for one in plain]
    assert not engine.runner.graphs.failed
    assert 3 < len(recorded) < steps / 2


@pytest.mark.parametrize("fault", ["cannot record", "stale replay"])
def test_graphs_that_go_wrong_are_left_out(model, monkeypatch, caplog, fault):
    def record(step):
        logits = step() if fault == "stale replay" else 1 / 0
        return lambda: logits

    monkeypatch.setattr(model_runner, "recorder_for", lambda _: record)
    engine = create_engine(model)
    assert (engine.name, engine.runner.graphs) == ("batching", None)
    assert "without CUDA graphs" in caplog.text


def test_a_sequence_that_goes_wrong_fails_alone_and_leaves_nothing_behind(model):
    engine = create_engine(model)
    engine.run([expected := completion(model, tiny.row("red"))])
    for embeddings in (torch.full((4, 32), torch.nan), torch.zeros(4, 5)):
        bad, good = (
            completion(model, tiny.row("What is this? <image>", images=[tiny.png()])),
            completion(model, tiny.row("red")),
        )
        bad.prompt.spans[0]["embeddings"] = embeddings
        engine.submit(bad)
        engine.run([good])
        engine.run(later := [completion(model, tiny.row(text)) for text in ("red", "x" * 40)])
        assert (bad.finish_reason, good.tokens, later[0].tokens) == ("error", expected.tokens, expected.tokens)


@pytest.mark.parametrize("cause", ["softcap", "longest sequence", "differ from the plain", "batching engine cannot"])
def test_what_the_fast_path_gets_wrong_falls_back_to_generate(lm, senses, tmp_path, monkeypatch, caplog, cause):
    base = lm("gemma2" if cause == "softcap" else "llama")
    if cause == "longest sequence":
        base = tiny.make_lm(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    elif cause == "differ from the plain":
        monkeypatch.setattr(paged_attention, "on_cpu", lambda *arguments: arguments[-1].fill(0))
    elif cause == "batching engine cannot":
        base, tokenizer = str(tmp_path), tiny.make_tokenizer()
        tf.MambaForCausalLM(
            tf.MambaConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)
        ).save_pretrained(base)
        tokenizer.save_pretrained(base)
    model, request = tiny.build(base, *senses), tiny.row("<image>?", images=[tiny.png()])
    complete(model, expected := completion(model, request))
    engine = create_engine(model)
    engine.run([answer := completion(model, request)])
    assert (engine.name, answer.tokens) == ("plain", expected.tokens)
    assert cause in caplog.text


def test_a_stream_joins_to_the_whole_text_with_no_broken_character_or_part_of_a_stop(model):
    prompt_builder, chooser = model.processor.prompt_builder, random.Random(0)
    for _ in range(300):
        text = "".join(
            chooser.choices(["你", "好", "🫠", " ", "\n", "red", "E", "N", "D", "é"], k=chooser.randint(0, 14))
        )
        stops = chooser.sample(["END", "🫠你", "\n\n", "red "], chooser.randint(0, 1))
        stream, pieces = TextStream(prompt_builder, stops), []
        for token in prompt_builder.tokenizer.encode(text):
            if not stream.stopped:
                pieces.append(stream.add(token))
        pieces.append(stream.finish())
        assert "".join(pieces) == stream.text == (text.lstrip().split(stops[0])[0] if stops else text).strip()


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_hybrids_are_batched_also_when_blocks_run_out_and_when_a_step_fails(tmp_path, monkeypatch, family):
    tokenizer = tiny.make_tokenizer()
    kinds = {"layer_types": ["conv" if family == "lfm2" else "linear_attention", "full_attention"]}
    sizes = native.text(tokenizer, **({**native.HYBRID, **kinds} if family != "lfm2" else kinds))
    tiny.tf.AutoModelForCausalLM.from_config(tiny.tf.AutoConfig.for_model(family, **sizes)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = tiny.build(tmp_path, {"builder": "vector", "size": 2})
    rows = [tiny.row("red " * count + "<vector>", vectors=[[count, 1]]) for count in (1, 9, 4, 1, 20)]
    alone, together = ([completion(model, row, max_new_tokens=20, **NEVER_STOP) for row in rows] for _ in range(2))
    for answer in alone:
        complete(model, answer)
    engine = create_engine(model, prefill_chunk=5, kv_cache_mb=0.02)
    assert (engine.name, engine.capacity < 12) == ("batching", True)
    forward, steps = engine.runner.forward, iter(range(10_000))

    def failing_once(inputs):
        logits = forward(inputs)
        if next(steps) == 4:
            raise RuntimeError("after the states have moved on")
        return logits

    monkeypatch.setattr(engine.runner, "forward", failing_once)
    finish(engine, together)
    assert [answer.tokens for answer in together] == [answer.tokens for answer in alone]


@pytest.mark.parametrize("works", [True, False])
def test_cudas_paged_kernel_gets_what_its_documentation_asks_for(lm, senses, monkeypatch, caplog, works):
    calls, model = [], tiny.build(lm("gemma"), *senses)

    def varlen_attn(query, key, value, starts, _, max_q, max_k, *, seqused_k, block_table, window_size, **options):
        assert works and (key.shape[1], block_table.dtype, seqused_k.dtype) == (256, torch.int32, torch.int32)
        assert starts.tolist() == list(range(len(query) + 1)) and max_k >= seqused_k.max()
        calls.append(int(seqused_k.max()))
        outputs = []
        for own, table, length in zip(query, block_table, seqused_k, strict=True):
            seen = slice(0 if window_size[0] < 0 else max(0, length - 1 - window_size[0]), length)
            keys, values = (pool[table].flatten(0, 1)[seen].transpose(0, 1) for pool in (key, value))
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(own[:, None], keys, values, **options)[:, 0]
            )
        return torch.stack(outputs)

    requests = [tiny.row("x" * count) for count in (5, 235, 300, 300)]
    plain, paged = ([completion(model, one, max_new_tokens=30, **NEVER_STOP) for one in requests] for _ in range(2))
    finish(create_engine(model), plain)
    monkeypatch.setattr(paged_attention, "has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(paged_attention.varlen, "varlen_attn", varlen_attn)
    finish(create_engine(model), paged)
    assert [one.tokens for one in paged] == [one.tokens for one in plain]
    assert (max(calls, default=0) > 256, "without FlashAttention" in caplog.text) == (works, not works)


def test_finding_a_shared_block_compares_a_prompt_with_few_of_the_others(monkeypatch):
    manager, compared, real = BlockManager(5_000, 5_000), [], block_manager.common_length
    monkeypatch.setattr(block_manager, "common_length", lambda *pair: compared.append(1) or real(*pair))
    for number in range(1_000):
        claim = manager.claim(keys := [1, 2, f"photo {number}", 3])
        assert claim.cached == (2 if number else 0)
        manager.publish(claim.block_table, keys, len(keys))
        manager.release(claim.block_table)
    assert len(compared) <= 4_000
