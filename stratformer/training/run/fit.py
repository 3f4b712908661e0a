"""Training from Python and for the command: one run, in as many processes as it asks for."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from omegaconf import DictConfig, OmegaConf

from stratformer.launch import launched, process_group, run_ranks
from stratformer.settings import require
from stratformer.training.config.command import Command
from stratformer.training.run.console import console
from stratformer.training.run.failures import explain_failures
from stratformer.training.run.loop import Outcome, fit
from stratformer.training.run.preparation import Run
from stratformer.training.run.trainer import on_gpu, ranks_to_start
from stratformer.training.settings import Config, Settings


def train(config: Config | DictConfig | Sequence[str], config_dir: str | Path | None = None) -> dict[str, Any]:
    """Train in this process, and return the val scores that metrics.json holds.

    Args:
        config: A composed config, or the overrides that `stratformer train` would take.
        config_dir: With overrides, a folder of your own config groups and modules.
    """
    name, plain = "run", config
    if isinstance(config, DictConfig):
        plain = OmegaConf.to_container(OmegaConf.masked_copy(config, list(config.keys() - {"hydra"})), resolve=True)  # type: ignore[assignment, arg-type]
    elif not isinstance(config, Mapping):
        require(not isinstance(config, str), f"Give the overrides as a list, such as {str(config).split()}.")
        command = Command("train", config, config_dir)
        name, plain = command.name, command.compose()
    assert isinstance(plain, Mapping)
    settings = Settings.from_config(plain)
    require(
        ranks_to_start(settings.loop) == 1,
        f"trainer.devices={settings.loop.devices} needs several processes, which a notebook or script cannot become. "
        "Use one device, the command `stratformer train`, or start your script with torchrun.",
    )
    return _run(settings, name).scores


def run_on_all_ranks(config: Config, name: str = "run") -> Outcome:
    """Train, starting ranks if need be. `name` names the run's folder if the config gives none."""
    settings = Settings.from_config(config)
    if (ranks := ranks_to_start(settings.loop)) == 1:
        return _run(settings, name)
    return run_ranks(partial(_as_rank, config, name, find_free_network_port()), ranks)[0]


def _as_rank(config: Config, name: str, port: int, rank: int, ranks: int) -> Outcome:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    return _run(Settings.from_config(config), name)


def _run(settings: Settings, name: str) -> Outcome:
    with console(quiet=launched().rank > 0), explain_failures(), ExitStack() as cleanup:
        run = Run(settings)
        # Ranks meet before anything that can fail on one alone, so that its end ends the others.
        cleanup.enter_context(process_group("cpu:gloo,cuda:nccl" if on_gpu(settings.loop) else "gloo"))
        run.prepare(cleanup)
        run.start(name, cleanup)
        return fit(run, cleanup)
