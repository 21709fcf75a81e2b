"""The choices that a compile is made with. `onnxc.compile` describes all but a generator's."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxc.driver.precision import TF32, Feed, check_choice, listed_feeds
from onnxc.errors import InputError
from onnxc.frontend.signature import Constants, Shapes
from onnxc.passes.generation.step import DecoderStep
from onnxc.passes.order import HIGHEST_LEVEL
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.executable import device_number


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    arch: str | None = None
    opt_level: int = HIGHEST_LEVEL
    disable_passes: Iterable[str] = ()
    shapes: Shapes | None = None
    constants: Constants | None = None
    extra_outputs: Iterable[str] = ()
    dump_dir: str | os.PathLike[str] | None = None
    precision: str | None = None
    calibration: Iterable[Feed] | None = None
    keep_float: Iterable[str] = ()
    decoder: DecoderStep | None = None
    device: int = 0
    tune: bool = False

    def settled(self) -> Options:
        """Return the options with lists for what may be iterators, or single items."""
        check_choice(self.precision, self.calibration is not None)
        if self.precision == TF32 and self.target == "cpu":
            raise InputError("precision='tf32' is for a GPU's tensor cores: it needs target='cuda'")
        if self.tune and self.target != CUDA:
            raise InputError(f"tuning times kernels on a GPU, so it needs target={CUDA!r}")
        return replace(
            self,
            device=device_number(self.device, self.target),
            disable_passes=_names(self.disable_passes),
            extra_outputs=_names(self.extra_outputs),
            calibration=None if self.calibration is None else listed_feeds(self.calibration),
            keep_float=_names(self.keep_float),
        )

    def without(self, name: str) -> Options:
        """Return the options with one more pass turned off."""
        return replace(self, disable_passes=[*_names(self.disable_passes), name])


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
