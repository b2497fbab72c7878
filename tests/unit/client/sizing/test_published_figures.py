"""Estimates against the figures that vLLM's users have published. docs/sizing.md gives the sources."""

import json
from pathlib import Path

import pytest

from gpuslice._sizing import overheads
from gpuslice._sizing.checkpoint import Config
from gpuslice._sizing.memory import Model, Options

ROWS = map(json.loads, (Path(__file__).parent / "data/models.jsonl").read_text().splitlines())
MODELS = {row["id"].split("/")[1]: row["config"] for row in ROWS}
MODELS["gpt-oss-20b"] |= {"quantization_config": {"quant_method": "mxfp4"}}
MODELS["gpt-oss-120b"] = MODELS["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}


@pytest.fixture
def model(tmp_path):
    def make(name, **options):
        (tmp_path / "config.json").write_text(json.dumps(MODELS[name]))
        return Model(tmp_path / "config.json", Options.parse({"tokens": 0} | options))

    return make


@pytest.mark.parametrize(
    ("name", "split", "gib"),
    [
        ("Llama-3.1-8B", (1, 1), 14.99),
        ("Llama-3.1-8B", (4, 1), 3.77),
        ("Llama-3.1-8B", (1, 4), 4.26),
        ("Qwen2.5-7B", (2, 1), 7.12),
        ("Qwen3-30B-A3B", (4, 1), 14.25),
        ("gpt-oss-20b", (1, 1), 13.72),
        ("gpt-oss-120b", (1, 1), 64.38),
    ],
)
def test_loaded_weights(model, name, split, gib):
    assert 0.99 * gib <= model(name).memory(*split).weights_mib / 1024 <= 1.03 * gib


def test_a_given_size_is_not_padded_and_whole_experts_are_padded_less(model):
    assert model("gpt-oss-120b", weights="64GiB").memory().weights_mib == 65_536
    large = model("gpt-oss-120b")
    assert large.memory(4, expert_parallel=True).weights_mib < large.memory(4).weights_mib


@pytest.mark.parametrize(("tokens", "mib"), [(2048, 2048), (8192, 2048), (32_768, 5120)])
def test_a_larger_pass_needs_a_larger_workspace(model, tokens, mib):
    assert model("Llama-3.1-8B", batch_tokens=tokens).memory().workspace_mib == mib


def test_ranks_have_room_for_their_buffers(model):
    assert model("Llama-3.1-8B").memory(2).workspace_mib / 1024 > 2.07 + 1.5


@pytest.mark.parametrize(
    ("keys", "mib"),
    [
        ({"max_position_embeddings": 10 * 2**20}, 2560),
        ({"max_position_embeddings": 2**17, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 256),
        ({"max_position_embeddings": 2**17, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 32),
        ({"max_position_embeddings": 2**18, "rope_parameters": {"partial_rotary_factor": 0.25}}, 16),
    ],
)
def test_rotary_tables(keys, mib):
    text = Config({"head_dim": 128} | keys)
    assert overheads.rotary_mib(text) == mib
    assert overheads.workspace_mib(text, 1, 8192) == 2048 + max(0, mib - 128)
