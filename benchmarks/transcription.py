"""Word error rates on read sentences, beside those of the checkpoint's own Whisper: in clips, and in one recording."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import servers
import soundfile
from common import answer_of, evaluate, parser, read_rows, report, score
from openai import OpenAI
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import multi_token
from multi_token.inputs.feature_cache import FeatureCache
from multi_token.inputs.messages import parse_conversation
from multi_token.media.audio import decode_audio
from multi_token.media.source import Access

RATE = 16_000
STORY = {"messages": [{"role": "user", "content": "A story"}], "max_tokens": 64, "logit_bias": {"2": -100}}


def clips(checkpoint: str, test: Path, _work: Path) -> None:
    report(checkpoint, **evaluate(checkpoint, test, tokens=80, no_shuffled=True))
    processor, rows = multi_token.load(checkpoint).processor, read_rows(test)
    store = FeatureCache()
    prompts = [processor.prepare(parse_conversation(row, processor.modalities), Access(), store) for row in rows]
    report(
        "whisper",
        **score([answer_of(row) for row in rows], [prompt.spans[0]["media"]["note"] for prompt in prompts]),
    )


def recording_of(test: Path, seconds: int) -> tuple[np.ndarray, str]:
    """The test sentences one after another, with a third of a second between them."""
    pieces, texts = [], []
    for row in read_rows(test):
        pieces += [decode_audio(Path(row["speech_audios"][0]).read_bytes(), RATE), np.zeros(RATE // 3, np.float32)]
        texts.append(answer_of(row))
        if sum(map(len, pieces)) >= seconds * RATE:
            break
    return np.concatenate(pieces), " ".join(texts)


def by_stock_whisper(name: str, samples: np.ndarray) -> str:
    processor, whisper = AutoProcessor.from_pretrained(name), AutoModelForSpeechSeq2Seq.from_pretrained(name)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
    ids = whisper.generate(**inputs, language="en", return_timestamps=True)
    return processor.batch_decode(ids, skip_special_tokens=True)[0]


def long(checkpoint: str, test: Path, work: Path) -> None:
    """Ten minutes through OpenAI's client, while another client asks for one story after another."""
    samples, reference = recording_of(test, 600)
    soundfile.write(file := work / "ten_minutes.flac", samples, RATE)
    done = threading.Event()

    def stories(server: servers.Running) -> list[float]:
        times = []
        while not done.is_set():  # With logprobs every token is an event.
            times += server.stream("/v1/chat/completions", {**STORY, "logprobs": True})[1]
        return times

    with servers.ours(checkpoint, "--drafts", False) as server, ThreadPoolExecutor() as beside:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=1800, max_retries=0)
        started, stream = time.perf_counter(), beside.submit(stories, server)
        try:
            reply = client.audio.transcriptions.create(file=file, model=checkpoint, response_format="verbose_json")
        finally:
            done.set()
        seconds, times = time.perf_counter() - started, stream.result()
    report(
        "served",
        wer=score([reference], [reply.text])["wer"],
        duration=reply.duration,
        segments=len(reply.segments),
        last_end=reply.segments[-1].end,
        in_order=all(first.start <= first.end <= second.start for first, second in pairwise(reply.segments)),
        seconds=round(seconds),
        stream_events=len(times),
        stream_longest_wait=round(float(np.diff(times).max()), 2),
    )
    encoder = multi_token.load(checkpoint).modalities["speech"].settings.encoder
    report("whisper", wer=score([reference], [by_stock_whisper(encoder, samples)])["wer"])


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("name", choices=["clips", "long"])
    flags.add_argument("--checkpoint", default="smol-omni", help="One with Whisper's transcript on.")
    arguments = flags.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    measure = {"clips": clips, "long": long}[arguments.name]
    measure(arguments.checkpoint, arguments.data / "sentences/test.jsonl", arguments.work)
