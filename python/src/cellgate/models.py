"""What the gateway takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict


class CellOptions(TypedDict, total=False):
    """A cell has exactly one of `netns`, `interface` and `listen`. `ttl` is seconds, or a time such as `15m`."""

    secrets: Mapping[str, str]
    labels: Mapping[str, str]
    ttl: int | str
    netns: str
    interface: str
    listen: str
    token: bool
    max_connections: int


@dataclass(frozen=True)
class _Answer:
    @classmethod
    def from_json(cls, answer: Mapping[str, Any]) -> Self:
        """Passes over the fields that a later gateway adds."""
        return cls(**{known.name: answer[known.name] for known in fields(cls)})


@dataclass(frozen=True)
class Cell(_Answer):
    """`state` is `running`, `revoked` or `closed`. `message` says why it is closed."""

    name: str
    state: str
    labels: dict[str, str]
    source: str
    message: str | None
    expires: str | None
    connections: int
    pending: int
    allowed: int
    refused: int


@dataclass(frozen=True)
class OpenCell(Cell):
    """A cell that is ready for its sandbox, which must trust `ca_pem` and have the variables in `env`."""

    ca_pem: str = field(repr=False)
    # It may have the password of a proxy port.
    env: dict[str, str] = field(repr=False)
    warnings: list[str]


@dataclass(frozen=True)
class Usage(_Answer):
    """The totals of one cell, or of one value of a label."""

    name: str
    requests: int
    connections: int
    denied: int
    bytes_out: int
    bytes_in: int
    tokens_in: int
    tokens_out: int


@dataclass(frozen=True)
class Question:
    """Something that awaits an answer. `details` has every field that the gateway gave."""

    id: str
    summary: str
    details: dict[str, Any]


@dataclass(frozen=True)
class Event:
    """One record of a log. Keep `cursor` to resume after it."""

    cursor: int
    record: dict[str, Any]
