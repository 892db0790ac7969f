"""Works out from `device=` and `framework=` where batches go, and as what."""

import os
import re
import sys
import warnings
from numbers import Integral
from typing import Any, NamedTuple

from . import _native
from ._frameworks import SUPPORTED, Framework, load

_DEVICE = re.compile(r"auto|cpu(?::0)?|cuda(?::([0-9]{1,6}))?")


class Routing(NamedTuple):
    requested: str | None
    named_gpu: bool
    gpu: int | None
    tensors_only: bool = False

    def choose(self, has_tensors: bool) -> tuple[str, int | None]:
        if self.requested == "numpy" or not (self.requested or has_tensors or self.named_gpu):
            return "numpy", None
        return "torch", self.gpu


class Placement:
    """Made on the caller's thread, whose current GPU it notes. Creates no CUDA context."""

    def __init__(self, operation: str, device: Any, framework: str | None) -> None:
        self._operation = operation
        if framework is not None and framework not in SUPPORTED:
            raise ValueError(
                f'{operation}: framework {framework!r} is not supported. Use "numpy", "torch" or '
                "None."
            )
        if isinstance(device, getattr(sys.modules.get("torch"), "device", ())):
            device, framework = str(device), framework or "torch"
        elif isinstance(device, Integral) and not isinstance(device, bool):
            device = f"cuda:{device}"
        match = _DEVICE.fullmatch(device) if isinstance(device, str) else None
        if match is None:
            raise (ValueError if isinstance(device, str) else TypeError)(
                f'{operation}: unknown device {device!r}. Use "auto", "cpu", "cuda", "cuda:1" or '
                "a torch.device."
            )

        self.requested = framework
        self.named_gpu = device.startswith("cuda")
        self.tensors_only = False  # other arrays stay what they are, on the host
        self.warning: str | None = None  # for the consumer to issue
        self._auto = device == "auto"
        self._choices: dict[bool, tuple[Framework, int | None]] = {}
        if framework is not None:
            load(framework)

        self.gpu: int | None = None  # the GPU that batches may go to
        if self.named_gpu:
            self.gpu = self._named(device, match[1])
        elif self._auto:
            self.gpu = self._automatic()

        # What the latest batch was delivered as. Before the first, what tensors would be.
        self.framework = framework
        self.device = _name(self.gpu if self.named_gpu or self._torch() else None)
        if framework is not None:
            self.choose(framework == "torch")

    def issue_warning(self, stacklevel: int) -> None:
        """Called on the user's thread, so that a warning points at the user's code."""
        message, self.warning = self.warning, None
        if message:
            warnings.warn(message, stacklevel=stacklevel + 1)

    def _torch(self) -> Any:
        """torch's adapter, if batches could become tensors and the program has imported torch."""
        return load("torch") if self.requested != "numpy" and sys.modules.get("torch") else None

    def _named(self, device: str, index: str | None) -> int:
        if self.requested == "numpy":
            raise ValueError(
                f'{self._operation}: NumPy arrays cannot live on "{device}". Pass device="cpu", or '
                'framework="torch".'
            )
        torch = self._torch()
        gpu = int(index) if index else torch.current_gpu() if torch else 0
        _native.require_gpu(self._operation, gpu)
        return gpu

    def _automatic(self) -> int | None:
        if torch := self._torch():
            return torch.current_gpu() if torch.gpu_count() else None
        # The source may yet import torch.
        return 0 if self.requested is None and self._sees_gpu() else None

    def _sees_gpu(self) -> bool:
        try:
            _native.require_gpu(self._operation, 0)
        except RuntimeError:
            return False
        return True

    def choose(self, has_tensors: bool) -> tuple[Framework, int | None]:
        """The framework and the GPU for a batch, by whether it holds any torch tensor."""
        choice = self._choices.get(has_tensors)
        if choice is not None and len(self._choices) == 1:
            return choice
        if choice is None:
            choice = self._choices[has_tensors] = self._decide(has_tensors)
        self.framework, self.device = choice[0].NAME, _name(choice[1])
        return choice

    def routing(self) -> "Routing":
        """What `choose` will say, for a worker process, which must not ask the driver."""
        if self.named_gpu:
            self.choose(False)
        torch = self._torch()
        unusable = torch and self.gpu is not None and self.gpu >= torch.gpu_count()
        return Routing(
            self.requested, self.named_gpu, None if unusable else self.gpu, self.tensors_only
        )

    def _decide(self, has_tensors: bool) -> tuple[Framework, int | None]:
        if Routing(self.requested, self.named_gpu, self.gpu).choose(has_tensors)[0] == "numpy":
            if self._auto and self._sees_gpu():
                self.warning = (
                    f'{self._operation}: device="auto" leaves NumPy batches on the host, though '
                    'there is a GPU. Pass framework="torch" to use it, or device="cpu" to say that '
                    "the host is meant."
                )
            return load("numpy"), None

        torch = self._torch()
        if torch is None:
            raise ValueError(
                f"{self._operation}: NumPy arrays cannot live on {_name(self.gpu)}, and the "
                'program has imported no framework whose arrays can. Pass framework="torch".'
            )
        if self.gpu is None:
            return torch, None
        if self.gpu >= torch.gpu_count():
            if self._auto:
                return torch, None
            raise RuntimeError(
                f"{self._operation}: this build of torch cannot use {_name(self.gpu)}. Install one "
                'for the CUDA version of the driver, or pass device="cpu".'
            )
        rank = os.environ.get("LOCAL_RANK", "0")
        if self._auto and self.gpu == 0 and rank not in ("", "0", "-1") and torch.gpu_count() > 1:
            self.warning = (
                f'{self._operation}: device="auto" chose cuda:0, but LOCAL_RANK is {rank}. Call '
                f'torch.cuda.set_device({rank}) first, or pass device="cuda:{rank}".'
            )
        return torch, self.gpu


def _name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"
