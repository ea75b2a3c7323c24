#!/usr/bin/env python3
"""Times decode through `ternion generate` without speculation and with it, in turn, and prints their ratio.

    tools/time_speculation.py target/release/ternion --using=--prompt-lookup -- -m HuggingFaceTB/SmolLM2-135M-Instruct

The options after `--` go to both runs. It needs only Python's standard library.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
from typing import NamedTuple

NOTICE = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Boats longer than twelve metres must "
    "book a berth two days ahead, and pay the fee before they leave. Fresh water is free, but electricity is metered "
    "at every post. Visitors may use the showers behind the chandlery with the code on their receipt. In a northerly "
    "gale the outer pontoon is closed, and the warden will move any boat that is left on it. Fuel is sold only two "
    "hours either side of high water, since the dock dries out."
)
CODE = """\
def summarize(orders, minimum):
    totals = {}
    for order in orders:
        if order.status == "cancelled" or order.amount < minimum:
            continue
        customer = order.customer.strip().lower()
        totals[customer] = totals.get(customer, 0) + order.amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [f"{name}: {amount:.2f}" for name, amount in ranked[:10]]
"""
TASKS = {
    "copy a text": f"Repeat this text exactly, word for word:\n\n{NOTICE}",
    "edit code": f"Rename the function to `top_customers`, and give the whole code again:\n\n```python\n{CODE}```",
    "summarize": f"Summarize this notice:\n\n{NOTICE}",
    "explain": "Explain why the sky is blue, and why sunsets are red.",
    "tell a story": "Tell me a story about a lighthouse keeper.",
}


class Run(NamedTuple):
    speed: float
    tokens: list[int]
    accepted: str


def generate(binary: str, options: list[str], prompt: str) -> Run:
    command = [binary, "generate", "--json", "-p", prompt, *options]
    ran = subprocess.run(command, check=False, capture_output=True, text=True)
    if not (speed := re.search(r"generated at ([\d.]+)/s", ran.stderr)):
        raise SystemExit(ran.stderr)
    accepted = re.search(r"(\d+ of \d+) guesses", ran.stderr)
    return Run(float(speed[1]), json.loads(ran.stdout)["tokens"], accepted[1] if accepted else "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--using", default="--prompt-lookup", help="the options that switch speculation on")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--temp", default="0")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("options", nargs="+")
    args = parser.parse_args()

    plain = ["-n", str(args.tokens), "--temp", args.temp, "--seed", "1", *args.options]
    sides = [plain, [*plain, *shlex.split(args.using)]]
    print("task          tokens  without     with  ratio    accepted  same tokens")
    for task in args.tasks:
        pairs = []
        for turn in range(args.runs):
            # Each side goes first in turn, so that a drift in the machine's speed favours neither.
            runs = {side: generate(args.binary, sides[side], TASKS[task]) for side in (turn % 2, 1 - turn % 2)}
            pairs.append((runs[0], runs[1]))
        without, using = (statistics.median(run.speed for run in side) for side in zip(*pairs, strict=True))
        ratio = statistics.median(after.speed / before.speed for before, after in pairs)
        before, after = pairs[0]
        same = "yes" if before.tokens == after.tokens else "no"
        row = f"{task:13} {len(after.tokens):6} {without:8.1f} {using:8.1f} {ratio:6.2f} {after.accepted:>11}  {same}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
