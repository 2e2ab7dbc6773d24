"""The options that every function which plans or runs takes."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

from daskmap.api.arguments import parse_size
from daskmap.api.machine import Machine
from daskmap.compiler.disk_cache import disk_cache
from daskmap.io.urls import is_url
from daskmap.kernels.codegen.cache import user_cache_directory
from daskmap.kernels.precision import PRECISIONS
from daskmap.mapping.request import STRATEGIES


class Options(TypedDict, total=False):
    """The options as the user gives them. `daskmap.compute` says what each means."""

    client: Any
    machine: Machine | None
    memory: int | str | None
    strategy: str
    spread: bool
    effort: float
    precision: str
    progress: bool | None


@dataclass(frozen=True, slots=True)
class Settings:
    """The options once they are checked, and completed from Dask's configuration and the defaults."""

    client: Any
    machine: Machine | None
    memory: int | None
    strategy: str
    spread: bool
    effort: float
    precision: str
    progress: bool | None
    scratch: Path | None


def read_options(options: Options) -> Settings:
    """Return the settings that these options give, or raise for a bad one. It does not contact the cluster."""
    import dask.config

    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {unknown.pop()!r}; the options are {', '.join(Options.__annotations__)}")

    def option(name: str, default: Any) -> Any:
        return options.get(name, dask.config.get(f"daskmap.{name}", default))

    machine = options.get("machine")
    if machine is not None and not isinstance(machine, Machine):
        raise TypeError(f"machine= takes a daskmap.Machine, not {type(machine).__name__}")
    strategy = _check_choice("strategy", option("strategy", "two-level"), STRATEGIES)
    precision = _check_choice("precision", option("precision", "full"), PRECISIONS)
    effort = option("effort", 1.0)
    if not isinstance(effort, Real) or not 0 < float(effort) < math.inf:
        raise ValueError(f"effort must be a positive number, not {effort!r}")
    progress = option("progress", None)
    if progress not in (None, True, False):
        raise ValueError(f"progress must be True, False or None, not {progress!r}")
    scratch = dask.config.get("daskmap.scratch", None)
    if scratch and is_url(str(scratch)):
        raise ValueError("daskmap.scratch must be a directory that all workers share, not a URL")
    memory = option("memory", None)
    return Settings(
        client=options.get("client"),
        machine=machine,
        memory=None if memory is None else parse_size(memory, "memory"),
        strategy=strategy,
        spread=bool(option("spread", False)),
        effort=float(effort),
        precision=precision,
        progress=progress,
        scratch=Path(os.path.abspath(os.path.expanduser(scratch))) if scratch else None,
    )


def has_configured_options() -> bool:
    """Return whether Dask's configuration has a setting that may change how a program runs."""
    import dask.config

    settings = dask.config.get("daskmap", None) or {}
    return any(name not in ("plan-cache", "plan_cache") for name in settings)


def plan_cache_directory() -> Path | None:
    """Return the directory in which plans are kept between processes, or None if that is turned off."""
    import dask.config

    setting = dask.config.get("daskmap.plan-cache", True)
    if not setting:
        return None
    if setting is True:
        return user_cache_directory() / "plans"
    if not isinstance(setting, str | os.PathLike):
        raise ValueError(f"daskmap.plan-cache must be a directory, True or False, not {setting!r}")
    if is_url(str(setting)):
        raise ValueError("daskmap.plan-cache must be a directory, not a URL")
    return Path(os.path.expanduser(setting))


disk_cache.find_directory = plan_cache_directory


def _check_choice(name: str, given: str, known: tuple[str, ...]) -> str:
    if given not in known:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}, not {given!r}")
    return given
