"""The keys that all trainers share. docs/configuration.md describes them."""

from dataclasses import replace

from .keys import Key, create_choice_key

TRANSFORMS = ("random_resized_crop", "random_flip", "randaugment", "normalize")

ENGINE_KEYS = {
    "OUTPUT_DIR": Key("", result_invariant=True),
    "RESUME": Key("", result_invariant=True),
    "SEED": Key(-1, low=-1, high=2**32 - 1),
    "USE_CUDA": Key(True, result_invariant=True),
    "DEVICE": Key("", result_invariant=True),  # empty: a GPU if there is one and USE_CUDA allows it
    "PLUGINS": Key("", result_invariant=True),  # records the run's plug-ins; does not import them
    "VERBOSE": Key(True, result_invariant=True),
    "TRAINER.NAME": Key(""),
    "MODEL.INIT_WEIGHTS": Key("", result_invariant=True),
    "MODEL.TEACHER": Key("", training=True, result_invariant=True),
    "MODEL.KERNEL_HEAD": Key(False, training=True),
    "MODEL.ENCODERS": Key(""),  # comma-separated timm models that the kernel head also reads
    "MODEL.COMPILE": Key(False),
    "MODEL.BACKBONE.NAME": Key("ViT-B/16"),
    "MODEL.BACKBONE.WEIGHTS": Key("", result_invariant=True),
    "DATASET.ROOT": Key("data", result_invariant=True),
    "DATASET.DESCRIPTIONS": Key("", result_invariant=True),
    "DATASET.DOWNLOAD": Key(True, result_invariant=True),
    "DATASET.NAME": Key(""),
    "DATASET.TEMPLATE": Key(""),  # empty: the data set's default
    "DATASET.NUM_SHOTS": Key(0, low=-1),  # 0: unset
    "DATASET.UNLABELLED_SHOTS": Key(-1, low=-1, training=True),  # -1: the whole training split
    "DATASET.SUBSAMPLE_CLASSES": create_choice_key("all", "base", "new"),
    # The layout of a custom directory or table. A run identifies the images by content hash.
    "DATASET.PATH_COLUMN": Key("", result_invariant=True),
    "DATASET.LABEL_COLUMN": Key("", result_invariant=True),
    "DATASET.SPLIT_COLUMN": Key("", result_invariant=True),  # "none": the table gives no split
    "DATASET.GROUP_COLUMN": Key("", result_invariant=True),  # "none": the table gives no groups
    "DATASET.CLASS_FROM_NAME": Key(False, result_invariant=True),
    "DATASET.TAGS": Key(False, result_invariant=True),
    "DATASET.IMAGES": Key("", result_invariant=True),  # relative to the table's directory
    "DATASET.CLASS_LEVEL": Key(0, low=0, result_invariant=True),  # 0: inferred from the directories
    # A source of unlabelled images for the head. Empty: only those of DATASET.ROOT; "none": none.
    "DATASET.UNLABELLED": Key("", result_invariant=True),
    "DATASET.SKIP_INVALID": Key(False, result_invariant=True),
    "DATASET.FIND_GROUPS": Key(
        True, result_invariant=True
    ),  # False: only a group column relates images
    # Images per class in the saved head. 0: no refit.
    "DATASET.REFIT_SHOTS": Key(0, low=-1, training=True),
    # Size, mean and deviation come from the backbone. Explicit values are only validated.
    "INPUT.SIZE": Key((), result_invariant=True),
    "INPUT.PIXEL_MEAN": Key((), result_invariant=True),
    "INPUT.PIXEL_STD": Key((), result_invariant=True),
    "INPUT.INTERPOLATION": create_choice_key("bicubic", "bilinear", "nearest"),
    "INPUT.TRANSFORMS": Key(
        ("random_resized_crop", "random_flip", "normalize"), choices=TRANSFORMS
    ),
    "INPUT.RRCROP_SCALE": Key((0.08, 1.0), low=0, high=1),
    "INPUT.RANDAUGMENT_N": Key(2, low=0),
    "INPUT.RANDAUGMENT_M": Key(10, low=0, high=30),
    "DATALOADER.NUM_WORKERS": Key(8, low=0, result_invariant=True),
    "DATALOADER.MICRO_BATCH": Key(0, low=0, result_invariant=True),  # 0: the device's default
    "DATALOADER.DECODED_GB": Key(
        4.0, low=0, result_invariant=True
    ),  # of training images kept in memory
    "DATALOADER.K_TRANSFORMS": Key(1, low=1, high=16),
    "DATALOADER.RETURN_IMG0": Key(False),  # adds a last view without augmentation
    "DATALOADER.TRAIN_X.BATCH_SIZE": Key(32, low=1),
    "DATALOADER.TRAIN_X.DROP_LAST": Key(True),
    "DATALOADER.TRAIN_X.SAMPLER": create_choice_key("RandomSampler"),
    "DATALOADER.TRAIN_U.BATCH_SIZE": Key(32, low=1),  # unlabelled images beside a labelled batch
    "DATALOADER.TEST.BATCH_SIZE": Key(100, low=1, result_invariant=True),
    "DATALOADER.TEST.SAMPLER": create_choice_key("SequentialSampler"),
    "OPTIM.NAME": create_choice_key("adam", "adamw", "sgd"),
    "OPTIM.LR": Key(3e-4, low=0),
    "OPTIM.WEIGHT_DECAY": Key(5e-4, low=0),
    "OPTIM.MOMENTUM": Key(0.9, low=0, high=0.9999),
    "OPTIM.SGD_DAMPNING": Key(0.0, low=0, high=1),
    "OPTIM.SGD_NESTEROV": Key(False),
    "OPTIM.ADAM_BETA1": Key(0.9, low=0, high=0.999999),
    "OPTIM.ADAM_BETA2": Key(0.999, low=0, high=0.999999),
    "OPTIM.EPS": Key(1e-8, low=0),  # Adam's epsilon
    "OPTIM.FP16_STATE": Key(False),  # Adam rounds the parameters and its moments to fp16
    "OPTIM.MAX_EPOCH": Key(10, low=1),
    "OPTIM.STEPS_PER_SHOT": Key(0, low=0),  # if set, ends training before MAX_EPOCH
    "OPTIM.MIN_LR": Key(0.0, low=0),
    "OPTIM.LR_SCHEDULER": create_choice_key("single_step", "multi_step", "cosine"),
    "OPTIM.STEPSIZE": Key((-1,)),
    "OPTIM.GAMMA": Key(0.1, low=0),
    "OPTIM.WARMUP_EPOCH": Key(-1),
    "OPTIM.WARMUP_TYPE": create_choice_key("linear", "constant"),
    "OPTIM.WARMUP_CONS_LR": Key(1e-5, low=0),
    "OPTIM.WARMUP_MIN_LR": Key(1e-5, low=0),
    "OPTIM.WARMUP_RECOUNT": Key(True),
    "TRAIN.CHECKPOINT_FREQ": Key(0, low=0, result_invariant=True),
    "TRAIN.PRINT_FREQ": Key(10, low=1, result_invariant=True),
    "TRAIN.EVAL_FREQ": Key(
        0, low=0, result_invariant=True
    ),  # epochs between the tests for metrics.csv
    "TRAIN.TRACKERS": Key((), choices=("tensorboard", "wandb", "mlflow"), result_invariant=True),
    "TEST.EVALUATOR": create_choice_key("Classification"),
    "TEST.PER_CLASS_RESULT": Key(False, result_invariant=True),
    "TEST.NO_TEST": Key(False, result_invariant=True),
    "TEST.SPLIT": create_choice_key("test", "val"),
    "TEST.GENERALISED": Key(False),  # also scores the base and the new half of all classes
    "TEST.TRANSDUCTIVE": Key(False),  # classifies the scored images jointly, after the method
    "TEST.VALIDATE": Key(
        False, result_invariant=True
    ),  # adds val_accuracy to a training run's results
    "TEST.SAVE_FEATURES": Key((), choices=("train", "val", "test"), result_invariant=True),
    "TEST.FINAL_MODEL": create_choice_key("last_step", "best_val"),
}
_TRAINING_PREFIXES = ("OPTIM.", "DATALOADER.", "INPUT.TRANSFORMS", "INPUT.R", "TEST.FINAL_MODEL")
ENGINE_KEYS |= {
    name: replace(key, training=True)
    for name, key in ENGINE_KEYS.items()
    if name.startswith(_TRAINING_PREFIXES)
}

# A stored run's config.yaml may hold these keys, which have no effect.
RETIRED_KEYS = {"DATALOADER.ON_DEVICE"}

# These keys hold paths. A run identifies the files by content hash, so they can be moved.
FILE_KEYS = (
    "MODEL.BACKBONE.WEIGHTS",
    "MODEL.INIT_WEIGHTS",
    "MODEL.TEACHER",
    "DATASET.DESCRIPTIONS",
)
