"""Recovers the constructor arguments of a layer, including those of a user's subclass."""

import inspect
from typing import Any

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ConstructorCall:
    """The arguments that a layer was created with. Not a container, so Keras does not track the layers in it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs


def get_constructor_arguments(layer: object, call: ConstructorCall) -> dict[str, Any]:
    """Returns the keyword arguments that recreate `layer`.

    The library's constructors store each argument in the attribute of the same name, so its current value is used.
    A subclass may transform or fix its parent's arguments, so it gets exactly the arguments of `call` again.
    """
    layer_class = type(layer)
    if layer_class.__init__.__module__.startswith("keras_align."):
        names = [*_get_parameter_names(layer_class.__init__), *call.kwargs]
        return {name: getattr(layer, name) if hasattr(layer, name) else call.kwargs[name] for name in names}
    # Positional arguments that a subclass forwards through `*args` take the names of its parents' parameters.
    constructors = [vars(parent)["__init__"] for parent in layer_class.__mro__ if "__init__" in vars(parent)]
    names = list(dict.fromkeys(name for constructor in constructors for name in _get_parameter_names(constructor)))
    return dict(zip(names, call.args, strict=False), **call.kwargs)


def accepts_argument(layer_class: type, name: str) -> bool:
    """Returns whether the constructor of `layer_class` accepts the keyword argument `name`."""
    parameters = inspect.signature(layer_class.__init__).parameters  # type: ignore[misc]
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _get_parameter_names(constructor: Any) -> list[str]:
    _, *parameters = inspect.signature(constructor).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC_KINDS]
