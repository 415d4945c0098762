"""Whisper's transcription and MiniLM's embeddings, through the calls that users make."""

import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import measure
import torch
import transformers
from measure import EAGER, OURS, STOCK_COMPILED, Case, NothingToRecord, Result, Settings, figure

from gaudi_compile.integrations.media.inputs import sound

ROOT = Path(__file__).resolve().parent.parent
SPEECH = ROOT / "tests" / "models" / "data" / "speech.ogg"
SENTENCES, LONGEST = 512, 100


def _seconds(
    contenders: Mapping[str, Callable[[], object]], settings: Settings
) -> tuple[dict[str, float], dict[str, object]]:
    """The median time of each, and its last result."""

    def timed(work: Callable[[], object]) -> tuple[float, object]:
        start = time.perf_counter()
        result = work()
        return time.perf_counter() - start, result

    turns = {name: functools.partial(timed, work) for name, work in contenders.items()}
    runs = measure.take_turns(turns, settings)
    medians = {name: statistics.median(each for each, _ in runs[name]) for name in runs}
    return medians, {name: runs[name][-1][1] for name in runs}


def whisper(settings: Settings) -> Result:
    if settings.tiny:
        raise NothingToRecord
    task, name = "automatic-speech-recognition", "openai/whisper-tiny"
    stock = transformers.pipeline(task, name, dtype=torch.float32, device=settings.device)
    ours, speech = copy.copy(stock), sound(SPEECH, 16000)
    ours.model = measure.ours(stock.model)
    figures, agrees = [], True
    for way, given in (("the pipeline's 5 beams", {}), ("greedy", {"num_beams": 1})):
        contenders = {
            name: functools.partial(pipeline, speech, generate_kwargs=dict(given))
            for name, pipeline in ((EAGER, stock), (OURS, ours))
        }
        seconds, texts = _seconds(contenders, settings)
        agrees &= texts[OURS] == texts[EAGER]
        ratio = seconds[EAGER] / seconds[OURS]
        figures += [figure(f"{way}: speed over stock eager's", ratio, at_least=1.5)]
        figures += [figure(f"{way}: our seconds", seconds[OURS])]
    return {"title": "whisper-tiny fp32, 16 s of speech", "figures": figures, "agrees": agrees}


def _sentences() -> list[str]:
    """Their lengths are log-normal, with a median of 20 words."""
    rng = random.Random(0)
    words = "the a river city quick model runs over under seven old blue house of and is".split()  # noqa: SIM905
    lengths = (min(round(rng.lognormvariate(3, 0.7)) + 1, LONGEST) for _ in range(SENTENCES))
    return [" ".join(rng.choices(words, k=length)) for length in lengths]


def minilm(settings: Settings) -> Result:
    if settings.tiny:
        raise NothingToRecord
    from sentence_transformers import SentenceTransformer

    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", _sentences()
    stock, peer = (SentenceTransformer(name, device=settings.device) for _ in range(2))
    peer.compile(backend="hpu_backend" if settings.device == "hpu" else "inductor", dynamic=True)
    models = {STOCK_COMPILED: peer, EAGER: stock, OURS: measure.ours(stock)}
    contenders = {name: functools.partial(x.encode, sentences) for name, x in models.items()}
    seconds, made = _seconds(contenders, settings)
    ratio = min(seconds[EAGER], seconds[STOCK_COMPILED]) / seconds[OURS]
    rates = [figure(f"sentences/s, {name}", SENTENCES / seconds[name]) for name in models]
    return {
        "title": f"all-MiniLM-L6-v2 fp32, {SENTENCES} sentences of mixed lengths",
        "figures": [figure("speed over the faster peer's", ratio, at_least=1), *rates],
        "agrees": torch.allclose(*(torch.as_tensor(made[x]) for x in (OURS, EAGER)), atol=1e-5),
    }


CASES: dict[str, Case] = {"whisper": whisper, "minilm": minilm}
