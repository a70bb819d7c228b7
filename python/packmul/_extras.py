"""Optional dependencies, which take seconds to import and so wait until they are needed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = {
    "torch": ["torch"],
    "transformers": ["torch", "transformers"],
    "peft": ["peft"],
    "jax": ["jax"],
    "serve": ["fastapi", "uvicorn"],
    "plot": ["matplotlib"],
}


def load(module: str, *, needs: str, purpose: str) -> ModuleType:
    """Import one of our modules, or name the extra that it lacks."""
    for package in _PACKAGES[needs]:
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            raise ImportError(f"{purpose} needs {package}: pip install 'packmul[{needs}]'")
    return importlib.import_module(module)


def import_after(theirs: str, ours: str) -> None:
    """Import `ours` as soon as anyone has imported `theirs`, so that it can register there."""
    if theirs in sys.modules:
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _Watcher(theirs, ours))


def replace_everywhere(theirs: Callable[..., object], ours: Callable[..., object]) -> None:
    """For a function that modules may already have imported by its name."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get(theirs.__name__) is theirs:
            names[theirs.__name__] = ours


class _Watcher(MetaPathFinder):
    """wrapt has such a hook, but imports asyncio, which would add a quarter to our own import."""

    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs, self._ours = theirs, ours
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._theirs or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._theirs:
                    importlib.import_module(self._ours)

            spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec
