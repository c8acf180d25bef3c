"""Where a run's rows go: a stream, or a file that holds each exactly once.

Nothing records progress but the rows themselves, so there is no second write to be killed before.
Excel and Parquet rows go to a journal, whose removal is what marks the output as finished. Rows that
are tried again replace their errors in a copy of the finished output, which then takes its place.
"""

import os
import re
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from filelock import FileLock, Timeout

from nimble_worker.batch.files import atomic_write, discard, is_same_file
from nimble_worker.batch.formats import OutputFormat
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.row_results import Flat, RowResult, Summary
from nimble_worker.batch.rows import Row
from nimble_worker.batch.sidecar import START_AGAIN, Sidecar, Work
from nimble_worker.core.errors import NimbleError, SettingsError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.fleet.quarantine import QUARANTINE_SECONDS, REFUSED

# None refuses.
OnExisting = Literal["resume", "overwrite"] | None

_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\xc2[\x80-\x9f]|\r(?!\n)")


class OutputError(NimbleError):
    code = "output_failed"


class Output:
    """Call `begin`, then `write` for each row that `summary` has not counted, then `finish`."""

    # The run that this one goes on with.
    earlier: Sidecar | None = None
    was_finished = can_resume = is_terminal = False
    # The places, from 0, of the earlier run's rows whose errors may not come again.
    to_retry: Collection[int] = ()

    def __init__(self, jobs: RowJobs, format: OutputFormat) -> None:
        self.jobs = jobs
        self._use(format)

    def begin(self, model: ModelInfo) -> None:
        self._use(self._format.for_model(model))
        self._format.warn_of_renamed_columns()
        self._append(self._lines.header)

    def write(self, row: Row, outcome: Result | NimbleError) -> None:
        result = RowResult.of(row.number, outcome)
        flat = result.flat()
        self._append(self._lines.prefix(row) + self._lines.suffix(result, flat))
        self.summary.add(flat)

    def finish(self) -> None:
        pass

    def replace(self, results: Mapping[int, RowResult]) -> None:
        """Of rows in `to_retry`, after `finish`."""
        raise NotImplementedError

    def _use(self, format: OutputFormat) -> None:
        self._format, self._lines, self.summary = format, format.lines, Summary(format.questions)

    def _append(self, record: bytes) -> None:
        raise NotImplementedError


class StreamOutput(Output):
    def __init__(self, jobs: RowJobs, format: OutputFormat, stream: IO[bytes]) -> None:
        super().__init__(jobs, format)
        self._stream, self.is_terminal = stream, stream.isatty()

    def _append(self, record: bytes) -> None:
        if self.is_terminal:
            record = _CONTROL.sub(lambda sign: b"\\x%02x" % sign[0][-1], record)
        self._stream.write(record)
        self._stream.flush()


