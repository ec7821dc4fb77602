"""Acting on a module at the moment the checked program imports it.

Importing it earlier would change the program: libraries read environment variables as they load.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ulprit.errors import UsageError


def after_import(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` once the module has been imported, which may be now. Returns a function that calls that off."""
    if name in sys.modules:
        action()
        return lambda: None
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    waiting = _FINDER.actions.setdefault(name, [])
    waiting.append(action)
    return lambda: waiting.remove(action) if action in waiting else None


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not self.actions.get(fullname) or fullname in self._searching:
            return None
        self._searching.add(fullname)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching.discard(fullname)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader)
        return spec


_FINDER = _Finder()


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, original: Loader) -> None:
        self._spec, self._original = spec, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._original.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._original
        self._original.exec_module(module)
        for action in _FINDER.actions.pop(self._spec.name, []):
            action()


def import_plugins(names: Iterable[str], root: str = ".") -> None:
    """They may lie where the command was typed, which is not on a script's search path."""
    sys.path.append(root)
    try:
        for name in names:
            importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"cannot import the plug-in: {error}.") from None
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(root))
