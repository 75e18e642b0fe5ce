"""Imports the project's modules from this worktree where an editable install points at the user's checkout."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

CHECKOUT = os.environ.get("GBFLEET_CHECKOUT", "")
WORKTREE = os.environ.get("GBFLEET_WORKTREE", "")


def is_inside(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(os.path.realpath(directory) + os.sep)


def redirect_path(path: str) -> str:
    """Returns the worktree's counterpart of a path in the checkout. Installed packages stay where they are."""
    resolved = os.path.realpath(path)
    prefixes = [
        prefix
        for prefix in (sys.prefix, sys.base_prefix)
        if not is_inside(CHECKOUT, prefix)
    ]
    is_exempt = any(
        is_inside(resolved, directory) for directory in (WORKTREE, *prefixes)
    )
    if is_exempt or not is_inside(resolved, CHECKOUT):
        return path
    return os.path.normpath(os.path.join(WORKTREE, os.path.relpath(resolved, CHECKOUT)))


class RedirectingFinder:
    """Wraps the import hook of an editable install, which maps module names to files."""

    def __init__(self, finder: object) -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._finder, name)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        find_original = getattr(self._finder, "find_spec", None)
        spec: ModuleSpec | None = (
            find_original(name, path, target) if find_original else None
        )
        if (
            spec is None
            or not spec.has_location
            or not spec.origin
            or redirect_path(spec.origin) == spec.origin
        ):
            return spec
        from importlib.util import spec_from_file_location

        origin = redirect_path(spec.origin)
        return spec_from_file_location(name, origin) if os.path.exists(origin) else None


def run_shadowed_hook() -> None:
    """Runs the `sitecustomize` that Python would have imported without this one."""
    own_directory = os.path.dirname(__file__)
    spec = PathFinder.find_spec(
        "sitecustomize", [path for path in sys.path if path != own_directory]
    )
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if CHECKOUT and WORKTREE:
    sys.path[:] = [
        redirect_path(path) if os.path.isabs(path) else path for path in sys.path
    ]
    for index, installed in enumerate(sys.meta_path):
        if not getattr(installed, "__module__", "").startswith(
            ("_frozen_importlib", "importlib")
        ):
            sys.meta_path[index] = RedirectingFinder(installed)
run_shadowed_hook()
