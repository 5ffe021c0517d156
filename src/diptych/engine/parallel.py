"""One model over several processes: replicated (DDP), or with its trained blocks sharded (FSDP2)."""

import atexit
import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diptych.distributed import current_world
from diptych.models.transformer import Transformer


class GradientAverage:
    """DDP for steps that call several modules, several times: only the last backward pass exchanges.

    The exchange overlaps that pass, and covers what the earlier ones have added up.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        replicated = [parameter for parameter in parameters if not is_sharded(parameter)]
        self._ddp = None
        if replicated and current_world().size > 1:
            self._ddp = DistributedDataParallel(_Holder(replicated), find_unused_parameters=True)

    def in_last_pass(self, output: Tensor) -> Tensor:
        return output if self._ddp is None else self._ddp(output)


class _Holder(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        # DDP prints a warning if it finds no unused parameter.
        self.held = nn.ParameterList([*parameters, nn.Parameter(parameters[0].new_zeros(1))])

    def forward(self, output: Tensor) -> Tensor:
        return output


def _own_blocks(module: nn.Module) -> Iterable[nn.Module]:
    return module.blocks if isinstance(module, Transformer) else ()


class Sharding:
    """Each process keeps a slice of every trained block, of its gradient and of its optimiser state.

    Locked blocks stay whole, so that a process can fill the feature cache without waiting for the others.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        enabled: bool,
        blocks_of: Callable[[nn.Module], Iterable[nn.Module]] = _own_blocks,
    ) -> None:
        """`blocks_of` gives the blocks that a module runs in turn, and nothing for any other module."""
        self._twins: list[tuple[nn.Module, str, nn.Module, nn.Module]] = []
        for parent in list(module.modules()) if enabled else ():
            for name, child in parent.named_children():
                if blocks := list(filter(_trains, blocks_of(child))):
                    self._twins.append((parent, name, child, _shard(child, blocks, device)))

    @classmethod
    def none(cls) -> "Sharding":
        return cls(nn.Module(), torch.device("cpu"), enabled=False)

    @property
    def is_active(self) -> bool:
        return bool(self._twins)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Stand plain, gathered blocks in for the sharded ones, for scoring and saving."""
        pairs = [pair for _, _, sharded, plain in self._twins for pair in _sharded_pairs(sharded, plain)]
        for parameter, twin in pairs:
            twin.data = parameter.detach().full_tensor()
        for parent, name, _, plain in self._twins:
            setattr(parent, name, plain)
        try:
            yield
        finally:
            for parent, name, sharded, _ in self._twins:
                setattr(parent, name, sharded)
            _empty_twins(pairs)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_slice(tensor: Tensor) -> Tensor:
    """The part that this process stores, as a plain tensor on the same memory."""
    sharded: Any = tensor
    return sharded.detach().to_local() if is_sharded(tensor) else tensor


def slice_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """This process's part of a whole tensor that belongs to `parameter`."""
    if not is_sharded(parameter) or whole.ndim == 0:
        return whole
    world = current_world()
    rows = -(-len(whole) // world.size)
    return whole[world.rank * rows : (world.rank + 1) * rows]


def _shard(transformer: nn.Module, blocks: list[nn.Module], device: torch.device) -> nn.Module:
    """Returns a plain twin, which shares the locked weights and has none of the sharded ones."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain = copy.deepcopy(transformer, {id(parameter): parameter for parameter in transformer.parameters()})
    mesh = init_device_mesh(device.type, (current_world().size,))
    # Torch's caches keep the mesh, which must let go of the process group before that is destroyed.
    atexit.register(getattr(mesh, "_pg_registry", {}).clear)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    # The root holds nothing itself. It lets the blocks share buffers and fetch ahead.
    locked = {parameter for parameter in transformer.parameters() if not is_sharded(parameter)}
    fully_shard(transformer, mesh=mesh, ignored_params=locked)
    _empty_twins(_sharded_pairs(transformer, plain))
    return plain


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _sharded_pairs(sharded: nn.Module, plain: nn.Module) -> list[tuple[Any, nn.Parameter]]:
    return [
        (parameter, plain.get_parameter(name))
        for name, parameter in sharded.named_parameters()
        if is_sharded(parameter)
    ]


def _empty_twins(pairs: list[tuple[Any, nn.Parameter]]) -> None:
    for _, twin in pairs:
        twin.data = twin.new_empty(0)
