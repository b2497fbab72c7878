"""What one slot needs, in integers."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from gpuslice_shared.fields import MODES, Mode, millicores
from gpuslice_shared.request import Link, Request
from gpuslice_shared.units import counted, format_size

BILLION = 10**9


class Need(NamedTuple):
    gpus: int
    modes: tuple[Mode, ...]  # to be tried in this order
    memory_mib: int = 0
    billionths: int = 0  # of the GPU's usable memory
    mig_profile: str | None = None
    compute: int | None = None
    names_mig: bool = False
    millicores: int = 0
    host_memory_mib: int = 0
    models: tuple[frozenset[str], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    hosts: frozenset[str] = frozenset()
    link: Link = "any"
    user: str = ""

    @property
    def whole(self) -> bool:
        return self.modes == ("exclusive",)

    def mib_on(self, usable_mib: int) -> int:
        return max(1, usable_mib * self.billionths // BILLION) if self.billionths else self.memory_mib

    def size(self) -> str:
        if self.billionths:
            return f"{self.billionths / BILLION:g} of a GPU"
        return self.mig_profile or (format_size(self.memory_mib) if self.memory_mib else "a whole GPU")

    def __str__(self) -> str:
        if not self.gpus:
            return "a slot without GPUs"
        if self.whole:
            return counted(self.gpus, "whole GPU") + (f" with {self.size()}" if self.memory_mib else "")
        isolation = "" if self.mig_profile or self.modes[0] == "timeslice" else f" with {self.modes[0]} isolation"
        return self.size() + (f" on each of {self.gpus} GPUs" if self.gpus > 1 else "") + isolation


@lru_cache(maxsize=1024)
def words(model: str) -> frozenset[str]:
    return frozenset(re.split(r"[\s-]+", model.strip().lower()))


def need_of(request: Request, user: str) -> Need:
    return Need(
        gpus=request.gpus,
        modes=_modes(request),
        memory_mib=request.memory or 0,
        billionths=max(1, int(Decimal(repr(request.fraction)) * BILLION)) if request.fraction else 0,
        mig_profile=request.mig_profile,
        compute=request.compute,
        names_mig=request.isolation == "mig" or request.mig_profile is not None,
        millicores=millicores(request.cpus),
        host_memory_mib=request.host_memory,
        models=tuple(map(words, request.models)),
        labels=tuple(sorted(request.labels.items())),
        hosts=frozenset(request.hosts),
        link=request.link,
        user=user,
    )


def _modes(request: Request) -> tuple[Mode, ...]:
    if request.mig_profile:
        return ("mig",)
    if not (request.memory or request.fraction):
        return ("exclusive",)
    modes = MODES[MODES.index(request.weakest) :]
    # Each GPU has its own MPS daemon, and a process can talk to only one.
    return modes if request.gpus == 1 else tuple(mode for mode in modes if mode != "mps")
