"""The `Training` protocol for Paddle."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from onward.backends.paddle import tensors
from onward.backends.protocol import Kind, Tensor
from onward.errors import CheckpointError, OnwardError, listed

DECAY_KEYS: tuple[str, ...] = ("weight_decay", "lamb_weight_decay")

_KINDS: tuple[tuple[type, Kind], ...] = (
    (paddle.nn.Layer, "model"),
    (paddle.optimizer.Optimizer, "optimizer"),
    (LRScheduler, "scheduler"),
)
# A stored key in "state". It holds what a wrapper's `state_dict` adds to the inner optimizer's.
_WRAPPER = "onward.wrapper"


def kind(obj: Any) -> Kind | None:
    found = next((name for base, name in _KINDS if isinstance(obj, base)), None)
    return found or ("optimizer" if _is_wrapper(obj) else None)


def _is_wrapper(obj: Any) -> bool:
    """Whether an object of another class stands in for the optimizer that it holds.

    Fleet's wrappers, which have `_inner_opt`, save state that their inner optimizer does not have.
    """
    try:
        methods = ("step", "clear_grad", "state_dict", "set_state_dict")
        is_alike = all(callable(getattr(obj, name, None)) for name in methods)
        return is_alike and len(_held(obj)) == 1 and not hasattr(obj, "_inner_opt")
    except Exception:  # `obj` may be anything, with a `__getattr__` that raises anything.
        return False


def _held(obj: Any) -> list[Any]:
    return [value for value in vars(obj).values() if kind(value) == "optimizer"]


def inner_optimizers(optimizer: Any) -> list[Any]:
    return [each for held in _held(optimizer) for each in (held, *inner_optimizers(held))]


def _unwrapped(optimizer: Any) -> Any:
    is_bare = isinstance(optimizer, paddle.optimizer.Optimizer)
    return optimizer if is_bare else _unwrapped(_held(optimizer)[0])


def bare(model: Any) -> Any:
    """The model inside any `DataParallel` wrapper."""
    return model._layers if isinstance(model, paddle.DataParallel) else model


def state(obj: Any) -> dict[Any, Any]:
    if kind(obj) == "optimizer":
        content = _optimizer_state(inner := _unwrapped(obj))
        if obj is not inner:
            with _left_out(inner):
                if own := obj.state_dict():
                    content["state"][_WRAPPER] = own
        return content
    if kind(obj) == "scheduler":
        position = obj.state_dict()
        # `state_dict` leaves out numbers that change, such as the cycle of a cosine with restarts.
        numbers = {k: v for k, v in vars(obj).items() if type(v) in (int, float)}
        numbers = {k: v for k, v in numbers.items() if k not in position and k != "base_lr"}
        content = {"base_lr": getattr(obj, "base_lr", None), "position": position, "more": numbers}
        held = {name: state(each) for name, each in _inner_schedulers(obj).items()}
        return {**content, "inner": held} if held else content
    return dict(bare(obj).state_dict())


def load(obj: Any, state: dict[Any, Any]) -> None:
    if kind(obj) == "optimizer":
        if "param_groups" not in state:  # Format 1 has a wrapper's plain `state_dict`.
            obj.set_state_dict(state)
            return
        if _WRAPPER in state["state"]:
            with _left_out(_unwrapped(obj)):
                obj.set_state_dict(state["state"].pop(_WRAPPER))
        _load_optimizer(_unwrapped(obj), state)
    elif kind(obj) == "scheduler":
        obj.set_state_dict(state["position"])
        vars(obj).update(state["more"])
        for name, inner in state.get("inner", {}).items():
            load(_inner_schedulers(obj)[name], inner)
    else:
        current = bare(obj).state_dict()
        if reshaped := [
            key for key in state if tuple(current[key].shape) != tuple(state[key].shape)
        ]:
            raise ValueError(f"{listed(reshaped)} had another shape")
        tensors.assign([current[key] for key in state], list(state.values()))


@contextmanager
def _left_out(optimizer: Any) -> Iterator[None]:
    """Hide an optimizer's state from its wrapper, which would pass on Paddle's generated names."""
    vars(optimizer).update(state_dict=dict, set_state_dict=lambda state: None)
    try:
        yield
    finally:
        del optimizer.state_dict, optimizer.set_state_dict


def _inner_schedulers(scheduler: Any) -> dict[str, Any]:
    """The schedulers that a warm-up or a sequence holds, by their attributes' names."""
    found: dict[str, Any] = {}
    for name, value in vars(scheduler).items():
        is_several = isinstance(value, list | tuple)
        items = {f"{name}.{i}": x for i, x in enumerate(value)} if is_several else {name: value}
        found |= {key: item for key, item in items.items() if isinstance(item, LRScheduler)}
    return found


