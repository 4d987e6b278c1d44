"""The interface between a method's equations and the engine that trains and evaluates it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.models import Clip, Images
from manipt.models.families import Family
from manipt.utils.errors import ManiptError
from manipt.utils.extra_inputs import ExtraInput
from manipt.utils.registry import Registry

from .frozen import FrozenEncoder, Teacher
from .head import Head, extract_head_features

MAX_CLASSES = 25_000


def unit(features: Tensor) -> Tensor:
    """Return `features` with each vector of the last dimension scaled to unit L2 norm."""
    return F.normalize(features, dim=-1)


def cosine_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return one minus the mean cosine similarity of corresponding rows of `a` and `b`."""
    return 1 - F.cosine_similarity(a, b, dim=-1).mean()


def validate_class_names(names: Sequence[str]) -> None:
    """Validate a list of class names.

    Raises:
        ManiptError: If `names` is a string, is empty, has a blank name or exceeds `MAX_CLASSES`.
    """
    if len(names) > MAX_CLASSES:
        raise ManiptError(
            f"{len(names):,} classes are over the limit of {MAX_CLASSES:,}; use fewer"
        )
    if (
        isinstance(names, str)
        or not names
        or not all(isinstance(name, str) and name.strip() for name in names)
    ):
        raise ManiptError("the classes must be a list of one or more names, none of them blank")


