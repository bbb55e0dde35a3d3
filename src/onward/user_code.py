"""Telling the user's own code from libraries, and noticing when it has changed."""

import functools
import inspect
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import xxhash

_ONWARD = str(Path(__file__).parent) + os.sep
_STANDARD = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# A cache of the modules that are not the user's. torch alone imports about a thousand.
_library_modules: set[str] = set()


def is_onward(file: str) -> bool:
    return file.startswith(_ONWARD)


@functools.cache
def is_library(file: str) -> bool:
    """Whether a source file belongs to Python, to an installed package or to `onward`."""
    return file.startswith((_ONWARD, "<frozen", *_STANDARD)) or any(p in file for p in _INSTALLED)


def script() -> Path | None:
    """The file that Python was started with. A notebook has none."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).absolute() if file and os.path.isfile(file) else None


def is_interactive() -> bool:
    """Whether this is IPython, a notebook or Python's prompt, where an error ends no program."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(sys, "ps1") or get_shell() is not None


def is_imported_by_worker() -> bool:
    """Whether a process that was not forked is running the script's top level to import it."""
    names = ((each.f_globals.get("__name__"), each.f_code.co_name) for each in frames())
    return ("__mp_main__", "<module>") in names


def project_root() -> Path:
    """The script's folder, or the working folder if the user has no script."""
    main = script()
    return main.parent if main and not is_library(str(main)) else Path.cwd()


def checksum(name: str) -> str | None:
    """Return the checksum of a file that is named relative to the project, or None if unreadable.

    Windows and Unix line endings give the same checksum.
    """
    try:
        return xxhash.xxh3_64_hexdigest(
            (project_root() / name).read_bytes().replace(b"\r\n", b"\n")
        )
    except OSError:
        return None


@functools.lru_cache(maxsize=1)
def _other_modules(count: int, newest: str) -> set[str]:
    """Those not known to be a library's. The arguments change whenever a module is imported."""
    return sys.modules.keys() - _library_modules


def own_modules(known: dict[str, str]) -> dict[str, str]:
    """The checksums of the user's imported modules, the script included, that are not `known`."""
    root, found = project_root(), {}
    for module_name in _other_modules(len(sys.modules), next(reversed(sys.modules))):
        if module_name in _library_modules:
            continue
        module = sys.modules.get(module_name)
        # Use `vars`, because reading any attribute of a lazy module would import it.
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if not isinstance(file, str) or not file.endswith(".py") or is_library(file):
            _library_modules.add(module_name)
            continue
        if "_remote_module_non_scriptable" in file or "torchinductor_" in file:
            continue  # Written by torch into a scratch folder.
        same_drive = Path(file).absolute().drive == root.drive
        name = Path(os.path.relpath(file, root) if same_drive else file).as_posix()
        if name not in known and (digest := checksum(name)):
            found[name] = digest
    return dict(sorted(found.items()))


def frames() -> list[FrameType]:
    """The frames of the user's code on this thread's stack, from the innermost."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        if not is_library(frame.f_code.co_filename):
            found.append(frame)
        frame = frame.f_back
    return found