def _optimizer_state(optimizer: Any) -> dict[Any, Any]:
    """The optimizer's state, keyed by each parameter's position.

    Paddle's own keys are generated names such as `linear_0.w_0`, which differ between processes.
    """
    if hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "_inner_opt"):
        raise CheckpointError(
            f"{type(optimizer).__name__} wraps another optimizer, and Paddle gives no way to save "
            "all its state. Use the inner one alone."
        )
    moments: dict[Any, Any] = {}
    for number, parameter in enumerate(optimized(optimizer)):
        master = optimizer._master_weights.get(parameter.name)
        owner = parameter if master is None else master
        found = {
            name: by_owner[owner.name]
            for name, by_owner in sorted(optimizer._accumulators.items())
            if owner.name in by_owner
        }
        if found or master is not None:
            moments[number] = found if master is None else {**found, "master": master}
    rate = optimizer._learning_rate
    group: dict[str, Any] = {"params": list(range(len(optimized(optimizer))))}
    if isinstance(optimizer, paddle.optimizer.LBFGS):  # It has a history, and no accumulators.
        moments = {"history": dict(optimizer.state)} if optimizer.state else {}
    if isinstance(rate, LRScheduler):
        return {"state": moments, "param_groups": [group], "scheduler": state(rate)}
    return {"state": moments, "param_groups": [{**group, "lr": rate}]}


def _load_optimizer(optimizer: Any, saved: dict[Any, Any]) -> None:
    weights, group = optimized(optimizer), saved["param_groups"][0]
    if len(weights) != len(group["params"]):
        raise ValueError(f"it has {len(weights)} parameters, and {len(group['params'])} were saved")
    if isinstance(optimizer._learning_rate, LRScheduler):
        load(optimizer._learning_rate, saved["scheduler"])
    else:
        optimizer.set_lr(group["lr"])
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        optimizer.state.clear()
        optimizer.state.update(saved["state"].pop("history", {}))
    for number, moments in saved["state"].items():
        owner = weights[number]
        optimizer.helper = optimizer.helper or paddle.base.layer_helper.LayerHelper("optimizer")
        with paddle.no_grad():  # Paddle makes its accumulators at the first step. Make them now.
            optimizer._create_accumulators(
                paddle.base.default_main_program().global_block(), [owner]
            )
        if "master" in moments:
            owner = optimizer._master_weights[owner.name]
        targets = [
            owner if name == "master" else optimizer._accumulators[name][owner.name]
            for name in moments
        ]
        tensors.assign(targets, list(moments.values()))


def parameters(model: Any) -> dict[str, Tensor]:
    return dict(bare(model).named_parameters(remove_duplicate=False))


def layers(model: Any) -> dict[str, Any]:
    return dict(bare(model).named_sublayers(include_self=True))


def buffers(model: Any) -> list[Tensor]:
    # Paddle keeps batch norm's statistics as parameters that are not trained.
    untrained = [
        p for name, p in parameters(model).items() if name.endswith(("_mean", "_variance"))
    ]
    return [p for p in untrained if p.stop_gradient] + [
        buffer
        for layer in model.sublayers(include_self=True)
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistable_buffer_names_set
    ]


