"""The settings of sessions and runs. `docs/deployment.md` lists those that have no effect."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from onnxc.errors import InputError

_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["name", name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation.upper()] = _checked_size(denotation, size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that were given these options."""

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate = False
        self._stoppers: set[Callable[[], None]] = set()

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        self._terminate = wanted
        for stop in self._stoppers.copy() if wanted else ():
            stop()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the logger "onnxc", from 0 for verbose to 4 for fatal."""
    if severity not in range(len(_LOG_LEVELS)):
        raise InputError(f"the severity must be from 0 to 4, got {severity!r}")
    logging.getLogger("onnxc").setLevel(_LOG_LEVELS[severity])


def disable_telemetry_events() -> None:
    """onnxc sends none."""


def _checked_size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise InputError(f"the dimension {name!r} cannot have the size {size!r}")
    return int(size)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"there is no configuration entry {key!r}")
    return entries[key]
