"""CUDA graphs. Python takes longer to launch a small batch's kernels than a GPU to run them."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

TensorDicts = list[dict[str, Tensor]]

_lock = threading.RLock()  # A process captures one graph at a time, and replays share buffers.


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: TensorDicts
    outputs: TensorDicts


class CudaGraphRunner:
    """Runs a function eagerly once per input shape, captures the second call, and replays it.

    A replay skips the function's Python code. Any other value that the function reads must
    therefore be constant, be a tensor that is updated in place, or be part of the call's `key`.

    Args:
        device: The device of the tensors. On any other than CUDA, every call is eager.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _CapturedGraph | None] = {}
        self._stream: torch.cuda.Stream | None = None

    def __call__(
        self,
        function: Callable[[TensorDicts], TensorDicts],
        inputs: TensorDicts,
        key: Hashable = None,
    ) -> TensorDicts:
        """Return `function(inputs)`, from a CUDA graph if possible.

        Args:
            function: The computation, which must be the same for equal keys and input shapes.
            inputs: Its tensors.
            key: The non-tensor state that the computation depends on.
        """
        if not self._can_replay():
            return function(inputs)
        key = key, *(tuple((n, t.shape, t.dtype) for n, t in group.items()) for group in inputs)
        with _lock, torch.cuda.device(self._device):
            if key not in self._graphs:  # This call fills caches and loads the kernels.
                outputs = function(inputs)
                self._graphs[key] = None
                return outputs
            captured = self._graphs[key] or self._capture(function, inputs)
            self._graphs[key] = captured
            for current, static in zip(inputs, captured.inputs, strict=True):
                for name, tensor in current.items():
                    static[name].copy_(tensor)
            captured.graph.replay()
            return _clone_tensors(captured.outputs)

    def _can_replay(self) -> bool:
        """Exclude other streams, which could race, and autocast, which frees its cast tensors."""
        device = self._device
        return (
            device.type == "cuda"
            and torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
            and not torch.is_autocast_enabled("cuda")
        )

    def _capture(
        self, function: Callable[[TensorDicts], TensorDicts], inputs: TensorDicts
    ) -> _CapturedGraph:
        """Capture a graph. Outputs are cloned after each replay, so all graphs share one pool."""
        pool = next((other.graph.pool() for other in self._graphs.values() if other), None)
        graph = torch.cuda.CUDAGraph()
        inputs = _clone_tensors(inputs)
        self._stream = self._stream or torch.cuda.Stream()
        # Other threads keep using CUDA, such as the one that pins decoded images.
        with _isolate_graph_capture(), torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            return _CapturedGraph(graph, inputs, function(inputs))


@contextmanager
def _isolate_graph_capture() -> Iterator[None]:
    """Disable garbage collection and reset the cuBLAS workspaces during a capture.

    Collecting an old graph would abort the capture. cuBLAS must allocate its workspace from the new
    graph's pool, since an older workspace may be freed before the replay.
    """
    was_gc_enabled = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_gc_enabled:
            gc.enable()


def _clone_tensors(tensors: TensorDicts) -> TensorDicts:
    return [{name: tensor.clone() for name, tensor in group.items()} for group in tensors]
