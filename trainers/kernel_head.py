"""The kernel head on frozen CLIP. `manipt.method.head` has its equation."""

from manipt.config import CfgNode
from manipt.method import create_anchor_key, register

from .zsclip import ZeroshotCLIP


@register
class KernelHead(ZeroshotCLIP):
    """Corrects zero-shot CLIP's logits by kernel ridge regression on the training images."""

    section = "KERNEL_HEAD"
    replayable = True
    keys = {"TEXT": create_anchor_key("joined")}
    learns = True
    takes_steps = False

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Enable MODEL.KERNEL_HEAD."""
        cfg.MODEL.KERNEL_HEAD = True