def statistics(model: Any) -> list[Tensor]:
    return [
        x
        for layer in model.sublayers(include_self=True)
        for name, x in (*layer._parameters.items(), *layer._buffers.items())
        if x is not None and name in ("_mean", "_variance") and x.stop_gradient
    ]


def buffers_of_layer(layer: Any) -> dict[str, tuple[Tensor | None, bool]]:
    left_out = layer._non_persistable_buffer_names_set
    return {name: (buffer, name not in left_out) for name, buffer in layer._buffers.items()}


def set_buffer(layer: Any, name: str, buffer: Tensor | None, persistent: bool) -> None:
    vars(layer).pop(name, None)  # A plain attribute would hide the buffer.
    layer.register_buffer(name, buffer, persistent)


def remove_buffer(layer: Any, name: str) -> None:
    delattr(layer, name)


def metric_state(layer: Any) -> dict[str, Any]:
    """Paddle's metrics are not layers."""
    return {}


def load_metric(layer: Any, state: dict[str, Any]) -> None:
    vars(layer).update(state)


def scheduler_in(optimizer: Any) -> Any:
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, LRScheduler) else None


def detached_scheduler(scheduler: Any) -> Any:
    return copy.deepcopy(scheduler)


def step_again(scheduler: Any) -> None:
    scheduler.last_epoch -= 1
    scheduler.step()


def optimized(optimizer: Any) -> list[Tensor]:
    optimizer = _unwrapped(optimizer)
    groups = optimizer._param_groups or optimizer._parameter_list
    return [
        p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])
    ]


def is_trainable(x: Tensor) -> bool:
    return not x.stop_gradient


def set_trainable(parameter: Tensor, trainable: bool) -> None:
    parameter.trainable = trainable


def gradient(parameter: Tensor) -> Tensor | None:
    return parameter._grad_ivar()


def new_gradient(parameter: Tensor) -> Tensor:
    return tensors.cast(parameter, tensors.dtype(parameter))


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        parameter.clear_gradient(False)
    else:
        parameter.grad = gradient
        parameter._unset_fake_empty()  # Otherwise Paddle may still take it for cleared.


def sparse_parts(gradient: Tensor) -> dict[str, Any]:
    rows = paddle.to_tensor(gradient.rows(), "int64", paddle.CPUPlace())
    return {"rows": rows, "values": gradient._get_tensor_from_selected_rows()}


def set_sparse_gradient(parameter: Tensor, parts: dict[str, Any]) -> None:
    """Only an embedding's backward pass can make a sparse gradient in Paddle, so run one."""
    trainable, parameter.trainable = parameter.trainable, True
    parameter.clear_gradient(False)
    rows, values = (parts[name].to(parameter.place) for name in ("rows", "values"))
    with paddle.enable_grad():
        paddle.nn.functional.embedding(rows, parameter, sparse=True).backward(values)
    parameter._unset_fake_empty()
    parameter.trainable = trainable


@contextmanager
def evaluating(models: Sequence[Any]) -> Iterator[None]:
    layers = [layer for model in models for layer in model.sublayers(include_self=True)]
    modes = [layer.training for layer in layers]
    tracer = paddle.base.framework._dygraph_tracer()
    traced = tracer._train_mode  # `eval` sets this too, for the whole process.
    try:
        for model in models:
            model.eval()
        with paddle.no_grad():
            yield
    finally:
        for layer, training in zip(layers, modes, strict=True):
            layer.training = training
        tracer._train_mode = traced


def rates(optimizer: Any) -> list[float]:
    return [float(_unwrapped(optimizer).get_lr())]


def set_lr(optimizer: Any, lr: float) -> None:
    optimizer = _unwrapped(optimizer)
    if isinstance(optimizer._learning_rate, LRScheduler):
        raise OnwardError(
            "This optimizer's rate is set by its LRScheduler. Give it a number as its "
            "`learning_rate`, or step the scheduler instead of calling `set_lr`."
        )
    optimizer.set_lr(float(lr))  # A group's own `learning_rate` multiplies this one.
