"""An accelerator for machines that have none. Importing it patches torch permanently, so use a subprocess.

Its tensors are CPU tensors in a wrapper whose device is "sim:0". As on CUDA, an operation raises if it mixes them with
tensors or generators of the CPU, and NumPy cannot read them. Train on it with `accelerator="sim"`.
"""

import pytorch_lightning as pl
import torch
import torch._dynamo
from pytorch_lightning.accelerators import AcceleratorRegistry, CPUAccelerator
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from pytorch_tabular.config import TrainerConfig
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "sim"
aten = torch.ops.aten
CPU_INDEX_OPERATIONS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
CPUGenerator = torch.Generator
device_generators = {}


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        with torch.inference_mode(cpu_tensor.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=DEVICE, **layout
            )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    # With these two, `Module.to` swaps parameters in place, as it does for a real device.
    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["cpu_tensor"])

    def __reduce_ex__(self, protocol):
        return rebuild_device_tensor, (self.detach().cpu(), isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo):
        return rebuild_device_tensor(self.detach().cpu(), isinstance(self, torch.nn.Parameter))

    def __repr__(self):
        return f"{self.cpu_tensor} on {DEVICE}"

    def __format__(self, spec):
        return format(self.cpu_tensor, spec)

    def tolist(self):
        return self.cpu_tensor.tolist()

    def numpy(self, **_):
        raise TypeError(f"NumPy cannot read a tensor on {DEVICE}.")


def rebuild_device_tensor(values, is_parameter):
    """Unpickles a device tensor. Tests search for this function's name to detect such tensors in a pickle."""
    return torch.nn.Parameter(DeviceTensor(values)) if is_parameter else DeviceTensor(values)


def check_devices(operation, args, leaves, is_output_on_device):
    for generator in (leaf for leaf in leaves if isinstance(leaf, CPUGenerator)):
        if (generator._cdata in device_generators) != is_output_on_device:
            raise RuntimeError(f"{operation} got a generator of another device.")
    if operation.overloadpacket in CPU_INDEX_OPERATIONS and isinstance(args[0], DeviceTensor):
        leaves = [args[0], *args[2:3]]
    device_flags = {isinstance(leaf, DeviceTensor) for leaf in leaves if requires_matching_device(leaf)}
    if len(device_flags) > 1 and operation is not aten.copy_.default:
        raise RuntimeError(f"{operation} got tensors of two devices.")


def requires_matching_device(value):
    """A CPU scalar is a valid operand on any device."""
    return isinstance(value, DeviceTensor) or (isinstance(value, torch.Tensor) and value.ndim > 0)


def dispatch(operation, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    wrappers = {id(leaf.cpu_tensor): leaf for leaf in leaves if isinstance(leaf, DeviceTensor)}
    destination = kwargs.get("device")
    is_output_on_device = destination.type == NAME if destination else bool(wrappers)
    uses_device = is_output_on_device or bool(wrappers)
    if uses_device and operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with DeviceDispatchMode():
            return operation.decompose(*args, **kwargs)
    check_devices(operation, args, leaves, is_output_on_device)
    if not uses_device:
        return operation(*args, **kwargs)

    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    if destination:
        cpu_kwargs["device"] = torch.device("cpu")
    with torch._C._DisableAutocast():
        result = operation(*cpu_args, **cpu_kwargs)
    is_copy_to_cpu = operation is aten.copy_.default and not isinstance(args[0], DeviceTensor)
    if is_copy_to_cpu or not is_output_on_device:
        return result
    result = tree_map_only(torch.Tensor, lambda x: wrappers[id(x)] if id(x) in wrappers else DeviceTensor(x), result)
    if torch.Tag.inplace_view in operation.tags or (operation.is_view and isinstance(result, DeviceTensor)):
        return return_and_correct_aliasing(operation, args, kwargs, result)
    return result


class DeviceDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


class PythonValueMode(TorchFunctionMode):
    """Converts lists and numbers to CPU tensors first, because torch would bypass the dispatcher for them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")).startswith(NAME):
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function.__name__ in ("__getitem__", "__setitem__") and isinstance(args[0], DeviceTensor):
            tensor, index, *values = args
            index = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in index)
            values = [value if torch.is_tensor(value) else torch.tensor(value, dtype=tensor.dtype) for value in values]
            args = (tensor, index, *values)
        return function(*args, **kwargs)


class GeneratorType(type):
    def __call__(cls, device="cpu"):
        generator = CPUGenerator()
        if torch.device(device).type == NAME:
            device_generators[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, value):
        return isinstance(value, CPUGenerator)


class Accelerator(CPUAccelerator):
    @staticmethod
    def name():
        return NAME

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE]

    def setup_device(self, device):
        pass


def choose_strategy(connector, original=_AcceleratorConnector._choose_strategy):
    return pl.strategies.SingleDeviceStrategy(DEVICE) if connector._accelerator_flag == NAME else original(connector)


torch.Generator = GeneratorType("Generator", (), {})
torch.autograd.set_multithreading_enabled(False)
torch.serialization.add_safe_globals([rebuild_device_tensor])
AcceleratorRegistry.register(NAME, Accelerator)
_AcceleratorConnector._choose_strategy = choose_strategy
TrainerConfig.__dataclass_fields__["accelerator"].metadata["choices"].append(NAME)
DeviceDispatchMode().__enter__()
PythonValueMode().__enter__()
