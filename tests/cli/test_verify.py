import json

from gaudi_compile.ir import is_op, origin
from gaudi_compile.ops import gaudi
from gaudi_compile.passes import pipeline


def test_a_function_matches(cli):
    assert cli("verify", "blocks.py:clean").stdout.startswith("OK")


def test_a_model_matches(cli, llama):
    result = cli("verify", llama, "--prompt", "w5 w6 w7", "--max_new_tokens", 3, "--json")
    data = json.loads(result.stdout)
    assert data["mismatch"] is None
    assert len(data["report"]["graphs"]) == 2


def test_a_planted_wrong_rewrite_is_traced_to_its_pass_and_module(cli, monkeypatch):
    fuse = pipeline.fuse

    def fuse_wrongly(graph, *rest):
        fuse(graph, *rest)
        for node in graph.nodes:
            if is_op(node, gaudi.attention) and origin(node).module == "layers.1":
                node.update_arg(4, 0.01)  # the scale

    monkeypatch.setattr(pipeline, "fuse", fuse_wrongly)
    text = cli("verify", "blocks.py:clean", status=1).stdout
    assert "first at  the fuse pass" in text
    assert "module    layers.1" in text
