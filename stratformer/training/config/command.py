"""A command's overrides in Hydra's hands: composed once, or swept by its sweeper and launcher plug-ins."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer._files import digest
from stratformer._yaml import escaped
from stratformer.errors import InputError
from stratformer.launch import launched
from stratformer.settings import require
from stratformer.training.config.experiments import give_way, read_experiment
from stratformer.training.config.mistakes import explain
from stratformer.training.config.overrides import PATH_KEYS, literal_path, options, quoted, split_override
from stratformer.training.run.console import console
from stratformer.training.run.folder import default_folder

Task = Callable[[dict[str, Any], list[str]], float | None]
"""One job of a sweep: takes its config and its overrides, and returns the score that a sweeper optimises."""

# A run writes its own config.yaml, and prints its own log.
_NO_HYDRA_FILES = ("hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")
_HYDRAS_OWN_FOLDERS = ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}")
_HIGHER_IS_BETTER = ("miou", "macc", "oa", "ap", "ap50", "ap25", "pq", "object_f1")
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException)


def compose(config_name: str, overrides: Sequence[str], config_dir: str | Path | None = None) -> dict[str, Any]:
    """Return configs/`config_name`.yaml with the `overrides` applied, resolved and in plain containers."""
    return Command(config_name, overrides, config_dir).compose()


class Command:
    """`hydra.main` without its hold on `sys.argv`, on the exit status and on Hydra's global instance.

    The values of `PATH_KEYS` are taken literally, and `experiment=` also takes the path of a YAML file.

    Attributes:
        name: Of the experiment; it names a default run folder.
        folders: Where a `_target_` may find its module: the working folder, `config_dir`, and the experiment's folder.
    """

    def __init__(self, config_name: str, overrides: Sequence[str], config_dir: str | Path | None = None) -> None:
        self.config_name, self.name, self.folders = config_name, "run", [os.getcwd()]
        self._config_dir = None if config_dir is None else os.path.abspath(config_dir)
        version.setbase("1.3")
        search_path = create_config_search_path("pkg://stratformer.configs")
        if self._config_dir:
            require(os.path.isdir(self._config_dir), f"--config-dir {config_dir} is not a folder.")
            self.folders.append(self._config_dir)
            search_path.prepend("command-line", f"limited://{self.folders[-1]}", SearchPathQuery(provider="schema"))
        self._hydra = Hydra(config_name, ConfigLoaderImpl(search_path))
        self._given = dict(map(split_override, overrides))
        self._overrides = [*_NO_HYDRA_FILES, *map(self._for_hydra, overrides)]

    def compose(self) -> dict[str, Any]:
        """Return the config of a single run, and make the user's modules importable."""
        _find_modules_in(self.folders)
        config = self._load(RunMode.RUN)
        sweeping = config.hydra.mode == RunMode.MULTIRUN or {"hydra/launcher", "hydra/sweeper"} & self._given.keys()
        hooked = config.hydra.callbacks or config.hydra.job.chdir or config.hydra.job.env_set
        require(
            not (sweeping or hooked),
            "Hydra's launchers, sweepers, callbacks, job.chdir and job.env_set act only with --multirun. Add it.",
        )
        outer = HydraConfig.instance().cfg
        try:
            folder = self._folder(config, "run")
            config.hydra.runtime.output_dir = escaped(folder) if folder else "???"
            HydraConfig.instance().set_config(config)
            task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            return _resolved(task, folder, self._overrides, self._config_dir)
        except _CONFIG_ERRORS as error:
            raise self._explained(error) from error
        finally:
            HydraConfig.instance().cfg = outer

    def sweep(self, task: Task) -> None:
        """Run the picklable `task` for each job of a --multirun. A job's `run_dir` lies below the command's."""
        require(
            launched().world_size == 1,
            "Every rank of the launcher would run the whole --multirun. Start it as one process, with "
            "trainer.devices=N or hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=N.",
        )
        config = self._load(RunMode.MULTIRUN)
        name = f"{self.name if self.config_name == 'train' else self.config_name}-sweep"
        folder = self._folder(config, "sweep") or str(default_folder(name, config.get("resume", False)))
        overrides = [*self._overrides, f"hydra.sweep.dir={quoted(folder)}", "hydra.mode=MULTIRUN"]
        if "direction" in config.hydra.sweeper and "hydra.sweeper.direction" not in self._given:
            score = OmegaConf.select(config, "validation.monitor") or config.get("monitor")
            require(
                score in (None, *_HIGHER_IS_BETTER),
                f"Say which way {score} gets better: hydra.sweeper.direction=maximize or minimize.",
            )
            overrides.append("hydra.sweeper.direction=maximize")  # Optuna would look for the lowest
        try:
            with console():
                self._hydra.multirun(
                    self.config_name, partial(_run_job, task, self.folders, self._config_dir), overrides
                )
        except _CONFIG_ERRORS as error:
            raise self._explained(error) from error

    def _load(self, mode: RunMode) -> DictConfig:
        try:
            return self._hydra.compose_config(self.config_name, self._overrides, mode)
        except (*_CONFIG_ERRORS, ValueError) as error:
            raise self._explained(error) from error

    def _folder(self, config: DictConfig, kind: str) -> str | None:
        """`run_dir`, or Hydra's own setting for it. The command line wins over a file."""
        key, typed = f"hydra.{kind}.dir", self._given.keys()
        require(not {key, "run_dir"} <= typed, f"{key} and run_dir name the same folder. Give one of them.")
        unset = cast(dict, OmegaConf.to_container(config.hydra[kind]))["dir"] in _HYDRAS_OWN_FOLDERS
        ours = config.get("run_dir")
        folder = config.hydra[kind].dir if key in typed or not (ours or unset) else ours
        return None if folder is None else str(folder)

    def _for_hydra(self, override: str) -> str:
        key, value = split_override(override)
        if key in PATH_KEYS and not override.startswith("~"):
            return f"{key}={quoted(literal_path(value))}"
        if value == "null" and options(key):  # Hydra takes null for a group in files, but not on the command line
            return f"~{key}"
        if key == "experiment":
            values = [value] if os.path.isfile(literal_path(value) or "") else value.split(",")
            return f"experiment={','.join(map(self._experiment, values))}"
        return override

    def _experiment(self, value: str) -> str:
        """Offer a file to Hydra as one more experiment, so that it may lie anywhere and extend a shipped one."""
        path = Path(literal_path(value) or "")
        self.name = path.stem
        if value in options("experiment") or not (path.is_file() or path.suffix.lower() in (".yaml", ".yml")):
            return value
        name = f"_file_{digest(path.resolve())[:8]}"  # the same on resuming, as a sweep's folders may be named after it
        ConfigStore.instance().store(name, read_experiment(path, self._given), group="experiment", package="_global_")
        self.folders.append(str(path.resolve().parent))
        return name

    def _explained(self, error: Exception) -> InputError:
        return InputError(explain(error, self._hydra.config_loader, self.config_name, self._overrides))


