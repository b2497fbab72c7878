"""What a caller asks for. The field names are those of files, flags, the Python client and gRPC."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gpuslice_shared.fields import (
    AnyCase,
    Cpus,
    Duration,
    HostName,
    KeyProblem,
    Labels,
    Many,
    Mode,
    Name,
    Size,
    Written,
)

Link = Literal["any", "numa", "nvlink"]
_ID = re.compile(r"(recovered-)?gs-[0-9a-f]+-[0-9]+")
# Fields of the interface that this version cannot honour, each with the only value that it accepts.
_UNSUPPORTED = {
    "members": 1,
    "roles": None,
    "spread": None,
    "together": None,
    "queue": "default",
    "preemptible": False,
    "requeue": False,
    "earliest": None,
    "deadline": None,
}


class Request(Written):
    name: Name | None = None
    tags: Labels = {}
    memory: Annotated[Size, Field(gt=0)] | None = None
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    mig_profile: Annotated[Name, AnyCase] | None = None
    gpus: Annotated[int, Field(ge=0, le=1024)] = 1
    compute: Annotated[int, Field(ge=1, le=100)] | None = None
    isolation: Annotated[Mode, AnyCase] | None = None
    cpus: Cpus = 0
    host_memory: Size = 0
    models: Annotated[Many[Name], Field(max_length=64)] = ()
    labels: Labels = {}
    hosts: Annotated[Many[HostName], Field(max_length=4096)] = ()
    link: Annotated[Link, AnyCase] = "any"
    members: int = 1
    roles: Any = None
    spread: str | None = None
    together: str | None = None
    queue: Name = "default"
    user: Name | None = None
    priority: Annotated[int, Field(ge=-(10**6), le=10**6)] = 50
    preemptible: bool = False
    requeue: bool = False
    wait: bool = False
    time_limit: Duration | None = None
    ttl: Duration | None = None
    earliest: str | None = None
    deadline: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for field in self.model_fields_set & _UNSUPPORTED.keys():
            if getattr(self, field) != _UNSUPPORTED[field]:
                raise KeyProblem(field, "is not supported by this version of gpuslice")
        if self.name and _ID.fullmatch(self.name):
            raise KeyProblem("name", "has the form of a grant's id; choose another")
        sizes = [field for field in ("memory", "fraction", "mig_profile") if getattr(self, field) is not None]
        if len(sizes) > 1:
            raise KeyProblem(sizes[1], f"cannot be given with {sizes[0]}; name one size")
        if self.gpus == 0 and (sizes or self.compute):
            raise KeyProblem((sizes or ["compute"])[0], "needs a GPU, but gpus is 0")
        if self.compute and self.isolation == "timeslice":
            raise KeyProblem("compute", "needs isolation mps or stronger, not timeslice")
        if self.mig_profile and self.isolation == "exclusive":
            raise KeyProblem("mig_profile", "cannot be given with isolation exclusive, which means whole GPUs")
        return self

    @property
    def weakest(self) -> Mode:
        return self.isolation or ("mps" if self.compute else "timeslice")

    def fields(self) -> dict[str, Any]:
        """The request as a file would give it."""
        return self.model_dump(mode="json", exclude_unset=True)

    def differences(self, other: "Request") -> list[str]:
        """The fields in which the two ask for different things, however they are spelt."""

        def meant(request: Request) -> dict[str, object]:
            spelt = {"models": {model.lower() for model in request.models}, "hosts": set(request.hosts)}
            return dict(request) | spelt | {"isolation": request.weakest, "user": None}

        theirs = meant(other)
        return [field for field, value in meant(self).items() if value != theirs[field]]
