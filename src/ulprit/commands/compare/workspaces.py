"""MATLAB's and Octave's files, and HDF5, which their newest formats are."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import h5py
import numpy as np
import scipy.io

from ulprit.commands.compare.reading import DEEPEST, TEXT, Contents, UnreadableError, require_size
from ulprit.numerics.formats import Array

GATHER = "is a MATLAB object, such as a gpuArray, whose values the file does not hold. Save gather(x) instead"


def _refuse(reason: str) -> NoReturn:
    raise UnreadableError(reason)


def mat_file(path: Path) -> Contents:
    with path.open("rb") as file:
        start = file.read(64)
    if h5py.is_hdf5(path):
        return hdf5_file(path)
    if start.startswith(b"Octave-1"):
        raise UnreadableError("it is in Octave's own binary format. Use save('-v7', ...)")
    if start.isascii() and b"\0" not in start and not start.startswith(b"MATLAB"):
        raise UnreadableError(f"it is text, as Octave saves by default, and {TEXT}")
    return _before_hdf5(path)


def _before_hdf5(path: Path) -> Contents:
    @cache
    def variable(name: str) -> Contents:
        """MATLAB stores whole numbers in a narrower type, and asking SciPy for the true one drops imaginary parts."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = dict(_leaves(scipy.io.loadmat(path, mat_dtype=True, variable_names=[name])[name], name))
        if any(each.category is getattr(np, "exceptions", np).ComplexWarning for each in caught):  # moved in NumPy 1.25
            stored = dict(_leaves(scipy.io.loadmat(path, variable_names=[name])[name], name))
            for key in (key for key, value in stored.items() if np.iscomplexobj(value)):
                found[key] = stored[key].astype(np.result_type(found[key], np.complex64))
        return {key: partial(_plain, key, value) for key, value in found.items()}

    contents: Contents = {}
    for name, shape, kind in _listed(path):
        require_size(
            shape,
            0 if kind == "sparse" else 1 if kind in ("logical", "int8", "uint8") else 4 if kind == "single" else 8,
        )
        if kind == "opaque":
            contents[name] = partial(_refuse, f"{name} {GATHER}")
        elif kind in ("struct", "cell"):
            contents |= variable(name)
        elif kind not in ("char", "function") and not name.startswith("__"):
            contents[name] = partial(lambda own: variable(own)[own](), name)
    return contents


def _listed(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """SciPy cannot list a file that holds an object, and loads it with its name inside."""
    try:
        return list(scipy.io.whosmat(path))
    except TypeError:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = {name: each for name, each in scipy.io.loadmat(path).items() if not name.startswith("__")}
    objects = {name for name, each in loaded.items() if isinstance(each, scipy.io.matlab.MatlabOpaque)}
    own_names = [loaded[name]["s0"][0].decode() if name == "None" else name for name in objects]
    return [(name, (), "opaque") for name in own_names] + [(name, (), "struct") for name in loaded.keys() - objects]


def _leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST:
        raise UnreadableError(f"it is nested more than {DEEPEST} levels deep")
    if isinstance(value, scipy.io.matlab.MatlabOpaque) or not value.dtype.hasobject:
        yield from [(name, value)] * (value.dtype.kind not in "US")
        return
    for at, item in enumerate(value.ravel("F"), 1):
        for field in value.dtype.names or ():
            yield from _leaves(item[field], f"{name}{f'({at})' * (value.size > 1)}.{field}", depth + 1)
        if value.dtype.names is None and item is not None:
            yield from _leaves(item, f"{name}{{{at}}}", depth + 1)


def _plain(name: str, value: Any) -> Array:
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        raise UnreadableError(f"{name} {GATHER}")
    require_size(value.shape, value.dtype.itemsize)
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def hdf5_file(path: Path) -> Contents:
    file, contents = h5py.File(path, "r"), dict[str, Callable[[], Array]]()

    def note(name: str, item: Any) -> None:
        is_matlab = "MATLAB_class" in item.attrs
        is_octave = "OCTAVE_NEW_FORMAT" in item.parent.attrs
        if isinstance(item, h5py.Dataset) and not name.startswith("#") and not (is_octave and name.endswith("/type")):
            own = (f"{name}/".replace("/value/", "/")[:-1] if is_octave else name).replace(
                "/", "." if is_matlab or is_octave else "/"
            )
            contents[own] = partial(_dataset, own, item, is_matlab or is_octave)

    file.visititems(note)
    return contents


def _dataset(name: str, dataset: Any, is_reversed: bool) -> Array:
    if "MATLAB_object_decode" in dataset.attrs:
        raise UnreadableError(f"{name} {GATHER}")
    if "MATLAB_sparse" in dataset.parent.attrs or dataset.external or dataset.is_virtual:
        raise UnreadableError(f"{name} is sparse, or its values lie in another file. Save it as a full array")
    require_size(dataset.shape, dataset.dtype.itemsize)
    values: Array = np.zeros((0, 0)) if dataset.attrs.get("MATLAB_empty") else np.asarray(dataset[()])
    if values.dtype.names in (("real", "imag"), ("r", "i")):
        parts, values = values, np.empty(values.shape, np.result_type(values.dtype[0], np.complex64))
        values.real, values.imag = (parts[each] for each in parts.dtype.names or ())
    values = values.astype(bool) if dataset.attrs.get("MATLAB_class") in (b"logical", "logical") else values
    return values.T if is_reversed else values