def _resolved(config: DictConfig, folder: str | None, overrides: list[str], config_dir: str | None) -> dict[str, Any]:
    chosen: dict[str, Any] = dict(map(split_override, overrides))
    for group in chosen.keys() & {"optimizer", "schedule"} if config_dir else ():
        # Hydra lays the experiment over every group, but the rate in a chosen optimiser's file is meant for it.
        file = Path(f"{config_dir}/{group}/{chosen[group]}.yaml")
        own = cast(dict, OmegaConf.to_container(OmegaConf.load(file))) if file.is_file() else {}
        for key in own.keys() & config[group].keys():
            if f"{group}.{key}" not in chosen and not isinstance(own[key], dict):
                config[group][key] = chosen[f"{group}.{key}"] = own[key]
    give_way(config, chosen)
    if "run_dir" in config:
        config.run_dir = folder and escaped(folder)
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def _find_modules_in(folders: list[str]) -> None:
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]


def _run_job(task: Task, folders: list[str], config_dir: str | None, config: DictConfig) -> float:
    _find_modules_in(folders)
    job = HydraConfig.get()
    overrides = list(job.overrides.task)
    try:
        score = task(_resolved(config, job.runtime.output_dir, overrides, config_dir), overrides)
    except Exception as error:  # Hydra goes on, and at the end tells only of the first failure
        print(f"error: the run in {job.runtime.output_dir} failed: {error}", file=sys.stderr)
        raise
    return float("nan") if score is None else score
