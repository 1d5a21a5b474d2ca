"""Under torchrun: several runs of finetune.py in one launch, as starting ranks is the slow part."""

import json
import sys

import finetune
import finetune_decoder
from lmsprint.devices import start_world

with start_world() as world:
    for words in json.loads(sys.argv[1]):
        if finetune.is_for_a_decoder(words):
            assert finetune_decoder.finetune(*finetune_decoder.configure(words), world) == 0
        else:
            assert finetune.finetune(finetune.configure(words), world) == 0
        world.gather(None)
