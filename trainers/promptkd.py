"""PromptKD. Li et al., Unsupervised Prompt Distillation for Vision-Language Models, CVPR 2024."""

import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    Teacher,
    normal,
    register,
    resolve_depth,
)
from manipt.utils.distributed import get_world_size
from manipt.utils.errors import abbreviate_list
from manipt.utils.names import normalize_class_name


def hash_class_names(classes: Classes) -> list[int]:
    """Return a 56-bit id for each of `classes`, since a checkpoint's tensors hold no text."""
    digests = (hashlib.sha256(normalize_class_name(name).encode()) for name in classes.names)
    return [int.from_bytes(digest.digest()[:7]) for digest in digests]


def create_projector(dim: int, teacher_dim: int) -> nn.Sequential:
    """Return the network from the student's features of size `dim` to those of `teacher_dim`."""
    hidden_layer = nn.Linear(dim, teacher_dim), nn.BatchNorm1d(teacher_dim), nn.ReLU()
    return nn.Sequential(*hidden_layer, nn.Linear(teacher_dim, teacher_dim))


@register
class PromptKD(Method):
    """Distils a teacher into visual prompts and a projector, on unlabelled images of all classes.

    The teacher's vectors of base and new classes are saved, so inference needs no teacher.
    """

    section = "PROMPTKD"
    replayable = True
    needs_teacher = uses_unlabelled = True
    uses_labels = False
    data_sized = ("projector.", "class_")
    keys = {
        "N_CTX_VISION": Key(4, low=1),
        "PROMPT_DEPTH_VISION": Key(9, low=1),
        "KD_WEIGHT": Key(1000.0, low=0, training=True),
        "TEMPERATURE": Key(1.0, low=1e-3, training=True),
    }
    recipes = {
        "default": "vit_b16_ep20_batch8_w1000",
        **dict.fromkeys(
            ["FGVCAircraft", "OxfordFlowers", "DescribableTextures"], "vit_b16_ep20_batch8_w200"
        ),
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        depth = resolve_depth(settings, "PROMPT_DEPTH_VISION", clip.vision.depth)
        self.vision_prompts = nn.Parameter(normal(depth, settings.N_CTX_VISION, clip.vision.width))
        self.projector = create_projector(clip.dim, clip.dim)
        self.class_vectors = nn.Buffer(torch.zeros(len(classes), clip.dim))
        self.class_ids = nn.Buffer(torch.tensor(hash_class_names(classes)))
        self.rows = nn.Buffer(torch.arange(len(classes)), persistent=False)  # of `classes`
        self.register_load_state_dict_post_hook(PromptKD._find_rows)  # type: ignore[no-untyped-call]

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Make each batch one micro-batch of two or more images, as batch norm requires."""
        loader = cfg.DATALOADER
        size = loader.TRAIN_X.BATCH_SIZE
        loader.MICRO_BATCH = loader.MICRO_BATCH or size
        if not (2 <= size <= loader.MICRO_BATCH and loader.TRAIN_X.DROP_LAST):
            raise ManiptError(
                f"{cls.__name__}'s batch norm needs DATALOADER.TRAIN_X.DROP_LAST True and a "
                f"BATCH_SIZE ({size}) from 2 to DATALOADER.MICRO_BATCH ({loader.MICRO_BATCH})"
            )

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    @classmethod
    def prompts_text(cls, settings: CfgNode) -> bool:
        """Return False, since the student has no text encoder."""
        return False

    def set_teacher(self, teacher: Teacher) -> None:
        """Store the class vectors of `teacher`, and size the projector for them."""
        if get_world_size() > 1:
            raise ManiptError(f"{type(self).__name__}'s batch norm needs one process, not torchrun")
        super().set_teacher(teacher)
        if self.class_vectors.shape[1] != teacher.clip.dim:
            self.projector = create_projector(self.clip.dim, teacher.clip.dim).to(self.clip.device)
        self.class_vectors = nn.Buffer(teacher.compute_class_vectors())
        ids = torch.tensor(hash_class_names(teacher.classes))
        self.class_ids = nn.Buffer(self.clip.to_device(ids))
        self.rows.copy_(torch.arange(len(self.classes)))

    def _find_rows(self, _: object) -> None:
        rows = {class_id: row for row, class_id in enumerate(self.class_ids.tolist())}
        ids = hash_class_names(self.classes)
        missing = [name for name, i in zip(self.classes.names, ids, strict=True) if i not in rows]
        if missing:
            raise ManiptError(
                f"{type(self).__name__} scores only the classes of the data set that it was "
                f"distilled on, which lacks {abbreviate_list(map(repr, missing))}"
            )
        self.rows.copy_(torch.tensor([rows[class_id] for class_id in ids]))

    def class_features(self) -> Tensor:
        """Return the teacher's vectors of `classes`."""
        return self.class_vectors[self.rows]

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with the deep vision prompts."""
        return images.prompted(self.vision_prompts)

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Compare the projected features with the teacher's class vectors."""
        return super().logits(self.projector(image_features), class_features)

    def unlabelled_loss(self, images: Images, class_features: Tensor) -> Tensor:
        """Return the KL divergence from the teacher, as a mean over images and all classes."""
        temperature = self.settings.TEMPERATURE
        target = (self.teacher.compute_logits(images) / temperature).log_softmax(1)
        student = (self.scores(images, self.class_vectors) / temperature).log_softmax(1)
        divergence = F.kl_div(student, target, reduction="none", log_target=True).mean()
        return self.loss_term("distillation", self.settings.KD_WEIGHT * temperature**2 * divergence)
