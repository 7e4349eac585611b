"""Reads the fields of an untrusted JSON object, and checks their types and ranges."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nanovllm.options import checks

MAX_SIZE = 1 << 24
FACTOR_RANGE = 1e-20, 1e20  # within it, nothing that we derive overflows fp32


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put `subject`, such as a file, in front of the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


class Fields:
    """A key that is null counts as absent. One that is absent and has no default is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._given, self._prefix = values, prefix

    def with_defaults(self, /, **defaults: Any) -> "Fields":
        return self.with_values(**{**defaults, **self.values})

    def with_values(self, /, **values: Any) -> "Fields":
        return Fields({**self._given, **values}, self._prefix)

    def name(self, key: str) -> str:
        return f"'{self._prefix}{key}'"

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def is_null(self, key: str) -> bool:
        """For the rare key whose null does not mean its default."""
        return key in self._given and key not in self.values

    def size(self, key: str, default: int | None = None, high: int = MAX_SIZE) -> int:
        return checks.integer(self.name(key), self._require(key, default), 1, high)

    def count(self, key: str, default: int, high: int) -> int:
        """Unlike a size, it may be 0."""
        return checks.integer(self.name(key), self.get(key, default), 0, high)

    def positive(self, key: str, default: float | None = None) -> float:
        return checks.number(self.name(key), self._require(key, default), *FACTOR_RANGE)

    def flag(self, key: str, default: bool = False) -> bool:
        return checks.flag(self.name(key), self.get(key, default))

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        return checks.choice(self.name(key), self.get(key, default), choices)

    def only(self, key: str, value: Any) -> None:
        """Refuse any other value. The key may be absent."""
        self.choice(key, (value,), value)

    def list_of(self, key: str, kind: Any = list) -> list[Any]:
        """`kind` is the list's type, such as list[str]."""
        return checks.parse(self.name(key), self.get(key, []), kind)

    def section(self, key: str) -> "Fields":
        values = checks.parse(self.name(key), self.get(key, {}), dict[str, Any])
        return Fields(values, f"{self._prefix}{key}.")

    def _require(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"{self.name(key)} is missing")
        return value