@dataclass(frozen=True)
class Classes:
    """The classes of a task, and the texts that describe them.

    Attributes:
        names: The class names, indexed by label.
        template: A sentence with `{}` at the position of the class name.
        descriptions: Each class's descriptions, if `Method.needs_descriptions` is true.
        dataset: The value of DATASET.NAME, or "" if there is none.
        prototypes: Stored features, each keyed by the descriptions that it was computed from.
    """

    names: list[str]
    template: str = "a photo of a {}."
    descriptions: list[list[str]] | None = None
    dataset: str = ""
    prototypes: Mapping[tuple[str, ...], Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "{}" not in self.template:
            raise ManiptError(
                f"the template {self.template!r} needs {{}} where the class name goes"
            )

    def __len__(self) -> int:
        return len(self.names)

    @property
    def display_names(self) -> list[str]:
        """The class names, with spaces for underscores."""
        return [name.replace("_", " ") for name in self.names]

    def format_sentences(self, template: str) -> list[str]:
        """Return `template` once per class, with the class name in place of `{}`."""
        return [template.replace("{}", words) for words in self.display_names]


class Stage(NamedTuple):
    """A phase of training, with a separate learning-rate schedule over its epochs.

    Attributes:
        name: The argument of `Method.begin_stage`.
        parameters: The parameters to train. All others are frozen during the stage.
        lr: The base learning rate, or None for OPTIM.LR.
    """

    name: str
    parameters: Sequence[nn.Parameter]
    lr: float | None = None


class TrainingImages(Protocol):
    """The labelled training images, for `Method.before_steps`."""

    @property
    def labels(self) -> Tensor:
        """Each image's class index, on the CPU."""

    def map(self, function: Callable[[Images], Tensor], epoch: int | None = None) -> Tensor:
        """Apply a function to all images, in batches and without gradients.

        Args:
            function: Returns one row per image.
            epoch: With the run's seed, selects a random augmentation. None means no augmentation.

        Returns:
            The rows in the order of `labels`, on the CPU.
        """


class Method(nn.Module):
    """Base class of all methods: learned tensors and the equations that use them.

    The default hooks are those of zero-shot CLIP. Parameters and buffers are saved. Anything
    derived from the classes must be a plain attribute, which is rebuilt when a checkpoint is loaded
    for other classes.

    Args:
        clip: The frozen backbone.
        classes: The classes to score.
        settings: The node `cfg.TRAINER.<section>`.

    Attributes:
        section: The name of the method's node under `cfg.TRAINER`.
        keys: The method's settings, by name.
        recipes: The stems of the method's YAML files, by the cases that `recipe` looks up.
        aliases: Additional names for `--trainer`.
        prefers_trees: Whether a benchmark's descriptions default to TAP's attribute trees.
        learns: Whether the method uses training images.
        takes_steps: Whether the method learns by gradient descent.
        needs_class_token: Whether the image encoder must have a class token, as extra tokens and
            attention masks require.
        replayable: Whether a step or a prediction may be captured as a CUDA graph. Replay skips the
            Python code, so that code must read no tensor's value and must have the same control
            flow throughout a stage.
        data_sized: The name prefixes of the parameters and buffers whose shapes depend on the
            training data. They take their shapes from a checkpoint.
        starts_from: Other methods with the same tensors, which MODEL.INIT_WEIGHTS may hold.
        uses_labels: Whether a step calls `loss`. If not, an epoch is a pass over the unlabelled
            images.
        uses_unlabelled: Whether a step calls `unlabelled_loss`.
        needs_teacher: Whether training requires MODEL.TEACHER.
        has_auxiliary_loss: Whether a step also differentiates `auxiliary_loss`.
        teacher: The frozen model of MODEL.TEACHER. It exists only in training.
        head: The kernel head, if one has been fitted.
        measurements: The values that the last call of `loss` recorded for metrics.csv.
        extra_inputs: What its training has used besides labelled training images. A checkpoint
            stores it, and every result is marked with it.
    """

    section: ClassVar[str]
    keys: ClassVar[dict[str, Key]] = {}
    recipes: ClassVar[dict[str, str]] = {"default": "default"}
    aliases: ClassVar[tuple[str, ...]] = ()
    prefers_trees: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    takes_steps: ClassVar[bool] = True
    needs_class_token: ClassVar[bool] = False
    replayable: ClassVar[bool] = False
    data_sized: ClassVar[tuple[str, ...]] = ()
    starts_from: ClassVar[tuple[str, ...]] = ()
    uses_labels: ClassVar[bool] = True
    uses_unlabelled: ClassVar[bool] = False
    needs_teacher: ClassVar[bool] = False
    has_auxiliary_loss: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Reset `replayable`, since a subclass may add code that cannot be captured."""
        super().__init_subclass__(**options)
        cls.replayable = vars(cls).get("replayable", False)

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__()
        self.clip = clip
        self.classes = classes
        self.settings = settings
        self.head: Head | None = None
        self.measurements: dict[str, Tensor] = {}
        self.extra_inputs: set[ExtraInput] = set()
        if self.uses_unlabelled:
            self.extra_inputs.add(ExtraInput.UNLABELLED_IMAGES)

    @property
    def needs_pixels(self) -> bool:
        """Whether cached features cannot replace the pixels, which are therefore prefetched."""
        has_second_encoder = any(isinstance(value, FrozenEncoder) for value in vars(self).values())
        return has_second_encoder or self.prompts_vision(self.settings)

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether CUDA graphs are used. Other libraries' encoders may not be safe to capture."""
        has_builtin_encoders = (
            self.clip.backbone.family is not Family.GENERIC and not self.clip.backbone.encoders
        )
        is_allowed = os.environ.get("MANIPT_CUDA_GRAPHS") != "0" and self.clip.device.type == "cuda"
        teachers = [value for value in vars(self).values() if isinstance(value, Teacher)]
        is_replayable = self.replayable and all(teacher.is_replayable for teacher in teachers)
        return is_allowed and is_replayable and has_builtin_encoders

    @classmethod
    def select_recipe(cls, dataset: str, protocol: str = "base2new", shots: int = 16) -> str:
        """Select the published recipe for the most specific case that `recipes` lists.

        Args:
            dataset: The value of DATASET.NAME.
            protocol: "base2new", "fewshot" or "xd".
            shots: The number of training images per class.

        Returns:
            The stem of a YAML file in the method's directory under `configs/trainers/`.
        """
        cases = f"{protocol}/{dataset}", f"{protocol}/{shots}", protocol, dataset, "default"
        return next(cls.recipes[case] for case in cases if case in cls.recipes)

    @classmethod
    def translate_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Replace the keys of the authors' code base by this method's keys.

        Args:
            settings: The dotted keys and values of one YAML file, or of the command line.

        Returns:
            The equivalent settings.
        """
        return settings

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Validate the configuration, and set dependent keys in place.

        Args:
            cfg: The whole configuration, before it is frozen.

        Raises:
            ManiptError: If two settings contradict each other.
        """

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return whether the method modifies the image encoder under `settings`.

        If not, it also supports a ResNet, and cached features replace the pixels.
        """
        return False

    @classmethod
    def prompts_text(cls, settings: CfgNode) -> bool:
        """Return whether the method needs more than `Clip.frozen_text` under `settings`.

        A method that modifies neither encoder supports every backbone.
        """
        return cls.learns and cls.takes_steps

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Return whether `Classes.descriptions` is required.

        Args:
            settings: The method's settings.
            training: Whether the method is built for training rather than for inference.
        """
        return False

    @classmethod
    def tied_to_classes(cls, settings: CfgNode) -> bool:
        """Return whether, under `settings`, the learned tensors are class-specific."""
        return False

    def set_trained_classes(self, trained: Classes) -> None:
        """Receive the training classes, at the end of construction and before tensors are loaded.

        Args:
            trained: The classes that the tensors are learned on, which may differ from `classes`.
        """

    def set_teacher(self, teacher: Teacher) -> None:
        """Set `self.teacher`, before training and after MODEL.INIT_WEIGHTS is loaded."""
        self.teacher = teacher

    def resize_data_tensors(self, state: Mapping[str, Tensor]) -> None:
        """Give each tensor of `data_sized` its shape in `state`, which is loaded next."""
        for name, tensor in self.state_dict(keep_vars=True).items():
            if name.startswith(self.data_sized) and name in state:
                tensor.grad = None
                tensor.data = tensor.new_zeros(state[name].shape)

    def forward(self, images: Images, class_features: Tensor) -> Tensor:
        """Compute the final logits, including the kernel head's. All inference calls this.

        Args:
            images: A batch of images.
            class_features: The result of `class_features`.

        Returns:
            Logits of shape [images, classes].
        """
        if self.head is None or not self.head.covers_any_class:
            return self.scores(images, class_features)
        features = extract_head_features(images)
        return self.head(features, self.scores(images, class_features))

    def scores(self, images: Images, class_features: Tensor) -> Tensor:
        """Compute the logits before the kernel head. Override it for several features per image.

        Args:
            images: A batch of images.
            class_features: The result of `class_features`.

        Returns:
            Logits of shape [images, classes].
        """
        return self.logits(self.image_features(images), class_features)

    def class_features(self) -> Tensor:
        """Compute what does not depend on the images, once per step and once per evaluation.

        Returns:
            Usually the text features, of shape [classes, dim].
        """
        raise NotImplementedError

    def image_features(self, images: Images) -> Tensor:
        """Return the features [images, dim] of `images`, by default those of frozen CLIP."""
        return images.frozen

    def prompted_features(self, images: Images) -> Tensor | None:
        """Return the image encoder's output for `images`, for `manipt drift`.

        The default, None, means that `image_features` returns that output unchanged.
        """
        return None

    def final_class_features(self, class_features: Tensor) -> Tensor:
        """Return `class_features` as `logits` compares them with images, for saved features."""
        return class_features

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Compute CLIP's scaled cosine similarities.

        Args:
            image_features: The result of `image_features`.
            class_features: The result of `class_features`.

        Returns:
            Logits of shape [images, classes].
        """
        return self.clip.scale * unit(image_features) @ unit(class_features).T + self.clip.bias

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Compute the training loss of one micro-batch.

        Args:
            images: The micro-batch.
            labels: Each image's class index.
            class_features: The result of `class_features`, shared by the step's micro-batches.

        Returns:
            A mean over the images, so that the micro-batches' losses sum to the batch's loss when
            weighted by size.
        """
        return self.classification_loss(self.scores(images, class_features), labels)

    def unlabelled_loss(self, images: Images, class_features: Tensor) -> Tensor:
        """Compute the loss of a micro-batch of unlabelled images, if `uses_unlabelled` is true.

        Args:
            images: Augmented images of the whole training split, of base and new classes.
            class_features: The result of `class_features`.

        Returns:
            A mean over the images. The step adds it to the labelled batch's loss.
        """
        raise NotImplementedError

    def auxiliary_loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Compute a second loss, whose gradient only `adjust_gradients` receives.

        The arguments and the result are as for `loss`. It requires `has_auxiliary_loss`.
        """
        raise NotImplementedError

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the cross-entropy, and record it and the accuracy for metrics.csv.

        Args:
            logits: Logits of shape [images, classes].
            labels: Each image's class index.

        Returns:
            The mean cross-entropy.
        """
        self.measure_accuracy(logits, labels)
        return self.loss_term("cross_entropy", F.cross_entropy(logits, labels))

    def measure_accuracy(self, logits: Tensor, labels: Tensor) -> None:
        """Record the training accuracy, for a loss that does not call `classification_loss`.

        Args:
            logits: Logits of shape [images, classes].
            labels: Each image's class index.
        """
        self.measurements["accuracy"] = 100 * (logits.argmax(1) == labels).float().mean()

    def loss_term(self, name: str, value: Tensor) -> Tensor:
        """Record one term of the loss for metrics.csv.

        Args:
            name: The term's name. Its column is `loss_<name>`.
            value: The weighted scalar term.

        Returns:
            `value`, unchanged.
        """
        self.measurements[f"loss_{name}"] = value.detach()
        return value

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return torch parameter groups that override "lr" or "weight_decay".

        Each learning rate follows the schedule. All other parameters use OPTIM.
        """
        return []

    def stages(self, epochs: int) -> Sequence[Stage]:
        """Return the stage of each of the `epochs`, or nothing to train all parameters jointly."""
        return ()

    def begin_stage(self, name: str) -> None:
        """Prepare the stage `name`. Called at each change of stage, and when training resumes."""

    def before_steps(self, train: TrainingImages) -> None:
        """Initialise tensors from the labelled images `train`, before the optimiser is created.

        It is also called when training resumes, before the saved state is loaded, and before a
        `Probe` is fitted.
        """

    def adjust_gradients(self, auxiliary: Mapping[str, Tensor]) -> None:
        """Modify the parameters' `grad` between the backward pass and the optimiser step.

        The gradients are those of the whole batch over all processes, without loss scaling. After
        an fp16 overflow they are not finite, and the step is skipped.

        Args:
            auxiliary: The gradients of `auxiliary_loss` by parameter name, if it has any.
        """

    def after_step(self, step_size: float) -> None:
        """Update the parameters after an optimizer step.

        Args:
            step_size: The distance that a constant unit gradient moves a parameter in one SGD step.
        """

    def epoch_weights(self, epochs: int) -> Tensor | None:
        """Return weights for averaging the parameters at the end of each epoch.

        Args:
            epochs: The number of epochs. Each stage averages its parameters over its epochs only.

        Returns:
            Weights of shape [epochs] that sum to 1, or None to keep the last parameters.
        """
        return None

    def statistics(self) -> dict[str, float]:
        """Return metrics of the learned tensors, for the log and results.json."""
        return {}


class LabelledFeatures(NamedTuple):
    """Image features and their labels."""

    features: Tensor  # [images, dim] from `Probe.fit_features`, on the CPU
    labels: Tensor


class Probe(Method):
    """A method fitted to fixed features, after gradient training if `takes_steps` is true."""

    takes_steps = False
    uses_validation: ClassVar[bool] = True  # `val` is empty if False, or if the data has none

    def fit_features(self, images: Images) -> Tensor:
        """Return the features of `images` that `fit` receives."""
        return self.image_features(images) if self.takes_steps else images.frozen

    def fit(self, train: LabelledFeatures, val: LabelledFeatures) -> None:
        """Set the learned tensors from features.

        Args:
            train: The training split.
            val: The validation split, for selecting hyperparameters. It may be empty.
        """
        raise NotImplementedError


class _MethodRegistry(Registry[type[Method]]):
    def find(self, name: str, plugins: Sequence[str] = ()) -> type[Method]:
        """Look up a method by its class name or by an alias, such as "2SFS"."""
        entries = self.get_entries()
        alias_matches = (
            class_name
            for class_name, method_class in entries.items()
            if name in vars(method_class).get("aliases", ())
        )
        return super().find(name if name in entries else next(alias_matches, name), plugins)

    __getitem__ = find


METHODS = _MethodRegistry("trainer", "manipt.trainers")


def register[M: type[Method]](method: M) -> M:
    """Register a method class as `--trainer <class name>`.

    Args:
        method: A subclass of `Method`.

    Returns:
        `method`, so that this works as a decorator.

    Raises:
        ManiptError: If `method` has no `section`.
    """
    if not isinstance(getattr(method, "section", None), str):
        raise ManiptError(f"{method.__name__} needs a `section`, the name of its settings")
    METHODS.add(method.__name__, method, method.__module__)
    return method
