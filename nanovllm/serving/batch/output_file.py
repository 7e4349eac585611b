"""A batch's records, and the file that they are appended to so that a crash loses none."""

import codecs
import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nanovllm.serving.apis.bodies import Json, to_json
from nanovllm.serving.batch.input_file import Task

_SETTINGS = "defaults", "options", "model", "processor"
_RECORD_START = b'{"id":"batch_req_'


class Record(NamedTuple):
    line: int
    text: str
    failed: bool


def answered(task: Task, reply: Json) -> Record:
    return _record(task, {"status_code": 200, "request_id": reply["id"], "body": reply}, None)


def failed(task: Task, cause: str, code: str = "invalid_request") -> Record:
    return _record(task, None, {"code": code, "message": f"line {task.line}: {cause}", "line": task.line})


def _record(task: Task, response: Json | None, error: Json | None) -> Record:
    fields = {"id": task.record_id, "custom_id": task.custom_id, "response": response, "error": error}
    hashes = {"defaults": None, "model": None, **task.fingerprints}  # a line that cannot run has neither
    written_for = {**hashes, "numbered": task.is_numbered}
    return Record(task.line, to_json({**fields, "written_for": written_for}) + "\n", error is not None)


class EarlierRecord(NamedTuple):
    """What is kept of a record that an earlier run wrote. The oldest records have no `written_for`."""

    line: int  # of the output
    failed: bool
    request: str | None  # its two fingerprints, if known
    order: str | None
    may_be_numbered: bool


class OutputFile:
    """An append-only, unbuffered file. At worst, a crash leaves an incomplete last line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: dict[tuple[bool, str], EarlierRecord] = {}
        # For each of the job's settings: its fingerprints in the earlier records, each with its first line.
        self.settings: dict[str, dict[str, int]] = {name: {} for name in _SETTINGS}
        self._cut_at: int | None = None  # where an incomplete last record begins
        self._lacks_newline = False
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        try:
            if self._is_regular:
                self._lock()
                self._read()
        except BaseException:
            self._file.close()
            raise

    def record_of(self, task: Task) -> EarlierRecord | None:
        return self.earlier.get(_key(task.custom_id, task.record_id))

    def has_numbered(self, custom_id: str) -> bool:
        """Whether a line without a custom_id may have been recorded under this one."""
        record = self.earlier.get(_key(custom_id, None))
        return record is not None and record.may_be_numbered

    def repair(self) -> None:
        """Make the file end with a whole line. Until this is called, the file is as it was found."""
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)
        elif self._lacks_newline:
            self.write("\n")

    def write(self, text: str) -> None:
        data = text.encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            message = f"cannot write to {self.path}: {error.strerror}. The same command will resume the batch"
            raise OSError(message) from None

    def close(self) -> None:
        with self._file:
            if self._is_regular:
                os.fsync(self._file.fileno())

    def _lock(self) -> None:
        with suppress(ImportError):  # Windows
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing to {self.path}") from None
            except OSError:
                pass  # not every network file system has locks

    def _read(self) -> None:
        size, line = 0, b"\n"
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.removeprefix(codecs.BOM_UTF8).strip():  # an editor may add a BOM or blank lines
                        self._remember(number, json.loads(line))
                except (ValueError, LookupError, TypeError, RecursionError):
                    if not _is_cut_record(line):
                        raise ValueError(
                            f"line {number} of {self.path} is not a batch record, so the file is left as it "
                            "is: give another output, or remove that line"
                        ) from None
                    self._cut_at = size
                    return
                size += len(line)
        self._lacks_newline = not line.endswith(b"\n")

    def _remember(self, line: int, record: Json) -> None:
        key, written_for = _key(record["custom_id"], record["id"]), {**(record.get("written_for") or {})}
        request, order = written_for.get("request"), written_for.get("order")
        has_failed, may_be_numbered = record["response"] is None, written_for.get("numbered", True)
        self.earlier[key] = EarlierRecord(line, has_failed, request, order, may_be_numbered)
        for name, first_lines in self.settings.items():
            if fingerprint := written_for.get(name):
                first_lines.setdefault(fingerprint, line)


def _is_cut_record(line: bytes) -> bool:
    """Whether the line is an incomplete record left by a crash, and so is safe to remove.

    A line with a CR is not: it may be many complete records that an editor saved with CR line endings.
    """
    start = line.rstrip(b"\0")[: len(_RECORD_START)]  # a power cut may leave zeros
    return _RECORD_START.startswith(start) and b"\n" not in line and b"\r" not in line


def _key(custom_id: object, record_id: object) -> tuple[bool, str]:
    return (False, str(record_id)) if custom_id is None else (True, str(custom_id))
