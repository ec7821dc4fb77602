"""What `verify` needs of an array library. The base class serves whatever speaks DLPack, and NumPy has its own."""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.installed import FRAMEWORKS, part_of
from ulprit.frontends.numpy import reference
from ulprit.frontends.recorded import Inputs, Request, named_leaves
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.kernel import Definition
from ulprit.judging.shadow.recording import Recording
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model, Noise

Flat: TypeAlias = Callable[..., list[Any]]  # a function that returns a flat list of arrays
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Chosen: references from a function, and items of a container, in which modules are looked for.
DEEPEST, WIDEST = 5, 100
OF_ONE_FRAMEWORK = "gradients need a kernel and a reference that are both in PyTorch, or both in JAX"


class Framework:
    has_strides = False
    code = CodeUnderTest()  # what its compiler may do to a kernel

    def owns(self, value: object) -> bool:
        return hasattr(value, "__dlpack__")

    def read(self, array: Any) -> Array:
        """A copy on the host."""
        on_host = array.__dlpack_device__()[0] == 1
        return np.array(np.from_dlpack(array) if on_host else array.get() if hasattr(array, "get") else _fetched(array))

    def new(self, values: Array, like: Any) -> Any:
        """On the device of `like`, if that is one of this framework's."""
        library = sys.modules[type(like).__module__.partition(".")[0]]
        space = like.__array_namespace__() if hasattr(like, "__array_namespace__") else library
        if hasattr(space, "asarray"):
            return space.asarray(values.copy())
        raise NoJudgement(f"new arrays of the type {type(like).__name__} cannot be made")

    def strides(self, array: Any) -> tuple[int, ...]:
        """In elements."""
        raise NotImplementedError

    def view(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        raise NotImplementedError

    def shares(self, first: Any, second: Any) -> bool:
        return first is second

    def device(self, array: Any) -> str:
        return str(getattr(array, "device", "cpu"))

    def unwatched(self) -> AbstractContextManager[Any]:
        """Around ulprit's own use of the framework, which a running check must not count."""
        return nullcontext()

    def as_held(self, values: Array) -> Array:
        """In the nearest dtype that it can hold."""
        return values

    def marking_new_memory(self) -> AbstractContextManager[Any]:
        """Around a kernel: what it allocates without writing holds NaN."""
        return nullcontext()

    def with_gradients(self, function: Flat, upstream: Upstream, weights: Sequence[Any] = ()) -> Flat:
        """Its results, and then the gradients of its real arguments and of the weights."""
        raise UsageError(OF_ONE_FRAMEWORK)

    def weights(self, function: object) -> dict[str, Any]:
        """A module's trainable ones, by name."""
        return {}

    def constants_among(self, arrays: dict[str, Any]) -> list[str]:
        """Those that the caller has shown to need no gradient."""
        return []

    def has_state(self, value: object) -> bool:
        return False

    def arrays_of(self, module: Any) -> list[Any]:
        return []

    def keeping_state(self, module: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def count_other_leaves(self, results: Sequence[Any], known: Sequence[Any]) -> int:
        """How many arrays would get a gradient from these results, besides the known ones."""
        return 0

    def recorded(self, request: Request) -> Recording:
        raise NotImplementedError

    def fitted(self, inputs: Inputs, modules: Sequence[Any]) -> Inputs | None:
        """In the dtype and on the device that these modules work in, if they tell."""
        return None

    def state(self, function: Flat, args: Sequence[Any]) -> Definition:
        """Raises if the function is not written for this framework. This one cannot see its steps."""

        def on_host(*values: Any) -> list[Array]:
            pairs = zip(values, args, strict=True)
            results = function(
                *(self.new(self.as_held(value), like) if self.owns(like) else value for value, like in pairs)
            )
            return [to_host(each) for each in results]

        evaluate = partial(reference.evaluate_whole, on_host, [to_host(each, keep=True) for each in args])
        evaluate(Noise(Model(), 0))
        return Definition(evaluate)


def _fetched(array: Any) -> Array:
    return np.from_dlpack(array, device="cpu")


class NumPy(Framework):
    has_strides = True

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def read(self, array: Any) -> Array:
        return np.array(array)

    def new(self, values: Array, like: Any) -> Any:
        return values.copy()

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(abs(stride) // array.itemsize for stride in array.strides)

    def view(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        in_bytes = [stride * flat.itemsize for stride in strides]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset * flat.itemsize, in_bytes)

    def shares(self, first: Any, second: Any) -> bool:
        return isinstance(first, np.ndarray) and np.may_share_memory(first, second)

    def state(self, function: Flat, args: Sequence[Any]) -> Definition:
        def in_numpy(*values: Any) -> list[Any]:
            results = function(*values)
            if any(framework_of(each) not in (None, self) for each in results):
                raise TypeError("the reference is not written in NumPy")
            return results

        evaluate = partial(reference.evaluate, in_numpy, list(args))
        evaluate(Noise(Model(), 0))
        return Definition(evaluate)


NUMPY, DLPACK = NumPy(), Framework()


def loaded() -> list[Framework]:
    """Only frameworks that the program has imported can be meant."""
    return [part_of(name, "arrays").FRAMEWORK for name in FRAMEWORKS if name in sys.modules]


def framework_of(value: object) -> Framework | None:
    if isinstance(value, reference.Jittered | int | float | complex | str | np.generic):
        return None
    return next((each for each in (NUMPY, *loaded(), DLPACK) if each.owns(value)), None)


def to_host(value: Any, keep: bool = False) -> Any:
    """With `keep`, what is no array stays as it is."""
    if (framework := framework_of(value)) is None:
        return value if keep else np.asarray(value)
    with framework.unwatched():
        return framework.read(value)


def flattened(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return flattened([value[key] for key in sorted(value, key=str)])
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flattened(item)]
    return [] if value is None else [value]


def with_items(like: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A tokenizer's mapping also gives its items as attributes, so it keeps its type."""
    if isinstance(like, dict) or not isinstance(like, MutableMapping):
        return items
    (same := copy.copy(like)).update(items)
    return same


def converted(value: Any, target: Framework | None = None, change: Callable[[Array], Array] = np.asarray) -> Any:
    """A changed copy of each array in it, by default in that array's own framework."""
    if isinstance(value, Mapping):
        return with_items(value, {name: converted(item, target, change) for name, item in value.items()})
    if isinstance(value, list | tuple) and any(map(framework_of, flattened(value))):
        return (list if isinstance(value, list) else tuple)(converted(item, target, change) for item in value)
    if (own := framework_of(value)) is None:
        return value
    with (target or own).unwatched():
        return (target or own).new(change(to_host(value)), value)


def stated(
    function: Flat, args: Sequence[Any], upstream: Upstream | None = None, weights: Sequence[Any] = ()
) -> Definition:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most come from the attempts that fail
        return _stated(function, args, upstream, weights)


def _stated(function: Flat, args: Sequence[Any], upstream: Upstream | None, weights: Sequence[Any]) -> Definition:
    """Tries the arguments' own framework, then the others, and last of all takes the function as one opaque step."""
    own = next(filter(None, map(framework_of, flattened(args))), NUMPY)
    errors: list[Exception] = []
    for framework in [own] if upstream else dict.fromkeys([own, NUMPY, *loaded()]):
        try:
            if framework is not DLPACK:
                flat = framework.with_gradients(function, upstream, weights) if upstream else function
                return framework.state(flat, converted(list(args), framework))
        except (NoJudgement, UsageError):
            raise
        except Exception as error:
            errors.append(error)
    if upstream is None:
        return Framework.state(own, function, args)
    if not _takes(partial(own.state, function, converted(list(args), own))) and _takes(partial(stated, function, args)):
        raise UsageError(OF_ONE_FRAMEWORK) from errors[-1]
    raise errors[-1]


def _takes(state: Callable[[], Definition]) -> bool:
    with suppress(Exception):
        return bool(state())
    return False


def _named_by(value: object) -> list[object]:
    """A function's closure, defaults and the globals that it uses, a container's items, or an object's attributes."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        found, defaults = inspect.getclosurevars(value), [*(value.__defaults__ or ()), value.__kwdefaults__]
        return [*found.nonlocals.values(), *found.globals.values(), *defaults]
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, WIDEST))
    if isinstance(value, ModuleType | type) or not type(value).__dictoffset__:
        return []
    return list(vars(value).values())


def arrays_named_by(function: object) -> list[tuple[str, Any]]:
    """Those in the variables of a function, like the `params` that it closes over."""
    with suppress(Exception):  # a variable that is still unset, or a container that holds itself
        if isinstance(function, partial):
            own = [*named_leaves("params", function.args[0] if len(function.args) == 1 else function.args)]
            return [*own, *(each for item in function.keywords.items() for each in named_leaves(*item))]
        if isinstance(function := inspect.unwrap(function), FunctionType):  # type: ignore[arg-type]
            found = inspect.getclosurevars(function)
            return [each for item in {**found.globals, **found.nonlocals}.items() for each in named_leaves(*item)]
    return []


def with_state(functions: Sequence[object]) -> list[tuple[Framework, object]]:
    frameworks, seen, found = loaded(), dict[int, object](), []
    for _ in range(DEEPEST):
        fresh = {id(each): each for each in functions if id(each) not in seen}
        seen, functions = seen | fresh, []
        for each in fresh.values():
            with suppress(Exception):  # a variable that is still unset, a dead proxy, or any object's own hooks
                if owners := [own for own in frameworks if own.has_state(each)]:
                    found.append((owners[0], each))
                elif len(functions) < WIDEST**2:
                    functions += _named_by(each)
    return found


@contextmanager
def keeping_state(*functions: object) -> Iterator[None]:
    """Trials must not stay in a module's running statistics."""
    with ExitStack() as stack:
        for framework, module in with_state(functions):
            stack.enter_context(framework.keeping_state(module))
        yield


def is_a_statistic(name: str) -> bool:
    """Of a norm in a state dict. As in a module, what is written to it is not judged."""
    return name.removesuffix("']").endswith(STATISTICS)
