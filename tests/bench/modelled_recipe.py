"""Stands in for a recipe, in milliseconds. Its loss follows from its steps and seed, and its time
from the speed of a pretended machine. Tests commit it, and then edit the constants."""

import argparse
import hashlib
import json
import math
import os
import random
import sys
from pathlib import Path

GAIN = 0.0
COST = 1.0
VALIDATION = "usual"

parser = argparse.ArgumentParser()
for name, kind, default in [
    ("seed", int, 0),
    ("num_steps", int, 400),
    ("lr", float, 1.0),
    ("exit_steps", int, 0),
]:
    parser.add_argument(f"--{name}", type=kind, default=default)
for name in ("output_dir", "export", "valid_loss_every", "row_length", "leak"):
    parser.add_argument(f"--{name}")
flags = parser.parse_args()
folder, steps = Path(flags.output_dir), flags.num_steps
taken = flags.exit_steps or steps
if (folder / "result.json").exists():
    sys.exit()
if flags.lr > 99:
    sys.exit("error: non-finite training loss at step 2")
with open("launched.jsonl", "a") as file:
    file.write(json.dumps({"gain": GAIN, "steps": taken, "seed": flags.seed}) + "\n")

noise = random.Random(f"{flags.seed} {steps} {GAIN}").gauss(0, 0.01)
loss = 9 - 0.7 * math.log(steps) - GAIN + math.log(flags.lr) ** 2 + noise
wander = random.Random(f"{flags.seed} {GAIN} {taken} time").gauss(1, 0.02)
seconds = 0.01 * steps * COST * float(os.environ.get("MACHINE_SLOWNESS", 1)) * wander
seconds *= 3 if folder.name == os.environ.get("STALLED") else 1
result = dict(val_loss=loss, steps=steps, tokens=steps, train_seconds=seconds, hardware="cpu")
result |= {"validation_digest": f"{VALIDATION} {flags.row_length}", "leak": flags.leak}
identity = {f"--{name}": getattr(flags, name) for name in ("seed", "num_steps", "lr", "row_length")}
source = {"train.py": hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}
folder.mkdir(parents=True)
lines = ({"train_seconds": seconds * (i + 1) / steps, "train_loss": loss} for i in range(taken))
(folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
manifest = {"identity": identity, "source": source, "finished": True}
(folder / "run.json").write_text(json.dumps(manifest))
(folder / "result.json").write_text(json.dumps(result))
