"""Generate with one model sharded over several cards, or over several CPU processes.

torchrun --nproc-per-node 8 examples/torchrun_generate.py MODEL
"""

import argparse
import importlib.util

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer
from transformers.distributed import DistributedConfig

import gaudi_compile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a local folder")
    parser.add_argument("--prompt", default="A compiler is a program that")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()

    has_cards = importlib.util.find_spec("habana_frameworks") is not None
    if has_cards:
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
    dist.init_process_group("hccl" if has_cards else "gloo")
    ranks = dist.get_world_size()

    has_experts = bool(AutoConfig.from_pretrained(args.model).base_model_ep_plan)
    plan = DistributedConfig(tp_size=ranks, ep_size=ranks if has_experts else 1)
    model = gaudi_compile.from_pretrained(args.model, distributed_config=plan)
    model = torch.compile(model, backend="gaudi")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    torch.manual_seed(0)  # every rank must sample the same tokens
    with gaudi_compile.record() as report:
        ids = model.generate(**inputs.to(model.device), max_new_tokens=args.max_new_tokens)
    if dist.get_rank() == 0:
        print(f"{tokenizer.decode(ids[0])}\n\nOn each of {ranks} ranks:\n{report}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
