"""Runs a command again and again, each time in a fork that meets a fault, until it succeeds.

    faulty_machine.py kill|full SCRIPT FLAG...

Prints each attempt's exit status, and the file that was about to change when it was killed.
"""

import importlib
import json
import os
import random
import resource
import signal
import sys
import threading

import torch._dynamo  # noqa: F401  (imported once, and not by each fork)
import transformers

import finetune_decoder  # noqa: F401
from lmsprint.errors import clean_exit

fault, name, *words = sys.argv[1:]
script, rng = importlib.import_module(name), random.Random(0)
assert transformers.AutoModelForMaskedLM and transformers.LlamaForCausalLM
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod"}


def kill_at(countdown, delay, report):
    """Just before a change to a file, or a moment later: in the midst of writing, or of a step."""

    def hook(event, arguments):
        nonlocal countdown
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            countdown -= 1
            if countdown == 0:
                os.write(report, str(arguments[0]).encode())
                killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
                killer.start() if delay else killer.run()

    sys.addaudithook(hook)


attempts = []
while len(attempts) < 300 and (not attempts or attempts[-1][0]):
    countdown, delay = rng.randint(1, 8 + 2 * len(attempts)), rng.choice([0, rng.random() / 200])
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(2, 1)
        if fault == "kill":
            kill_at(countdown, delay, writing)
        else:  # a little more room each time
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(500 * 2.5 ** len(attempts)),) * 2)
        try:
            with clean_exit():
                status = script.main(words) or 0
            for timer in threading.enumerate():  # on a fast machine, the work can outrun its kill
                if isinstance(timer, threading.Timer):
                    timer.join()
            os._exit(status)
        except SystemExit as stop:
            os._exit(stop.code)
    os.close(writing)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    attempts.append((status, os.read(reading, 4096).decode()))
    os.close(reading)
    if status not in (0, -signal.SIGKILL if fault == "kill" else 1):
        break
print(json.dumps(attempts))
