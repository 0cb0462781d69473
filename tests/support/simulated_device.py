"""A second kind of device for a machine that has none. Its tensors compute on the CPU, but will not mix with the CPU's.

Importing this changes torch for the whole process.
"""

import os

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NAME, aten = "simulated", torch.ops.aten
# As on CUDA, these may be given indices or a source that lie on the CPU.
TAKE_CPU_TENSORS = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class DeviceModule(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def set_device(self, device):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local, device):
        with torch.inference_mode(False):
            layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
            tensor = torch.Tensor._make_wrapper_subclass(cls, local.shape, device=device, **layout)
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["local"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *_):
        return Remote(parts["local"], device)

    def __repr__(self):
        return f"{self.local} on {self.device}"

    def tolist(self):
        return self.local.tolist()

    def data_ptr(self):
        return self.local.data_ptr()


def dispatch(operation, args, kwargs):
    leaves = pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    asked = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), None)
    homes = {tensor.device for tensor in tensors if isinstance(tensor, Remote)}
    if not homes and (asked is None or asked.type != NAME):
        return operation(*args, **kwargs)
    if operation.overloadpacket is aten.to:  # Under inference_mode, composite operations arrive whole.
        wanted = [*args[1:], *kwargs.values()]
        like = tensors[-1]
        dtype = next((one for one in wanted if isinstance(one, torch.dtype)), like.dtype)
        return dispatch(aten._to_copy.default, args[:1], {"device": asked or like.device, "dtype": dtype})
    if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with Simulation():
            return operation.decompose(*args, **kwargs)
    strangers = [one for one in tensors if not isinstance(one, Remote) and one.ndim]
    is_mixed = len(homes) > 1 or (homes and strangers and operation.overloadpacket not in TAKE_CPU_TENSORS)
    if is_mixed and operation.overloadpacket is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")

    def localise(leaf):
        is_ours = isinstance(leaf, torch.device) and leaf.type == NAME
        return leaf.local if isinstance(leaf, Remote) else torch.device("cpu") if is_ours else leaf

    local_args, local_kwargs = pytree.tree_map(localise, (args, kwargs))
    with torch.inference_mode(False), torch.no_grad():
        results = operation(*local_args, **local_kwargs)
    home, changed = asked or homes.pop(), {id(localise(one)): one for one in tensors if operation._schema.is_mutable}

    def wrap(result):
        if id(result) in changed:
            return changed[id(result)]
        return Remote(result, torch.device(NAME, home.index or 0)) if home.type == NAME else result

    return pytree.tree_map_only(torch.Tensor, wrap, results)


class Simulation(TorchDispatchMode):
    """Catches the operations that make a tensor on the device out of nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
AUTOCAST = torch.library.Library("_", "IMPL")  # It is accepted, and casts nothing.
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)  # A mode belongs to one thread.
torch.accelerator.empty_cache = lambda: None
os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO")
