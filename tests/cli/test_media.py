"""The commands on models that take images or audio."""

import json

import numpy as np
import pytest
import towers
import transformers

from helpers import needs_transformers, opt_in, sample

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")
pytestmark = needs_transformers("5.27", "generate does not run the tower by itself")


@pytest.fixture
def llava(tmp_path):
    towers.tiny("llava").save_pretrained(tmp_path / "llava")
    towers.llava_processor().save_pretrained(tmp_path / "llava")
    Image.linear_gradient("L").resize((40, 30)).save(tmp_path / "photo.png")
    return "llava"


@pytest.fixture
def whisper(tmp_path):
    towers.whisper(100).save_pretrained(tmp_path / "whisper")
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    features.save_pretrained(tmp_path / "whisper")
    soundfile.write(tmp_path / "tone.flac", np.sin(np.arange(16000).reshape(-1, 2) / 9), 22050)
    return "whisper"


def attentions(report):
    return [n for graph in report["graphs"] if (n := graph["rewrites"].get("attention"))]


def test_explain_takes_a_model_with_a_tower_unasked(cli, llava):
    data = json.loads(cli("explain", llava, "--json", "--strict", "--target", "cpu").stdout)
    assert attentions(data["report"]) == [2, 2, 2]


@pytest.mark.parametrize("kind", sample(towers.TYPES))
def test_explain_needs_only_a_config_and_a_size(cli, kind, tmp_path):
    towers.tiny(kind).config.save_pretrained(tmp_path / "model")
    flags = ("--no-weights", "--image", "16x24", "--json", "--strict", "--target", "cpu")
    result = cli("explain", "model", *flags)
    assert attentions(json.loads(result.stdout)["report"])[0] == 2
    assert "read from the config" in " ".join(result.stderr.split())


@opt_in
@pytest.mark.emulator
def test_explain_gives_a_bound_for_a_card(cli, llava):
    result = cli("explain", llava, "--no-weights", "--image", "photo.png", "--target", "gaudi2")
    assert "sdpa_recomp_fwd" in result.stdout
    assert "tokens/s" in result.stdout


@opt_in
@pytest.mark.parametrize("flags", [(), ("--no-weights", "--audio", "0.5")])
def test_explain_takes_a_speech_model(cli, whisper, flags):
    data = json.loads(cli("explain", whisper, *flags, "--json", "--target", "cpu").stdout)
    assert attentions(data["report"]) == [1, 2, 2]


@opt_in
def test_dump_has_the_towers_graph(cli, llava, tmp_path):
    cli("dump", llava, "--image", "photo.png", "--out", "out", "--target", "cpu")
    assert attentions(json.loads((tmp_path / "out/report.json").read_text())) == [2, 2, 2]


@opt_in
@pytest.mark.parametrize(
    "given",
    [("llava", "--image", "photo.png", "--image", "9x9"), ("whisper", "--audio", "tone.flac")],
)
def test_verify_and_generate_take_files(cli, llava, whisper, given):
    assert "OK" in cli("verify", *given, "--target", "cpu", "--max_new_tokens", 2).stdout
    once = ("--warmup", 0, "--n_iterations", 1, "--max_new_tokens", 3, "--batch_size", 2, "--json")
    data = json.loads(cli("generate", "--model_name_or_path", *given, *once).stdout)
    assert len(data["output"]) == 2
    assert data["throughput"] * data["avg_e2e_latency"] == pytest.approx(2 * 3)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("llava", "--image", "absent.png"), "there is no file absent.png"),
        (("llava", "--image", "tone.flac"), "cannot read the image tone.flac"),
        (("llava", "--image", "99999x99999"), "pixels in all"),
        (("llava", "--audio", "3"), "takes no audio"),
        (("whisper", "--audio", "photo.png"), "cannot read the audio photo.png"),
        (("whisper", "--audio", "0"), "seconds"),
        (("blocks.py:clean", "--image", "8x8"), "a function has its own inputs"),
    ],
)
def test_bad_media_is_named(cli, llava, whisper, given, cause):
    assert cause in " ".join(cli("explain", *given, "--target", "cpu", status=2).output.split())
