"""What really went wrong on the emulated GPU. A program may catch an error, wrap it in another, or fail later."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.multiprocessing.spawn import ProcessException

from ...core.errors import NotEmulated
from .gpu import GPU
from .prebuilt import gap_of_loading


def first_error(raised: BaseException | None) -> Exception | None:
    """The first fault or gap since this was last asked, or else a gap behind what the program has raised."""
    try:
        GPU.raise_kept_error()
        if raised:
            GPU.synchronize()
    except Exception as error:
        return error
    return _gap_behind(raised)


def _gap_behind(error: BaseException | None) -> NotEmulated | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, NotEmulated):
            return error
        if gap := gap_of_loading(error):
            return gap
        if isinstance(error, ProcessException):
            return NotEmulated("a process that it started has failed, and such a process has no emulated GPU")
        if _is_our_mistake(error):
            return NotEmulated(f"the emulator itself failed, with {error!r}")
        if isinstance(error, BaseExceptionGroup):
            gaps = [_gap_behind(member) for member in error.exceptions]
            if all(gaps):
                return gaps[0]
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _is_our_mistake(error: BaseException) -> bool:
    """The emulator never raises these on purpose."""
    if not isinstance(error, LookupError | NameError | ArithmeticError) or error.__traceback__ is None:
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return Path(innermost.f_code.co_filename).is_relative_to(Path(__file__).parent)


@contextmanager
def raising_the_first_error() -> Iterator[None]:
    try:
        yield
    except Exception as raised:
        first = first_error(raised)
        if first is None or first is raised:
            raise
        raise first from None
    # A lasting gap is left to the calls, since a worker is also told to unload on behalf of another kernel.
    GPU.raise_kept_error()
