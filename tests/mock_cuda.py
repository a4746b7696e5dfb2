"""Runs CUDA code without a GPU, on tensors that report a CUDA device and compute on the CPU.

    with mock_cuda() as gpu:
        train_small_model(device="cuda")
    assert gpu.count_calls("sync") < 10

The mock enforces CUDA's rules on mixing devices, pinned memory, autocast, graph capture and graph replay. It does not
reproduce CUDA's kernels, rounding or concurrency, and affects only the current process. Other threads may pin memory
and use existing GPU tensors, but cannot create them.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
HOST = torch.device("cpu")
COPY_OPERATORS = (aten.copy_, aten._to_copy)
HOST_INDEX_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
DYNAMIC_SHAPE_OPERATORS = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.bincount)
AUTOCAST_FUNCTIONS = (functional.conv2d, functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


class GpuCall(NamedTuple):
    """A request from the host to the GPU. View operators make none."""

    kind: str  # kernel, replay, upload, download (asynchronous) or sync
    name: str
    shapes: tuple = ()  # of the tensor arguments
    nbytes: int = 0  # of an upload
    is_blocking: bool = False  # true for a sync, and for an upload from pageable memory


class GpuTensor(torch.Tensor):
    """Its device is meta in C++, because autograd would query a real CUDA device for its streams."""

    device = torch.device("cuda", 0)
    is_cuda = True
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        tensor.host_tensor = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return (MockGpu.current or MockGpu()).__torch_dispatch__(operator, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"GpuTensor({self.host_tensor!r})"


class MockGpu(TorchDispatchMode):
    """Executes the operators on `GpuTensor`s, and records them in `calls`."""

    current = None

    def __init__(self, free_bytes=8 << 30):
        super().__init__()
        self.free_bytes = free_bytes  # reported by `mem_get_info`, and not enforced
        self.calls = []
        self.graphs = []  # the list of calls of each graph
        self.capturing_graph = None
        self.before_kernel = lambda operator, args: None  # a hook for fault injection
        self.pinned_storages = weakref.WeakSet()

    def count_calls(self, *kinds):
        return sum(call.kind in kinds for call in self.calls)

    @property
    def uploaded_bytes(self):
        return sum(call.nbytes for call in self.calls)

    def pin_tensor(self, tensor):
        pinned = tensor.clone()
        self.pinned_storages.add(pinned.untyped_storage())
        return pinned

    def is_pinned(self, tensor):
        return not isinstance(tensor, GpuTensor) and tensor.untyped_storage() in self.pinned_storages

    def record_sync(self, name):
        self.record_call(GpuCall("sync", name, is_blocking=True))

    def record_call(self, call):
        if self.capturing_graph is None:
            self.calls.append(call)
        elif call.is_blocking:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({call.name})")
        else:
            self.capturing_graph.calls.append(call)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        target = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), None)
        gpu_tensors = [leaf for leaf in leaves if isinstance(leaf, GpuTensor)]
        if target in (None, HOST) and not gpu_tensors:
            return operator(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:  # inference mode dispatches composite operators without decomposing them
                return operator.decompose(*args, **kwargs)
        to_host = target == HOST or (operator is aten.copy_.default and not isinstance(args[0], GpuTensor))
        if not operator.is_view:
            self.before_kernel(operator, args)
            self.record_call(self._classify_call(operator, args, kwargs, to_host))
        host_args, host_kwargs = tree_map(_unwrap_leaf, (args, kwargs))
        if self.capturing_graph is None or operator.is_view:
            result = operator(*host_args, **host_kwargs)
        else:
            result = self.capturing_graph.record_operator(operator, host_args, host_kwargs)
        if to_host:
            return result
        wrappers = {id(tensor.host_tensor): tensor for tensor in gpu_tensors if operator._schema.is_mutable}
        with torch.inference_mode(args[0].is_inference()) if operator.is_view else nullcontext():
            return tree_map(lambda x: wrappers.get(id(x), GpuTensor(x)) if isinstance(x, torch.Tensor) else x, result)

    def _classify_call(self, operator, args, kwargs, to_host):
        packet = operator.overloadpacket
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_copy = packet in COPY_OPERATORS
        host_tensors = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor) and (tensor.ndim or is_copy)]
        allows_host_tensors = is_copy or (packet in HOST_INDEX_OPERATORS and isinstance(args[0], GpuTensor))
        if (host_tensors and not allows_host_tensors) or any(isinstance(leaf, torch.Generator) for leaf in leaves):
            raise RuntimeError(f"{operator}: expected all tensors and generators to be on the same device")
        create_call = partial(GpuCall, name=packet.__name__, shapes=tuple(tuple(tensor.shape) for tensor in tensors))
        non_blocking = kwargs.get("non_blocking") or (packet is aten.copy_ and args[2:] == (True,))
        is_blocking = not (non_blocking and all(map(self.is_pinned, host_tensors)))
        if to_host:
            return create_call("sync" if is_blocking else "download", is_blocking=is_blocking)
        if host_tensors:
            return create_call("upload", nbytes=sum(tensor.nbytes for tensor in host_tensors), is_blocking=is_blocking)
        has_mask_index = packet is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if has_mask_index or packet in (aten._local_scalar_dense, aten.equal, *DYNAMIC_SHAPE_OPERATORS):
            return create_call("sync", is_blocking=True)
        return create_call("kernel")


def _unwrap_leaf(leaf):
    return leaf.host_tensor if isinstance(leaf, GpuTensor) else HOST if isinstance(leaf, torch.device) else leaf


class MockGraph:
    """Capture modifies no tensor. A replay runs the same operators on the same memory, with the captured scalars."""

    def __init__(self):
        self.calls = []
        self.operations = []
        MockGpu.current.graphs.append(self.calls)

    def record_operator(self, operator, args, kwargs):
        copies = tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, (args, kwargs))
        with torch.random.fork_rng([]):
            result = operator(*copies[0], **copies[1])  # allocates the outputs
        originals = dict(zip(map(id, tree_leaves(copies)), tree_leaves((args, kwargs)), strict=True))
        result = tree_map(lambda x: originals.get(id(x), x), result)
        self.operations.append((operator, args, kwargs, result))
        return result

    def replay(self):
        MockGpu.current.record_call(GpuCall("replay", "graph"))
        with torch.no_grad():
            for operator, args, kwargs, outputs in self.operations:
                for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(output, torch.Tensor) and output is not value:
                        output.copy_(value)


class MockCapture:
    def __init__(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self.graph = graph
        self.capture_stream = stream or MockStream()

    def __enter__(self):
        MockGpu.current.record_sync("capture")
        MockGpu.current.capturing_graph = self.graph

    def __exit__(self, *error):
        MockGpu.current.capturing_graph = None


class MockStream:
    """A stream or an event. All work completes immediately, so only host synchronization is recorded."""

    def __init__(self, *args, **options):
        pass

    def synchronize(self):
        MockGpu.current.record_sync("synchronize")

    def query(self):
        return True

    wait_stream = wait_event = record = wait = __init__


class MockAutocast(TorchFunctionMode):
    """Replaces torch's autocast, which dispatches on the device that C++ sees."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in AUTOCAST_FUNCTIONS and torch.is_autocast_enabled("cuda"):
            args = [x.to(torch.get_autocast_dtype("cuda")) if isinstance(x, GpuTensor) else x for x in args]
        return function(*args, **kwargs or {})


