"""A stand-in for an Apple GPU. Its tensors are the CPU's, and it refuses what MPS refuses."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MPS = torch.device("mps")
_PROPERTIES = {Tensor.device.__get__: MPS, Tensor.is_cpu.__get__: False, Tensor.is_mps.__get__: True}
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "expand_as", "view_as"}


def is_on_gpu(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "is_on_gpu", False)


def _put_on_gpu(result):
    for one in tree_leaves(result):
        if isinstance(one, Tensor):
            if one.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            one.untyped_storage().is_on_gpu = True
    return result


def _moved(tensor, *arguments, **keywords):
    copy = keywords.pop("copy", False)
    if arguments and isinstance(arguments[0], Tensor):
        arguments = MPS if is_on_gpu(arguments[0]) else arguments[0].device, arguments[0].dtype
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **keywords)
    if device is not None and device.type == "meta":
        return tensor.to(device)
    goes_to_gpu = is_on_gpu(tensor) if device is None else device.type == "mps"
    result = tensor.to(dtype or tensor.dtype, copy=copy or goes_to_gpu != is_on_gpu(tensor))
    return _put_on_gpu(result) if goes_to_gpu else result


class _AppleGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if function in _PROPERTIES and is_on_gpu(arguments[0]):
            return _PROPERTIES[function]
        if function in (Tensor.to, Tensor.cpu):
            return _moved(*arguments, **keywords) if function is Tensor.to else _moved(arguments[0], "cpu")
        if function is torch.device or name == "_parse_to":
            return function(*arguments, **keywords)
        if (device := keywords.get("device")) is not None:
            if torch.device(device).type != "mps":
                return function(*arguments, **keywords)
            made = function(*arguments, **keywords | {"device": "cpu"})
            return _put_on_gpu(made.clone() if function is torch.as_tensor else made)
        read = arguments[:1] if name == "__deepcopy__" else (arguments, keywords)
        if name == "__setitem__" and isinstance(arguments[1], int | slice):
            return function(*arguments)  # a copy, which may cross devices
        inputs = [one for one in tree_leaves(read) if isinstance(one, Tensor)]
        if name in _ACROSS_DEVICES or not any(map(is_on_gpu, inputs)):
            return function(*arguments, **keywords)
        self._check(function, name, inputs, arguments, keywords)
        result = function(*arguments, **keywords)
        return result if name in ("tolist", "item") else _put_on_gpu(result)

    @staticmethod
    def _check(function, name, inputs, arguments, keywords):
        if name in ("numpy", "__array__"):
            raise TypeError("numpy cannot read a GPU's tensor")
        if name in ("__getitem__", "__setitem__") and is_on_gpu(arguments[0]):
            inputs = [one for one in arguments[2:] if isinstance(one, Tensor) and isinstance(arguments[1], Tensor)]
        if any(one.ndim and not is_on_gpu(one) for one in inputs):
            raise RuntimeError(f"{name} got tensors on two devices")
        if function is F.scaled_dot_product_attention and keywords.get("dropout_p", [*arguments, 0, 0][4]):
            raise NotImplementedError("fused attention on MPS has no dropout")


@contextmanager
def apple_gpu():
    """Only this thread sees it, so work without background workers."""
    state = torch.zeros(1, dtype=torch.uint8)
    replaced = {
        "torch.backends.mps.is_available": True,
        "torch.accelerator.synchronize": None,
        "torch.mps.driver_allocated_memory": 0,
        "torch.mps.get_rng_state": state,
        "torch.mps.set_rng_state": None,
        "torch.mps.manual_seed": None,
        "torch.Event": mock.Mock(),
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, return_value=value))
        stack.enter_context(_AppleGpu())
        yield
