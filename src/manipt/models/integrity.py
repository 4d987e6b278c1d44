"""Detects changes to the frozen encoders, which all runs and the feature cache share."""

import torch
from torch import Tensor, nn

from manipt.utils.errors import ManiptError, abbreviate_list

SAMPLE_SIZE = 4096  # leading values of each tensor, which covers every bias and layer norm


class FrozenWeightsGuard:
    """Compares the encoders with snapshots of their state after loading."""

    def __init__(self) -> None:
        self._snapshots: list[_Snapshot] = []

    def add_tower(self, name: str, tower: nn.Module) -> None:
        """Take a snapshot of the encoder `tower`, which error messages call `name`."""
        self._snapshots.append(_Snapshot(name, tower))

    def check(self, values: bool = False) -> None:
        """Verify that the encoders are unchanged.

        Args:
            values: Whether to compare tensor values too. This detects writes through `.data`, but
                synchronizes with the GPU.

        Raises:
            ManiptError: If a module or tensor has been modified, hooked or unfrozen.
        """
        changed = [name for snapshot in self._snapshots for name in snapshot.find_changes(values)]
        if changed:
            raise ManiptError(
                f"the method changes or unfreezes CLIP's own {abbreviate_list(changed)}, which "
                "stays frozen and gets no gradient; tune layers through edits, such as TunedNorm "
                "or LoRA"
            )


class _Snapshot:
    def __init__(self, name: str, tower: nn.Module) -> None:
        self._modules = dict(tower.named_modules(prefix=name))
        self._tensors: dict[str, Tensor] = dict(
            [*tower.named_parameters(name), *tower.named_buffers(name)]
        )
        self._states = [_get_module_state(module) for module in self._modules.values()]
        samples = self._sample_tensors()
        self._values = torch.cat(samples)
        self._sizes = [len(sample) for sample in samples]

    def find_changes(self, values: bool) -> list[str]:
        """Return the names of the changed modules or, with `values`, of the changed tensors."""
        modules = zip(self._modules.items(), self._states, strict=True)
        changed = [name for (name, module), state in modules if _get_module_state(module) != state]
        if values and not changed and not self._values.is_meta:
            return self._find_changed_tensors()
        return changed

    def _sample_tensors(self) -> list[Tensor]:
        """Return the leading values as bytes, so that one kernel concatenates all dtypes."""
        return [t.flatten()[:SAMPLE_SIZE].view(torch.uint8) for t in self._tensors.values()]

    def _find_changed_tensors(self) -> list[str]:
        samples = self._sample_tensors()
        if torch.equal(torch.cat(samples), self._values):
            return []
        pairs = zip(self._tensors, samples, self._values.split(self._sizes), strict=True)
        return [name for name, actual, expected in pairs if not torch.equal(actual, expected)]


def _get_module_state(module: nn.Module) -> list[object]:
    """Return what `check` compares. It runs per micro-batch, so it reads private attributes."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    return [
        module.training,
        "forward" in vars(module),
        len(module._forward_hooks) + len(module._forward_pre_hooks),
        list(map(id, module._modules.values())),
        [(id(t), t._version, t.requires_grad) for t in tensors if t is not None],
    ]
