"""A batch's records, and the file that they are appended to so that a crash loses none."""

import codecs
import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.openai.bodies import Json, to_json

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
    return Record(task.line, to_json(fields) + "\n", error is not None)


class OutputFile:
    """An append-only, unbuffered file. At worst, a crash leaves an incomplete last line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failed: dict[
            tuple[bool, str], bool
        ] = {}  # for each record of an earlier run: whether it failed
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        try:
            if self._is_regular:
                self._lock()
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def has_failed(self, task: Task) -> bool | None:
        """Whether the task failed in an earlier run, or None if the file has no record of it."""
        return self._failed.get(_key(task.custom_id, task.record_id))

    def write(self, text: str) -> None:
        data = text.encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            message = (
                f"cannot write to {self._path}: {error.strerror}. The same command will resume the batch"
            )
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
                raise ValueError(f"another run is writing to {self._path}") from None
            except OSError:
                pass  # not every network file system has locks

    def _resume(self) -> None:
        size, line = 0, b"\n"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.removeprefix(codecs.BOM_UTF8).strip():  # an editor may add a BOM or blank lines
                        record = json.loads(line)
                        self._failed[_key(record["custom_id"], record["id"])] = record["response"] is None
                except (ValueError, LookupError, TypeError, RecursionError):
                    if not _is_cut_record(line):
                        raise ValueError(
                            f"line {number} of {self._path} is not a batch record, so the file is left as it "
                            "is: give another output, or remove that line"
                        ) from None
                    self._file.truncate(size)
                    return
                size += len(line)
        if not line.endswith(b"\n"):
            self.write("\n")


def _is_cut_record(line: bytes) -> bool:
    """Whether the line is an incomplete record left by a crash, and so is safe to remove.

    A line with a CR is not: it may be many complete records that an editor saved with CR line endings.
    """
    start = line.rstrip(b"\0")[: len(_RECORD_START)]  # a power cut may leave zeros
    return _RECORD_START.startswith(start) and b"\n" not in line and b"\r" not in line


def _key(custom_id: object, record_id: object) -> tuple[bool, str]:
    return (False, str(record_id)) if custom_id is None else (True, str(custom_id))
