"""Native models: LoRA on a real SmolVLM, and the engine on a hybrid with random weights."""

import random
import shutil
import time
from pathlib import Path

import torch
import transformers as tf
from common import LM, evaluate, parser, read_rows, report

import multi_token

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STREAMS, TOKENS = 8, 64


def receipts(data: Path, work: Path, rows: int, tiles: int) -> None:
    """The defaults on so many training questions, scored on half as many test questions."""
    training, test = (read_rows(data / "receipts" / f"{split}.jsonl") for split in ("train", "test"))
    training, test = training[:rows], test[: rows // 2]
    options = {"tokens": 48, "no_shuffled": True}
    before = evaluate(SMOLVLM, test, max_tiles=tiles, **options)
    shutil.rmtree(work / "receipts", ignore_errors=True)
    started = time.monotonic()
    result = multi_token.train(SMOLVLM, training, max_tiles=tiles, output_dir=work / "receipts")
    seconds, after = round(time.monotonic() - started), evaluate(work / "receipts", test, **options)
    scores = {name: [before[name], after[name]] for name in ("exact_match", "cer")}
    report("receipts", rows=rows, tiles=tiles, steps=result.steps, seconds=seconds, **scores, drift=after["text_drift"])


def hybrid(work: Path) -> None:
    """The layers of Qwen3.5-0.8B, with SmolLM2's vocabulary."""
    folder, tokenizer = work / "hybrid", tf.AutoTokenizer.from_pretrained(LM)
    if not folder.exists():
        sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": len(tokenizer)}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        tf.AutoModelForCausalLM.from_config(tf.Qwen3_5TextConfig(**sizes, **heads)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    model, chooser = multi_token.create(folder, [{"builder": "vector", "size": 2}]), random.Random(0)
    rows = [{"vector": [chooser.random(), 1], "question": f"Tell story {number}."} for number in range(STREAMS)]
    model.predict(rows[:1], max_new_tokens=2)  # Starts the engine.
    started = time.monotonic()
    with torch.no_grad():
        for row in rows:
            model.generate(**model.prepare([row]), min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    between = time.monotonic()
    # Sampled, since a random model's greedy answers repeat themselves.
    never_stop = dict.fromkeys(model.processor.prompt_builder.stop_ids, -100)
    model.predict(rows, max_new_tokens=TOKENS, logit_bias=never_stop, temperature=1)
    alone, together = (STREAMS * TOKENS / seconds for seconds in (between - started, time.monotonic() - between))
    report("hybrid", generate=round(alone, 1), engine=round(together, 1), ratio=round(together / alone, 2))


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("name", choices=["receipts", "hybrid"])
    flags.add_argument("--rows", type=int, default=830)
    flags.add_argument("--tiles", type=int, default=16)
    arguments = flags.parse_args()
    if arguments.name == "receipts":
        receipts(arguments.data, arguments.work, arguments.rows, arguments.tiles)
    else:
        hybrid(arguments.work)
