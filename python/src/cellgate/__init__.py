"""A client for the API of a cellgate gateway."""

from .client import Client
from .errors import ApiError, CellgateError, Unreachable
from .models import Cell, CellOptions, Event, OpenCell, Question, Usage

__all__ = [
    "ApiError",
    "Cell",
    "CellOptions",
    "CellgateError",
    "Client",
    "Event",
    "OpenCell",
    "Question",
    "Unreachable",
    "Usage",
]
