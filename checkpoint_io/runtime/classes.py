"""Classes that are derived at run time, so that a public class needs no framework to exist."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

_DERIVED = "_derived_classes"  # Kept on the class, so that they are freed along with it.


class _Unannounced:
    """As a first base, it keeps a user's `__init_subclass__` from seeing a class of ours."""

    def __init_subclass__(cls) -> None:
        pass


def with_base(cls: type, base: type) -> type:
    """A subclass of `cls`, under the same name, that also derives from `base`.

    An instance then passes for the framework's class, as it must where the framework checks.
    """
    declared: type = vars(cls).get("_declared_class", cls)
    if issubclass(declared, base):
        return declared
    if _DERIVED not in vars(declared):
        setattr(declared, _DERIVED, {})
    derived: dict[type, type] = vars(declared)[_DERIVED]
    return derived.get(base) or derived.setdefault(base, _derive(declared, base))


def _derive(cls: type, base: type) -> type:
    def __reduce_ex__(self: object, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot look this class up by name, so it gets the two that make it."""
        return _new_instance, (cls, base), *object.__reduce_ex__(self, 2)[2:]

    members = {"_declared_class": cls, "__reduce_ex__": __reduce_ex__}
    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases = _Unannounced, cls, base
    return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(members))


def _new_instance(cls: type, base: type) -> object:
    return object.__new__(with_base(cls, base))


def with_methods(obj: object, base: type, **members: Callable[..., object] | None) -> Any:
    """An object that shares the attributes of `obj`, with `members` in place of those of `base`.

    What the class of `obj` overrides still comes first, and reaches the members through `super`.
    """
    cls = type(base.__name__, (base,), members)
    if type(obj) is not base:
        cls = types.new_class(type(obj).__name__, (type(obj), cls))
    shared: object = object.__new__(cls)
    object.__setattr__(shared, "__dict__", vars(obj))
    return shared