@contextmanager
def mock_cuda(bfloat16=True, free_bytes=8 << 30):
    """Patch torch to report one GPU, and yield its `MockGpu`."""
    gpu = MockGpu(free_bytes)
    torch_empty = torch.empty

    def create_stub(value):
        return lambda *args, **options: value

    def create_empty(*size, pin_memory=False, **options):
        tensor = torch_empty(*size, **options)
        return gpu.pin_tensor(tensor) if pin_memory else tensor

    cuda_patches = {
        "is_available": create_stub(True),
        "is_bf16_supported": create_stub(bfloat16),
        "device_count": create_stub(1),
        "current_device": create_stub(0),
        "get_device_name": create_stub("mock GPU"),
        "get_device_capability": create_stub((9, 0) if bfloat16 else (7, 5)),
        "mem_get_info": lambda device=None: (gpu.free_bytes, gpu.free_bytes),
        "synchronize": lambda device=None: gpu.record_sync("synchronize"),
        "is_current_stream_capturing": lambda: gpu.capturing_graph is not None,
        "stream": create_stub(nullcontext()),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), create_stub(0)),
        **dict.fromkeys(("_lazy_init", "init", "empty_cache", "graph_pool_handle"), create_stub(None)),
        # The CPU's random number generator serves both devices.
        **dict.fromkeys(("get_rng_state", "set_rng_state", "manual_seed_all"), create_stub(None)),
        **dict.fromkeys(("Stream", "Event", "current_stream"), MockStream),
        "CUDAGraph": MockGraph,
        "graph": MockCapture,
    }
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda_patches))
        stack.enter_context(patch.object(MockGpu, "current", gpu))
        stack.enter_context(patch.object(torch, "empty", create_empty))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: gpu.pin_tensor(tensor)))
        stack.enter_context(patch.object(torch.Tensor, "is_pinned", lambda tensor: gpu.is_pinned(tensor)))
        # Module.to must replace parameters instead of mutating them, and torch.tensor must start on the host.
        stack.enter_context(patch("torch.__future__._overwrite_module_params_on_conversion", True))
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(MockAutocast())
        stack.enter_context(gpu)
        yield gpu
