"""A second device in the host's memory, which refuses what a GPU would: tensors left behind."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU, HOST = torch.device("cuda"), torch.device("cpu")
CROSSING = {"copy_", "__setitem__", "_has_compatible_shallow_copy_type", "__set__"}
READING = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "unique", "nonzero"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(tensor).untyped_storage()  # it may be inside a vmap


def is_on_gpu(tensor):
    return getattr(_storage(tensor), "is_pretended", False)


def _is_gpu(value):
    return isinstance(value, torch.device | str) and str(value) in ("cuda", "cuda:0")


def _waits(name, args, kwargs, tensors, to_gpu):
    if name in READING:
        return is_on_gpu(args[0])
    if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        masks = [x for x in indices if isinstance(x, Tensor) and x.dtype == torch.bool]
        return (
            masks or any(isinstance(x, list) for x in indices) or not all(map(is_on_gpu, tensors))
        )
    if name == "tensor":
        return to_gpu
    crosses = name in ("to", "cpu", "copy_") and len({to_gpu, *map(is_on_gpu, tensors)}) > 1
    return crosses and not kwargs.get("non_blocking")


class PretendedGpu(TorchFunctionMode):
    """Each storage is marked with where it is supposed to be."""

    def __init__(self):
        super().__init__()
        self.waits = []  # the calls for which a GPU would have to finish all that it was given

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if stand_ins := [kind for kind in types if not issubclass(kind, Tensor)]:
            with self:
                return stand_ins[0].__torch_function__(function, types, args, kwargs)
        name, leaves = function.__name__, tree_leaves([args, kwargs or {}])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if function == Tensor.device.__get__:
            return GPU if is_on_gpu(args[0]) else function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs or {})
        if name in ("numpy", "__array__"):
            assert not is_on_gpu(args[0]), "NumPy was given a GPU's tensor"

        is_moved = name == "cpu" or any(_is_gpu(x) or isinstance(x, torch.device) for x in leaves)
        to_gpu = any(map(_is_gpu, leaves)) if is_moved else any(map(is_on_gpu, tensors))
        if _waits(name, args, kwargs or {}, tensors, to_gpu):
            self.waits.append(name)
        if name == "__getitem__" and is_on_gpu(args[0]):
            tensors = []  # indices may be on the host
        if not is_moved and name not in CROSSING:
            places = {is_on_gpu(tensor) for tensor in tensors if tensor.dim()}
            assert len(places) < 2, f"{name} was given tensors on two devices"

        args, kwargs = tree_map(lambda x: HOST if _is_gpu(x) else x, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if is_moved and tensors and isinstance(result, Tensor) and is_on_gpu(tensors[0]) != to_gpu:
            result = result.clone()
        if to_gpu and name not in CROSSING:
            for tensor in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
                _storage(tensor).is_pretended = True
        return result
