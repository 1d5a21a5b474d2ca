"""Under torchrun: several runs of finetune.py in one launch, as starting ranks is the slow part."""

import json
import sys

import finetune_decoder
from lmsprint.devices import start_world

with start_world() as world:
    for words in json.loads(sys.argv[1]):
        assert finetune_decoder.finetune(*finetune_decoder.configure(words), world) == 0
        world.gather(None)
