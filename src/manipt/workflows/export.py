"""Exports a run: as the files that prediction needs, or as an ONNX graph."""

import json
import logging
import warnings
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from manipt.inference.classifier import Classifier
from manipt.models import Images
from manipt.runs.prompts import PROMPTS_FILE, PROTOTYPES_FILE, MethodCheckpoint, write_tensors
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, require_extra
from manipt.utils.files import write_atomically

logger = get_logger(__name__)

MAX_EMBEDDED_BYTES = 2**31 - 2**26  # protobuf's limit, minus a margin for the graph


def export_model(run_directory: Path, output_directory: Path) -> list[Path]:
    """Copy what `manipt.load` needs of a run, without any image, file name or local path.

    Args:
        run_directory: The directory of a training run.
        output_directory: A new or empty directory.

    Returns:
        The files that were written.

    Raises:
        ManiptError: If the run has no prompts, or `output_directory` is not empty.
    """
    prompts = MethodCheckpoint.find(run_directory)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise ManiptError(f"{output_directory} is not empty; choose another --output-dir")
    metadata = prompts.metadata | {"descriptions_file": ""}
    for name, flag in (("backbone", "--weights"), ("weights", "--weights"), ("plugin", "--plugin")):
        location = PureWindowsPath(metadata.get(name, ""))  # Parses POSIX paths too.
        if location.root:
            metadata[name] = location.name
            logger.info(f"The recipient also needs {location.name}, and passes it as {flag}")
    traits = prompts.get_field("traits")
    for index, encoder in enumerate(map(PureWindowsPath, traits.get("encoders", []))):
        if encoder.root:
            traits["encoders"][index] = encoder.name
            metadata["traits"] = json.dumps(traits)
            logger.info(f"The recipient also needs {encoder.name}, in the working directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    files = [output_directory / PROMPTS_FILE]
    write_tensors(files[0], prompts.tensors, metadata)
    if prompts.read_prototypes():
        files.append(output_directory / PROTOTYPES_FILE)
        write_atomically(files[1], prompts.path.with_name(PROTOTYPES_FILE).read_bytes())
    return files


class _OnnxModule(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.method = model.method
        self.class_features = model.scorer.class_features.detach()
        self.vision = model.method.clip.vision
        if self.method.prompts_text(self.method.settings):  # CoCoOp encodes texts for each image.
            self.text = model.method.clip.text

    def forward(self, pixels: Tensor) -> Tensor:
        return self.method(Images(self.vision, pixels), self.class_features)


def export_onnx(
    model: Classifier, path: Path, *, int8: bool = False, preprocess: bool = False
) -> list[Path]:
    """Write an ONNX graph from pixels to logits.

    Its metadata has the class names, the preprocessing and any thresholds, as JSON.

    Args:
        model: An fp32 classifier on the CPU.
        path: The file to write.
        int8: Whether to store the encoders' weights in 8 bits.
        preprocess: Whether the input is an RGB image of any size, instead of normalised pixels.

    Returns:
        `path`, and a second file beside it if the weights exceed MAX_EMBEDDED_BYTES.

    Raises:
        ManiptError: If the onnx extra is not installed, or the second file would replace an
            unrelated one.
    """
    with require_extra("onnx"):
        import onnxscript  # noqa: F401

        from .onnx_transforms import prepend_preprocessing, quantize_weights

    for library in ("torch.onnx", "onnxscript"):  # They log each unfolded constant.
        logging.getLogger(library).setLevel(logging.ERROR)
    backbone = model.method.clip.backbone
    example_pixels = torch.zeros(2, 3, backbone.image_size, backbone.image_size)
    module = _OnnxModule(model).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (example_pixels,),
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_shapes={"pixels": {0: "batch"}},
            verbose=False,
        )
    assert program is not None
    preprocessing: dict[str, object] = {
        "resize_short_edge": backbone.image_size,
        "interpolation": model.transform.interpolation,
        "resize_mode": backbone.resize_mode,
        "center_crop": backbone.image_size,
        "layout": "NCHW, RGB, float32",
        "divide_by": 255,
        "mean": backbone.mean,
        "std": backbone.std,
    }
    graph = program.model
    if int8:
        encoders = [child for child in module.children() if child is not model.method]
        quantize_weights(graph.graph, [p.shape for p in nn.ModuleList(encoders).parameters()])
    if preprocess:
        prepend_preprocessing(graph.graph, model.transform, backbone.mean, backbone.std)
        preprocessing = {"layout": "NHWC, RGB, uint8"}
    for node in graph.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this installation
    graph.metadata_props["classnames"] = json.dumps(model.classnames)
    graph.metadata_props["preprocessing"] = json.dumps(preprocessing)
    if model.tag_thresholds is not None:
        graph.metadata_props["tag_thresholds"] = json.dumps(model.tag_thresholds.tolist())
    with suppress(ManiptError):
        graph.metadata_props["unknown_below"] = json.dumps(model.threshold())
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = [value.const_value for value in graph.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) <= MAX_EMBEDDED_BYTES:
        write_atomically(path, program.model_proto.SerializeToString())
        return [path]
    weights_path = path.with_name(f"{path.name}.data")
    if weights_path.exists() and not path.exists():
        raise ManiptError(f"the weights would be written over {weights_path}; choose another name")
    with TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
        program.save(Path(temporary_directory, path.name), external_data=True)
        for file in (weights_path, path):
            Path(temporary_directory, file.name).replace(file)
    return [path, weights_path]
