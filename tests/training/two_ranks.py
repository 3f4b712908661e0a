"""Started by torchrun: several runs on one pair of processes, which spares starting a pair for each."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from stratformer.launch import process_group
from tests.training.runs import FOUR_UNEQUAL_SCENES, Crash, Watch, train, with_callback

LONG = ("trainer.max_steps=6", "checkpoint_every_steps=3", "data.dataset.held_out_rooms=3")


def run_all(folder):
    def watched(name, *overrides):
        assert train(folder / name, *overrides) == 0
        torch.save(Watch.steps, folder / name / f"rank{os.environ['RANK']}.pt")

    watch = with_callback("Watch")
    watched("gradient", *FOUR_UNEQUAL_SCENES, "trainer.accumulate_grad_batches=2")
    watched("whole", *LONG, *watch)
    with suppress(Crash):
        train(folder / "resumed", *LONG, *with_callback("CrashAt", step=5))
    watched("resumed", *LONG, "resume=true", "loader.workers=1", *watch)
    trouble = [*with_callback("Unlabel", rank=1), *with_callback("Poison", steps=[2], rank=1)]
    watched("trouble", "trainer.max_steps=4", *trouble, *watch)


if __name__ == "__main__":
    with process_group():
        run_all(Path(sys.argv[1]))