class FileOutput(Output):
    """Touches nothing before `begin`, so that a run which is refused leaves the files as they were."""

    def __init__(
        self, jobs: RowJobs, format: OutputFormat, path: Path, on_existing: OnExisting, stack: ExitStack
    ) -> None:
        super().__init__(jobs, format)
        self._path, self._stack = path, stack
        self._sidecar, self._journal, self._draft, lock = (
            path.with_name(f"{path.name}.{suffix}") for suffix in ("resume", "journal", "draft", "lock")
        )
        for own in (path, self._sidecar, self._journal, self._draft, lock):
            if is_same_file(jobs.table.file.path or "-", own):
                raise SettingsError(f"--output: {own} is the input; name another file")
        self._rows_path = self._journal if format.is_built_at_the_end else path
        self._work = Work.of(jobs, format.name)
        # The length of what is known to be whole rows.
        self._size = 0
        self._lock(lock)
        if on_existing != "overwrite" and (path.exists() or self._rows_path.exists()):
            if on_existing is None:
                resume = "give --resume to go on with it, " if self._sidecar.exists() else ""
                found = path if path.exists() else self._rows_path
                raise SettingsError(f"{found} exists; {resume}{START_AGAIN}")
            self._read_existing()

    def begin(self, model: ModelInfo) -> None:
        if self.earlier:
            self.earlier.require_model(model)
        else:
            self._use(self._format.for_model(model))
        self._format.warn_of_renamed_columns()
        if self.was_finished:
            return
        with self._writing():
            if not self.earlier:
                # In this order, no kill leaves rows beside a sidecar that describes another run's.
                self._path.unlink(missing_ok=True)
                self._journal.unlink(missing_ok=True)
                Sidecar.of(self._work, model).write(self._sidecar)
            self._file = self._stack.enter_context(self._rows_path.open("ab", buffering=0))
            self._file.truncate(self._size)
        self.can_resume = True
        if not self._size:
            self._append(self._lines.header)

    def finish(self) -> None:
        if self.was_finished:
            return
        with self._writing():
            os.fsync(self._file.fileno())
            self._file.close()
            if self._format.is_built_at_the_end:
                with self._journal.open("rb") as journal, atomic_write(self._path, self._draft) as file:
                    self._format.build(file, journal)
                self._journal.unlink()

    def replace(self, results: Mapping[int, RowResult]) -> None:
        with self._writing(), atomic_write(self._path, self._draft) as file, self._path.open("rb") as old:
            shutil.copymode(self._path, self._draft)
            if self._format.is_built_at_the_end:
                self._format.patch_built(old, file, results)
            else:
                self._patch_lines(old, file, results)
        self._use(self._format)
        self._read_rows(self._path)

    def _patch_lines(self, old: IO[bytes], file: IO[bytes], results: Mapping[int, RowResult]) -> None:
        file.write(old.read(len(self._lines.header)))
        for place, row in enumerate(self.jobs.table.rows()):
            file.write(old.read(len(self._lines.prefix(row))))
            start = old.tell()
            self._lines.read_suffix(old)
            if result := results.get(place):
                file.write(self._lines.suffix(result, result.flat()))
            else:
                size = old.tell() - start
                old.seek(start)
                file.write(old.read(size))

    def _lock(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise SettingsError(f"--output: there is no folder {path.parent}")
        try:
            with path.open("ab") as before:
                self._stack.enter_context(FileLock(path, blocking=False))
                # A run removes its lock as it ends, and a lock on a removed file keeps nobody out.
                is_ours = path.exists() and os.path.samestat(os.fstat(before.fileno()), path.stat())
        except Timeout:
            is_ours = False
        except OSError as error:
            raise SettingsError(f"--output: cannot write beside {self._path}: {error.strerror}") from error
        if not is_ours:
            raise SettingsError(f"another run is writing {self._path}")
        self._stack.callback(discard, path)

    def _read_existing(self) -> None:
        self.earlier = Sidecar.read(self._sidecar)
        if change := self._work.change_from(self.earlier.work):
            raise SettingsError(f"cannot resume {self._path}: {change}; {START_AGAIN}")
        self._use(self._format.for_model(self.earlier.info))
        if not self._rows_path.exists():
            self.was_finished = True
            self._read_rows(self._path)
            return
        self._read_rows(self._rows_path)
        is_whole = self._size == self._rows_path.stat().st_size >= len(self._lines.header)
        has_all = is_whole and self.summary.rows == self.jobs.table.total
        self.was_finished = has_all and not self._format.is_built_at_the_end

    def _read_rows(self, path: Path) -> None:
        # A quarantine outlasts its run, or each resume would cost two more workers.
        is_recent = time.time() - path.stat().st_mtime < QUARANTINE_SECONDS
        self.to_retry = to_retry = set[int]()
        with path.open("rb") as rows:
            try:
                for row, flat in (self._written if path == self._rows_path else self._built)(rows):
                    error = flat.get("error")
                    if error and not (is_recent and REFUSED in error) and isinstance(self.jobs.job(row), Job):
                        to_retry.add(self.summary.rows)
                    self.summary.add(flat)
            except (ValueError, KeyError):
                raise SettingsError(
                    f"cannot resume: {path} was changed by something else, "
                    f"after its first {self.summary.rows} rows; {START_AGAIN}"
                ) from None

    def _built(self, file: IO[bytes]) -> Iterator[tuple[Row, Flat]]:
        for row, flat in zip(self.jobs.table.rows(), self._format.read_built(file), strict=True):
            if (error := flat.get("error")) and not str(error).startswith(f"row {row.number}: "):
                raise ValueError("another row's error")
            yield row, flat

    def _written(self, rows: IO[bytes]) -> Iterator[tuple[Row, Flat]]:
        """The results of the whole records. Raises ValueError for anything but a cut one after them."""
        if not _comes_next(rows, self._lines.header):
            return
        self._size = rows.tell()
        for row in self.jobs.table.rows():
            if not _comes_next(rows, self._lines.prefix(row)):
                return
            if (flat := self._lines.read_suffix(rows)) is None:
                return
            self._size = rows.tell()
            yield row, flat
        if rows.read(1):
            raise ValueError("more than the input's rows")

    def _append(self, record: bytes) -> None:
        try:
            left = memoryview(record)
            while left:
                left = left[self._file.write(left) :]
        except BaseException:
            with suppress(OSError):
                self._file.truncate(self._size)
            with self._writing():
                raise
        self._size += len(record)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"cannot write {self._path}: {error.strerror or error}") from error


def _comes_next(stream: IO[bytes], expected: bytes) -> bool:
    """False if the file ends within it. After a power cut, a file may end in zeros."""
    found = stream.read(len(expected))
    if found == expected:
        return True
    is_cut = expected.startswith(found.rstrip(b"\0"))
    if not is_cut or any(block.strip(b"\0") for block in iter(lambda: stream.read(2**16), b"")):
        raise ValueError("not this row")
    return False
