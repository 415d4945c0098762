"""Runs the benchmarks, and writes their results as JSON, a Markdown table and an SVG chart.

Each case has a process to itself, in which its contenders take turns. Results are merged into the
output file after each case, so cases can be run a few at a time. The CPU's results also refill the
tables in docs/.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import costs
import cpu_kernels
import endurance
import fp8
import host_time
import hybrid
import machine
import media
import packing
import render
import scaling
import serving
import starts
import throughput
import training
from measure import Case, Result, Settings, in_new_process

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
CASES: dict[str, Case] = {
    name: case
    for module in (
        throughput,
        hybrid,
        media,
        training,
        scaling,
        host_time,
        starts,
        costs,
        fp8,
        packing,
        serving,
        cpu_kernels,
        endurance,
    )
    for name, case in module.CASES.items()
}


def run_case(name: str, settings: Settings) -> Result:
    return {**CASES[name](settings), "rounds": settings.rounds, "machine": machine.facts(settings)}


def save(out: Path, new: dict[str, Result]) -> None:
    results: dict[str, Any] = {**(json.loads(out.read_text()) if out.exists() else {}), **new}
    results = {name: results[name] for name in [*CASES, *results] if name in results}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=2) + "\n")
    out.with_suffix(".md").write_text(render.markdown(results))
    out.with_suffix(".svg").write_text(render.chart(results))
    if out.resolve() == RESULTS / "cpu.json":
        for page in (ROOT / "docs").glob("*.md"):
            page.write_text(render.into_page(page.read_text(), results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, metavar="NAME", help=f"of: {', '.join(CASES)}")
    add("--rounds", type=int, default=3, help="timed turns per contender (default: 3)")
    add("--device", choices=["cpu", "hpu"], default="cpu")
    add("--out", type=Path, help="the JSON file (default: benchmarks/results/DEVICE.json)")
    add("--prepare", action="store_true", help="only fill the compile caches on disk")
    add("--tiny", action="store_true", help="try the benchmark itself on tiny random models")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.tiny and not (args.out or args.prepare):
        parser.error("--tiny needs --out, to keep its figures apart from real ones")
    if args.device == "hpu" and not machine.has_card():
        parser.error("--device hpu needs a Gaudi card and Intel's software")
    out = args.out or RESULTS / f"{args.device}.json"
    settings = Settings(args.device, args.rounds, args.prepare, args.tiny)

    disagreed = []
    for name in args.only or CASES:
        print(f"{name} ...", flush=True)
        if result := in_new_process(run_case, name, settings):
            save(out, {name: result})
            print(render.figures({name: result}), flush=True)
            for item in result["figures"]:
                if not item.get("met", True):
                    print(f"Short of its goal of {item['goal']}: {item['name']}", flush=True)
            if result.get("agrees") is False:
                disagreed.append(name)
    if disagreed:
        print(f"Outputs disagree in: {', '.join(disagreed)}", file=sys.stderr)
    return bool(disagreed)


if __name__ == "__main__":
    sys.exit(main())
