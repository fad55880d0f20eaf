"""How a call fails."""


class CellgateError(Exception):
    """Any failure of a call."""


class Unreachable(CellgateError):
    """The gateway gave no answer in time. The call may or may not have been carried out."""


class ApiError(CellgateError):
    """The gateway refused the call. `code` is a fixed word, such as `not_found`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
